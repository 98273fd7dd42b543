"""What `run`, `inspect`, `verify` and `bench` do."""
