"""Darknet's cfg and weights, in the AlexeyAB, pjreddie and hank dialects."""

from convchain.importers.darknet import heads, joining, pooling, unsupported, weighted  # noqa: F401  (they fill KINDS)
from convchain.importers.darknet.reader import read

__all__ = ["read"]
