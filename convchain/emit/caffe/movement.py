"""Moving values about. Caffe has no Permute, so convolutions whose weights are 0 and 1 do much of it."""

from dataclasses import replace

import numpy as np

from convchain.artifact.caffe_schema import MAX_INDEX
from convchain.emit.caffe.layer import emit, layer, unless_default
from convchain.emit.caffe.pooling import pooled_along
from convchain.ir import Node, Window, constant, ops
from convchain.ir.build import concat, narrow, reshape, take
from convchain.ir.dims import static, static_volume
from convchain.ir.rewrites.decompose import decomposed
from convchain.ir.rewrites.simplify import constant_value

_MOST_RUNS = 8  # of consecutive indices, for a gather to be written as slices
_LONGEST_MATRIX_AXIS = 1024  # for a gather or a resize to be written as a matrix product


@emit.register
def _concat(op: ops.Concat, *parts: Node) -> Node:
    return layer("Concat", *parts, result=op(*parts).shape, axis=unless_default(1, op.axis))


@emit.register
def _expand(op: ops.Expand, x: Node) -> Node:
    for axis, extent in enumerate(op.shape):
        if x.shape[axis] != extent:
            x = layer("Tile", x, result=x.type.with_extent(axis, extent).shape, axis=axis, tiles=extent)
    return x


@emit.register
def _slice(op: ops.Slice, x: Node) -> Node | None:
    """A slice with step 1 stays an op: `Net` joins those of one blob into one Slice layer."""
    start, length = static([op.start, op.length])
    if op.step == 1:
        return None
    if op.step < 0 or length == 1:
        return take(x, op.axis, start + np.arange(length) * op.step)
    span = narrow(x, op.axis, start, (length - 1) * op.step + 1)
    return pooled_along(ops.MaxPool(Window.square(1, op.step, rank=1)), span, op.axis)


@emit.register
def _upsample(op: ops.Upsample, x: Node) -> Node:
    channels = static_volume(x.shape[1:2])
    return _scattered(x, np.ones((channels, 1, *op.factors), "f4"), channels)


@emit.register
def _space_to_depth(op: ops.SpaceToDepth, x: Node) -> Node:
    """With the channels laid one below the other, each filter picks one pixel of every block."""
    plane = reshape(x, x.shape[0], 1, static_volume(x.shape[1:3]), x.shape[3])
    return reshape(_picked(plane, op.block, op.block), *op(x).shape)


@emit.register
def _depth_to_space(op: ops.DepthToSpace, x: Node) -> Node:
    shape, taps = op(x).shape, _one_tap_each(op.block, op.block)[None]
    if op.channel_major:
        channels = static_volume(shape[1:2])
        return _scattered(x, taps.repeat(channels, 0), channels)
    return reshape(_scattered(reshape(x, x.shape[0], op.block**2, shape[1] * x.shape[2], x.shape[3]), taps), *shape)


@emit.register
def _transpose(op: ops.Transpose, x: Node) -> Node:
    """Brings the axes forward in the wanted order, as many at a time as are already in that order."""
    extents, shape = x.shape, op(x).shape
    wanted = [axis for axis in op.order if extents[axis] != 1]
    waiting, outer = sorted(wanted), 1
    while waiting:
        start = end = waiting.index(wanted[0])
        while end < len(waiting) and waiting[end] == wanted[end - start]:
            end += 1
        parts = waiting[:start], waiting[start:end], waiting[end:]
        passed, moved, inner = (static_volume([extents[axis] for axis in part]) for part in parts)
        if start:
            x = _swapped(x, outer, passed, moved, inner)
        waiting, wanted, outer = parts[0] + parts[2], wanted[end - start :], outer * moved
    return reshape(x, *shape)


