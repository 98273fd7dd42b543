"""`python -m convchain`."""

from convchain.cli import main

main()
