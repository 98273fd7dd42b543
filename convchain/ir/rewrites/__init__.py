"""Graph-to-graph transformations that keep the numbers."""

from convchain.ir.rewrites.decompose import decompose
from convchain.ir.rewrites.driver import rewrite
from convchain.ir.rewrites.precision import half_precision
from convchain.ir.rewrites.simplify import simplify

__all__ = ["decompose", "half_precision", "rewrite", "simplify"]
