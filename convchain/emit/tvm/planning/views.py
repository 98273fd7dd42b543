"""Where tensors lie in memory. A view reads a buffer through strides, as a NumPy array does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from convchain.ir import Dim, Node, ops
from convchain.ir.dims import Shape, exact_quotient

VIEW_OPS = (ops.Reshape, ops.Transpose, ops.Slice, ops.Expand)


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: str
    size: Dim  # in elements
    value: np.ndarray | None = None  # the contents, if they are constant

    @property
    def item_size(self) -> int:
        return np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class View:
    """Strides and the offset count elements. The stride of an axis of extent 1 is 0."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Dim = 0

    def __post_init__(self) -> None:
        strides = tuple(0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @classmethod
    def dense(cls, shape: Shape, dtype: str, inner: int | None = None, pitch: Dim | None = None) -> View:
        """A new row-major buffer, except that axis `inner` comes last, with room for `pitch` elements."""
        strides: list[Dim] = [0] * len(shape)
        size: Dim = 1
        for axis in sorted(range(len(shape)), key=lambda axis: (axis == inner, axis), reverse=True):
            strides[axis] = size
            size *= pitch if axis == inner and pitch else shape[axis]
        return cls(Buffer(dtype, size), shape, tuple(strides))

    @classmethod
    def of(cls, value: np.ndarray) -> View:
        view = cls.dense(value.shape, value.dtype.name)
        return replace(view, buffer=replace(view.buffer, value=value))

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def inner(self) -> int | None:
        """The axis along which elements lie closest together, if there is one."""
        steps = {axis: abs(step) for axis, step in enumerate(self.strides) if isinstance(step, int) and step}
        return min(steps, key=steps.__getitem__, default=None)

    def through(self, node: Node) -> View | None:
        """The view of `node`, one of VIEW_OPS, if this is the view of its input. None if strides cannot do that."""
        match node.op:
            case ops.Transpose(order):
                return self.transposed(order)
            case ops.Slice(axis, start, length, step):
                return self.sliced(axis, start, length, step)
            case ops.Expand(shape):
                return self.broadcast(shape)
        return self.reshaped(node.shape)

    def back_through(self, node: Node) -> View | None:
        """Where the input of `node` must be written for `node` to lie here, if that can be done."""
        match node.op:
            case ops.Transpose(order):
                return self.transposed([order.index(axis) for axis in range(len(order))])
            case ops.Reshape():
                return self.reshaped(node.inputs[0].shape)
        return None

    def transposed(self, order: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def sliced(self, axis: int, start: Dim, length: Dim, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def broadcast(self, shape: Shape) -> View:
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def reshaped(self, shape: Shape) -> View | None:
        (flat,) = merged([self])
        runs = list(zip(flat.shape, flat.strides, strict=True))
        strides: list[Dim] = []
        left, stride = runs.pop()
        for extent in reversed(shape):
            if left == 1 and extent != 1 and runs:
                left, stride = runs.pop()
            strides.append(stride)
            stride *= extent
            if runs:  # the outermost run needs no check, which symbolic extents might fail
                if (rest := exact_quotient(left, extent)) is None:
                    return None
                left = rest
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def with_last(self, axis: int) -> View:
        return self.transposed([*(other for other in range(len(self.shape)) if other != axis), axis])

    def channels_last(self) -> View:
        return self.with_last(1)


def merged(views: Sequence[View], count: int | None = None) -> list[View]:
    """Coalesces the first `count` axes, which all views share, wherever they are contiguous in every view."""
    shape = views[0].shape
    count = len(shape) if count is None else count
    runs: list[tuple[Dim, list[Dim]]] = []
    for axis, extent in enumerate(shape[:count]):
        strides = [view.strides[axis] for view in views]
        if extent == 1:
            continue
        if runs and runs[-1][1] == [stride * extent for stride in strides]:
            extent *= runs.pop()[0]
        runs.append((extent, strides))
    runs = runs or [(1, [0] * len(views))]
    extents = [extent for extent, _ in runs]
    return [
        replace(
            view,
            shape=(*extents, *view.shape[count:]),
            strides=(*(strides[which] for _, strides in runs), *view.strides[count:]),
        )
        for which, view in enumerate(views)
    ]