@emit.register
def _gather(op: ops.Gather, x: Node, indices: Node) -> Node | None:
    if (places := constant_value(indices)) is None:
        return None
    outer, extent, inner = (
        static_volume(x.shape[: op.axis]),
        static_volume([x.shape[op.axis]]),
        static_volume(x.shape[op.axis + 1 :]),
    )
    (jumps,) = np.nonzero(np.diff(places) != 1)
    if len(jumps) < _MOST_RUNS:
        return concat([narrow(x, op.axis, int(run[0]), len(run)) for run in np.split(places, jumps + 1)], op.axis)
    if extent <= _LONGEST_MATRIX_AXIS < static_volume(x.shape) // extent:
        return _times_matrix(x, op.axis, np.eye(extent, dtype="f4")[places])
    if outer * extent > MAX_INDEX:
        return None
    rows = constant((np.arange(outer)[:, None] * extent + places).ravel())
    picked = layer("BatchReindex", reshape(x, outer * extent, inner), rows, result=(*rows.shape, inner))
    return reshape(picked, *op(x, indices).shape)


@emit.register
def _gather_elements(op: ops.GatherElements, x: Node, indices: Node) -> Node | None:
    if (places := constant_value(indices)) is None or static_volume(x.shape) > MAX_INDEX:
        return None
    cells = op.evaluate(np.arange(static_volume(x.shape)).reshape(static(x.shape)), places)
    return reshape(take(reshape(x, static_volume(x.shape)), 0, cells.ravel()), *indices.shape)


@emit.register
def _resize(op: ops.Resize, x: Node) -> Node:
    """Along each axis, resizing is a matrix, which is found by resizing the identity matrix."""
    if max(static(x.shape[2:])) > _LONGEST_MATRIX_AXIS:
        return decomposed(op, x)
    for axis, (old, new) in enumerate(zip(static(x.shape[2:]), op.size, strict=True)):
        line = replace(op, size=(new,), scales=op.scales and (op.scales[axis],))
        matrix = line.evaluate(np.eye(old, dtype="f4")[None])[0].T
        if not np.array_equal(matrix, np.eye(old)):
            x = _times_matrix(x, axis + 2, matrix)
    return x


@emit.register
def _grid_sample(op: ops.GridSample, x: Node, grid: Node) -> Node | None:
    return None if constant_value(grid) is None else decomposed(op, x, grid)


def _times_matrix(x: Node, axis: int, matrix: np.ndarray) -> Node:
    """Multiplies one axis by a matrix of [new extent, old extent]."""
    if axis == x.rank - 1 > 0:
        return ops.MatMul()(x, matrix.T)
    planes = reshape(x, static_volume(x.shape[:axis]), x.shape[axis], 1, static_volume(x.shape[axis + 1 :]))
    y = ops.Conv(matrix[:, :, None, None], np.zeros(len(matrix), "f4"), Window.square(1))(planes)
    return reshape(y, *x.type.with_extent(axis, len(matrix)).shape)


def _swapped(x: Node, outer: int, first: int, second: int, inner: int) -> Node:
    """[outer, first, second, inner] with the middle two swapped. The cost grows with the shorter of them."""
    if second <= first:
        return _picked(reshape(x, outer, 1, first * second, inner), second, 1)
    return _scattered(reshape(x, outer, first, second, inner), _one_tap_each(first, 1)[None])


def _picked(plane: Node, height: int, width: int) -> Node:
    """One channel for each position within a block."""
    kernel = _one_tap_each(height, width)[:, None]
    return ops.Conv(kernel, np.zeros(len(kernel), "f4"), _blocks(kernel))(plane)


def _scattered(x: Node, kernel: np.ndarray, groups: int = 1) -> Node:
    return ops.ConvTranspose(kernel, np.zeros(len(kernel), "f4"), _blocks(kernel), groups)(x)


def _blocks(kernel: np.ndarray) -> Window:
    sides = kernel.shape[2:]
    return replace(Window.square(1, rank=len(sides)), kernel=sides, strides=sides)


def _one_tap_each(height: int, width: int) -> np.ndarray:
    return np.eye(height * width, dtype="f4").reshape(-1, height, width)
