"""Ops that combine the values in a window, or along whole axes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from convchain.ir.dims import Dim
from convchain.ir.graph import Op, ShapeError, TensorType
from convchain.ir.ops.checks import check_axis
from convchain.ir.window import Window

_MAX_LRN_SIZE = 4095


@dataclass(frozen=True)
class Pool(Op):
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        window, size = self.window, self.window.spatial_shape(x)
        counts = window.output_size(size)
        is_wide = any(max(pads) >= span for pads, span in zip(window.pads, window.spans, strict=True))
        if is_wide or any(self._steps_over(axis, size[axis], counts[axis]) for axis in range(window.rank)):
            raise ShapeError(
                f"the padding {list(window.pads)} is so wide that some pooling windows, which span "
                f"{list(window.spans)} on {x}, would hold no pixel."
            )
        return x.with_shape((*x.shape[:2], *counts))

    def positives(self, x: TensorType) -> Iterable[Dim]:
        axes = zip(x.shape[2:], self.window.dilations, self.window.pads, strict=True)
        return [extent - dilation + 1 for extent, dilation, (before, _) in axes if before]

    def _steps_over(self, axis: int, extent: Dim, count: Dim) -> bool:
        """Whether a window that starts in the padding has the whole map between two of its taps."""
        if not isinstance(extent, int) or not isinstance(count, int):
            return False
        starts = range(-self.window.pads[axis][0], 0, self.window.strides[axis])[: max(count, 0)]
        return any(start % self.window.dilations[axis] >= extent for start in starts)


class MaxPool(Pool):
    """The largest value in each window. Padding never wins."""

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return reduce(np.maximum, self.window.tap_views(x, fill=-np.inf))


@dataclass(frozen=True)
class AvgPool(Pool):
    """The mean of each window, over its real pixels alone unless `counts_padding`."""

    counts_padding: bool = False

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        counts = self.window.tap_views(np.ones_like(x[:1, :1]), fill=self.counts_padding)
        return reduce(np.add, self.window.tap_views(x, fill=0)) / reduce(np.add, counts)


@dataclass(frozen=True)
class Lrn(Op):
    """x * (bias + alpha / size * S) ** -beta, where S sums squares over `size` neighbouring channels."""

    size: int
    alpha: float
    beta: float
    bias: float

    @property
    def window(self) -> Window:
        return Window((self.size,), (1,), (1,), (((self.size - 1) // 2, self.size // 2),))

    def infer(self, x: TensorType) -> TensorType:
        if x.rank != 4 or self.size % 2 != 1 or self.size < 1:
            raise ShapeError(f"LRN takes an odd size and a 4-D input, not {self.size} and {x}.")
        if self.size > _MAX_LRN_SIZE:
            raise ShapeError(f"an LRN size of {self.size:,} exceeds the limit of {_MAX_LRN_SIZE:,}.")
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        squares = reduce(np.add, self.window.tap_views(np.moveaxis(x * x, 1, -1), fill=0))
        return x * (self.bias + self.alpha / self.size * np.moveaxis(squares, -1, 1)) ** -self.beta


@dataclass(frozen=True)
class Reduce(Op):
    """The reduced axes stay, with an extent of 1."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if not self.axes or len(set(self.axes)) != len(self.axes):
            raise ShapeError(f"a reduction needs distinct axes, not {list(self.axes)}.")
        for axis in self.axes:
            check_axis(axis, x)
        return x.with_shape(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape))


class ReduceSum(Reduce):
    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.sum(self.axes, keepdims=True)


class ReduceMean(Reduce):
    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.mean(self.axes, keepdims=True)


class ReduceMax(Reduce):
    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.max(self.axes, keepdims=True)


@dataclass(frozen=True)
class Softmax(Op):
    """Over the one axis."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        check_axis(self.axis, x)
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        powers = np.exp(x - x.max(self.axis, keepdims=True))
        return powers / powers.sum(self.axis, keepdims=True)
