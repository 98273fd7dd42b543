"""The machine: its processor, its files, and reports of progress."""
