"""Pooling over regions of interest, as the R-CNN family does it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convchain.ir.graph import Op, ShapeError, TensorType


class Maths(NamedTuple):
    """What `RoiPool.cells` needs beside arithmetic, for one kind of value: arrays, nodes or a kernel's floats."""

    floor: Callable[[Any], Any]
    maximum: Callable[[Any, Any], Any]
    minimum: Callable[[Any, Any], Any]
    divide: Callable[[Any, float], Any] = operator.truediv

    def rounded(self, x: Any, plus: float = 0.0) -> Any:
        """Halves go away from zero, as in C."""
        return self.floor(self.maximum(x, 0.0) + 0.5) + plus - self.floor(self.maximum(0.0 - x, 0.0) + 0.5)

    def within(self, x: Any, most: Any) -> Any:
        return self.minimum(self.maximum(x, 0.0), most)


_NUMPY = Maths(np.floor, np.fmax, np.fmin)


@dataclass(frozen=True)
class RoiPool(Op):
    """`x, rois`: cuts each region into `bins` rows and columns, and pools each bin. An empty bin gives 0.

    `x` is [N, C, H, W], and the result [R, channels, *bins]. `rois` are [R, 5]: the sample, and then the left, top,
    right and bottom pixel of the region, in a photo of which `x` has `scale` times the size.
    """

    bins: tuple[int, int]
    scale: float

    def infer(self, x: TensorType, rois: TensorType) -> TensorType:
        if x.rank != 4 or not isinstance(x.shape[1], int) or rois.shape[1:] != (5,):
            raise ShapeError(f"pooling over regions takes a map of [N, C, H, W] and [R, 5], not {x} and {rois}.")
        return x.with_shape((rois.shape[0], self.channels(x.shape[1]), *self.bins))

    def channels(self, of_input: int) -> int:
        """Those of the result."""
        raise NotImplementedError

    def first_channel(self, row: Any, column: Any, channels: int) -> Any:
        """Where in the input the `channels` begin that a bin pools."""
        raise NotImplementedError

    def cells(self, axis: int, first: Any, last: Any, index: Any, extent: Any, maths: Maths) -> tuple[Any, Any]:
        """Where bin `index` of a region from pixel `first` to `last` starts and stops, in a map's `extent` cells.

        The steps are Caffe's, in float32, since another rounding can add a cell to a bin.
        """
        raise NotImplementedError

    def pooled(self, cells: np.ndarray) -> np.ndarray:
        """Of [rows, columns, channels]."""
        raise NotImplementedError

    def evaluate(self, x: np.ndarray, rois: np.ndarray) -> np.ndarray:
        rois, channels = rois.astype("f4"), self.channels(x.shape[1])
        samples = _NUMPY.within(rois[:, 0], len(x) - 1).astype(int)
        rows, columns = (
            np.stack(self.cells(axis, *edges, np.arange(self.bins[axis], dtype="f4"), x.shape[2 + axis], _NUMPY), 2)
            for axis, edges in enumerate([(rois[:, 2:3], rois[:, 4:5]), (rois[:, 1:2], rois[:, 3:4])])
        )
        maps = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
        result = np.zeros((len(rois), *self.bins, channels), x.dtype)
        for roi, row, column in np.ndindex(result.shape[:3]):
            down, across = (slice(*map(int, pair)) for pair in (rows[roi, row], columns[roi, column]))
            first = self.first_channel(row, column, channels)
            if (cells := maps[samples[roi], down, across, first : first + channels]).size:
                result[roi, row, column] = self.pooled(cells)
        return result.transpose(0, 3, 1, 2)


class RoiMaxPool(RoiPool):
    """Fast R-CNN's: the region is rounded to whole cells, and each bin gives its largest values."""

    def channels(self, of_input: int) -> int:
        return of_input

    def first_channel(self, row: Any, column: Any, channels: int) -> Any:
        return 0

    def cells(self, axis: int, first: Any, last: Any, index: Any, extent: Any, maths: Maths) -> tuple[Any, Any]:
        start = maths.rounded(first * self.scale)
        length = maths.maximum(maths.rounded(last * self.scale, plus=1.0) - start, 1.0)
        size = maths.divide(length, float(self.bins[axis]))
        low, high = start + maths.floor(index * size), start - maths.floor(0.0 - (index + 1.0) * size)
        return maths.within(low, extent), maths.within(high, extent)

    def pooled(self, cells: np.ndarray) -> np.ndarray:
        return cells.max(axis=(0, 1))


class PsRoiPool(RoiPool):
    """R-FCN's position-sensitive mean: the input holds a set of channels for each bin, one set after the other."""

    def channels(self, of_input: int) -> int:
        count, rest = divmod(of_input, self.bins[0] * self.bins[1])
        if rest:
            raise ShapeError(f"{of_input} channels cannot be divided among {self.bins[0]}x{self.bins[1]} bins.")
        return count

    def first_channel(self, row: Any, column: Any, channels: int) -> Any:
        return (row * self.bins[1] + column) * channels

    def cells(self, axis: int, first: Any, last: Any, index: Any, extent: Any, maths: Maths) -> tuple[Any, Any]:
        def times(a: Any, b: Any) -> Any:
            """The maximum changes nothing, but keeps a compiler from fusing the product with the sum after it."""
            return maths.maximum(a * b, -1e30)

        start, stop = times(maths.rounded(first), self.scale), times(maths.rounded(last, plus=1.0), self.scale)
        size = maths.divide(maths.maximum(stop - start, 0.1), float(self.bins[axis]))
        low, high = times(index, size) + start, times(index + 1.0, size) + start
        return maths.within(maths.floor(low), extent), maths.within(0.0 - maths.floor(0.0 - high), extent)

    def pooled(self, cells: np.ndarray) -> np.ndarray:
        return cells.mean(axis=(0, 1))
