"""The small graph that importers build and emitters read. It knows no file format and no target."""

from convchain.ir.dims import Dim, Shape
from convchain.ir.graph import Graph, Node, Op, Origin, ShapeError, TensorType, at, constant
from convchain.ir.window import Window

__all__ = [
    "Dim",
    "Graph",
    "Node",
    "Op",
    "Origin",
    "Shape",
    "ShapeError",
    "TensorType",
    "Window",
    "at",
    "constant",
]
