"""Ops that read a map between its cells. Their arithmetic is written once, in `convchain.ir.sampling`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from convchain.ir.dims import Dim, Shape, shape_text
from convchain.ir.graph import Graph, Op, ShapeError, TensorType, constant
from convchain.ir.ops.checks import common_dtype

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
Padding = Literal["zeros", "border", "reflection"]


@dataclass(frozen=True)
class Resampling(Op):
    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        from convchain.ir import reference, sampling  # both are built on the ops

        result = sampling.decomposed(self, *(constant(x, x.dtype.name) for x in inputs))
        return reference.run(Graph({}, {"result": result}), {})["result"]


@dataclass(frozen=True)
class Resize(Resampling):
    """Bring the spatial axes to `size`. Beyond the border, the edge repeats.

    Output cell `i` of an axis lies at this position in the input, worked out in float32:

        asymmetric          i / scale
        half_pixel          (i + 0.5) / scale - 0.5
        pytorch_half_pixel  the same, but 0 if the output has one cell
        align_corners       i * (old - 1) / (new - 1), or 0 if the output has one cell

    Without `scales`, each scale is `new / old`. `rounding` is for nearest, and `cubic_a` for cubic.
    A map that keeps its size on every axis is copied whatever the scales, as in onnxruntime and PyTorch.
    """

    size: Shape
    mode: Mode
    coordinates: Coordinates
    rounding: Rounding = "floor"
    scales: tuple[float, ...] | None = None
    cubic_a: float = -0.75

    def infer(self, x: TensorType) -> TensorType:
        if not self.size or x.rank != len(self.size) + 2 or len(self.scales or self.size) != len(self.size):
            raise ShapeError(f"{x} cannot be resized to {shape_text(self.size)}.")
        return x.with_shape((*x.shape[:2], *self.size))


@dataclass(frozen=True)
class GridSample(Resampling):
    """`x, grid`: read [N, C, *size] at the points of [N, *new size, axes], which list the last axis first.

    -1 and 1 are the outer edges of `x`, or with `align_corners` the centres of its outer cells.
    Nearest rounds halves to even.
    """

    mode: Mode = "linear"
    padding: Padding = "zeros"
    align_corners: bool = False

    def infer(self, x: TensorType, grid: TensorType) -> TensorType:
        if x.rank < 3 or grid.rank != x.rank or grid.shape[-1] != x.rank - 2:
            raise ShapeError(f"{x} cannot be sampled with a grid of {shape_text(grid.shape)}.")
        return TensorType((*x.shape[:2], *grid.shape[1:-1]), common_dtype([x, grid]))

    def equalities(self, x: TensorType, grid: TensorType) -> Iterable[tuple[Dim, Dim]]:
        return [(x.shape[0], grid.shape[0])]
