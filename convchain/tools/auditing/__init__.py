"""`convchain verify`: holds an artifact that already exists, ours or not, against its source."""

from convchain.tools.auditing.checking import audit

__all__ = ["audit"]
