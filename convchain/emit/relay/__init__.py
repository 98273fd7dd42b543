"""Relay text and weights, for TVM before 0.20 and the forks that kept Relay. Writing them needs no TVM."""

from convchain.emit.relay.file import write

__all__ = ["write"]
