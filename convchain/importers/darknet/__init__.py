"""Darknet's cfg and weights, in the dialects of its forks and of the PyTorch trainers that read them."""

from convchain.importers.darknet import heads, joining, pooling, unsupported, weighted  # noqa: F401  (they fill KINDS)
from convchain.importers.darknet.reader import read

__all__ = ["read"]
