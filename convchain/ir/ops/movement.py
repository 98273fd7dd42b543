"""Ops that move values without computing new ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from convchain.ir.dims import Dim, Shape, shape_text, static, volume
from convchain.ir.dtypes import ANY, INDICES, DTypes
from convchain.ir.graph import Op, ShapeError, TensorType
from convchain.ir.ops.checks import check_axis, common_dtype, simplest
from convchain.ir.window import Pads


class Movement(Op):
    input_dtypes: ClassVar[tuple[DTypes, ...]] = (ANY,)


@dataclass(frozen=True)
class Range(Op):
    """`start`, `start + 1` and so on. It is also how a symbolic extent becomes a value."""

    start: Dim
    length: Dim
    dtype: str = "float32"

    def infer(self) -> TensorType:
        return TensorType((self.length,), self.dtype)

    def evaluate(self) -> np.ndarray:
        start, length = static((self.start, self.length))
        return np.arange(start, start + length).astype(self.dtype)


@dataclass(frozen=True)
class Reshape(Movement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.shape)

    def equalities(self, x: TensorType) -> Iterable[tuple[Dim, Dim]]:
        return [(volume(x.shape), volume(self.shape))]

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(static(self.shape))


@dataclass(frozen=True)
class Transpose(Movement):
    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise ShapeError(f"{list(self.order)} is no order of the axes of {x}.")
        return x.with_shape(x.shape[axis] for axis in self.order)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Expand(Movement):
    """Broadcast the axes of extent 1 to `shape`, which has the same rank."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if len(self.shape) != x.rank:
            raise ShapeError(f"{x} cannot be stretched to {shape_text(self.shape)}.")
        return x.with_shape(self.shape)

    def equalities(self, x: TensorType) -> Iterable[tuple[Dim, Dim]]:
        return [(old, new) for old, new in zip(x.shape, self.shape, strict=True) if old != 1]

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, static(self.shape))


@dataclass(frozen=True)
class Slice(Movement):
    """`length` cells of one axis, from `start` on, `step` apart. A negative step runs backwards."""

    axis: int
    start: Dim
    length: Dim
    step: int = 1

    @property
    def last(self) -> Dim:
        return self.start + (self.length - 1) * self.step

    def infer(self, x: TensorType) -> TensorType:
        check_axis(self.axis, x)
        if self.step == 0 or any(isinstance(margin, int) and margin < 1 for margin in self.positives(x)):
            raise ShapeError(f"axis {self.axis} of {x} has no cells {self.start} to {self.last}.")
        return x.with_extent(self.axis, self.length)

    def positives(self, x: TensorType) -> Iterable[Dim]:
        first, last = (self.start, self.last) if self.step > 0 else (self.last, self.start)
        return [first + 1, x.shape[self.axis] - last]

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        before = (slice(None),) * self.axis
        return x[*before, self.start :: self.step][*before, : self.length]


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        check_axis(self.axis, inputs[0])
        if len({x.rank for x in inputs}) != 1:
            raise ShapeError(f"Concat cannot join {' and '.join(map(str, inputs))}: their ranks differ.")
        columns = enumerate(zip(*(x.shape for x in inputs), strict=True))
        shape = (sum(extents) if axis == self.axis else simplest(extents) for axis, extents in columns)
        return TensorType(tuple(shape), common_dtype(inputs))

    def equalities(self, first: TensorType, *others: TensorType) -> Iterable[tuple[Dim, Dim]]:
        return [(first.shape[a], x.shape[a]) for x in others for a in range(first.rank) if a != self.axis]

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Pad(Movement):
    """Surround every axis with `value`."""

    pads: Pads
    value: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        if len(self.pads) != x.rank or any(min(pair) < 0 for pair in self.pads):
            raise ShapeError(f"{x} cannot be padded by {list(self.pads)}.")
        return x.with_shape(dim + sum(pair) for dim, pair in zip(x.shape, self.pads, strict=True))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, self.pads, constant_values=self.value)


@dataclass(frozen=True)
class Gather(Movement):
    """`x, indices`: pick whole slices along `axis`. The indices are a vector, all within range."""

    axis: int

    input_dtypes = (ANY, INDICES)

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        check_axis(self.axis, x)
        if indices.rank != 1:
            raise ShapeError(f"Gather takes a vector of indices, not {indices}.")
        return x.with_extent(self.axis, indices.shape[0])

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return x.take(indices, self.axis)


@dataclass(frozen=True)
class GatherElements(Movement):
    """`x, indices`: like Gather, with an index for each output element. The other axes are as in `x`."""

    axis: int

    input_dtypes = (ANY, INDICES)

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        check_axis(self.axis, x)
        if indices.rank != x.rank:
            raise ShapeError(f"GatherElements takes indices of the rank of {x}, not {indices}.")
        return x.with_shape(indices.shape)

    def equalities(self, x: TensorType, indices: TensorType) -> Iterable[tuple[Dim, Dim]]:
        return [(x.shape[axis], indices.shape[axis]) for axis in range(x.rank) if axis != self.axis]

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x, indices, self.axis)


@dataclass(frozen=True)
class BlockShuffle(Movement):
    """Trades pixels for channels: split the axes, reorder them, and merge them again."""

    block: int

    def steps(self, shape: Shape) -> tuple[Reshape, Transpose, Reshape]:
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        if x.rank != 4 or self.block < 1:
            raise ShapeError(f"blocks of {self.block} cannot be moved in {x}.")
        return x.with_shape(self.steps(x.shape)[-1].shape)

    def equalities(self, x: TensorType) -> Iterable[tuple[Dim, Dim]]:
        return self.steps(x.shape)[0].equalities(x)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        for step in self.steps(x.shape):
            x = step.evaluate(x)
        return x


class SpaceToDepth(BlockShuffle):
    """Output channel `(dy * block + dx) * C + c` holds pixel `(dy, dx)` of each block of channel `c`."""

    def steps(self, shape: Shape) -> tuple[Reshape, Transpose, Reshape]:
        n, c, b = shape[0], shape[1], self.block
        h, w = shape[2] // b, shape[3] // b
        return Reshape((n, c, h, b, w, b)), Transpose((0, 3, 5, 1, 2, 4)), Reshape((n, c * b * b, h, w))


@dataclass(frozen=True)
class DepthToSpace(BlockShuffle):
    """The inverse of SpaceToDepth, or with `channel_major` a pixel shuffle: `(c * block + dy) * block + dx`."""

    channel_major: bool = False

    def steps(self, shape: Shape) -> tuple[Reshape, Transpose, Reshape]:
        n, _, h, w = shape
        b, c = self.block, shape[1] // self.block**2
        merge = Reshape((n, c, h * b, w * b))
        if self.channel_major:
            return Reshape((n, c, b, b, h, w)), Transpose((0, 1, 4, 2, 5, 3)), merge
        return Reshape((n, b, b, c, h, w)), Transpose((0, 3, 4, 1, 5, 2)), merge


@dataclass(frozen=True)
class Upsample(Movement):
    """Nearest-neighbour enlargement: repeat each cell of each spatial axis a whole number of times."""

    factors: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if x.rank != len(self.factors) + 2 or min(self.factors, default=0) < 1:
            raise ShapeError(f"{x} cannot be upsampled by {list(self.factors)}.")
        return x.with_shape(dim * factor for dim, factor in zip(x.shape, (1, 1, *self.factors), strict=True))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        for axis, factor in enumerate(self.factors, start=2):
            x = x.repeat(factor, axis)
        return x
