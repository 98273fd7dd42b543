"""Operators that pick cells, or add some at the border."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape, is_likely, is_negative, require
from convchain.importers.onnx.call import Call, checked_axes, operator
from convchain.importers.onnx.operators.unpooling import scatter_as_unpooling
from convchain.importers.onnx.values import (
    Value,
    as_node,
    as_nodes,
    check_growth,
    depends_on_data,
    is_plain,
    moved,
    reshaped,
)
from convchain.ir import Dim, Node, build, ops
from convchain.ir.bounds import bounds
from convchain.ir.dims import ceil_div, is_static, shape_text, static, volume

# Exporters write "to the end" as some large number. No dynamic extent is taken to reach this one.
_BEYOND_ANY_EXTENT = 1 << 29


def _cells(x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    if isinstance(length, int) and length < 1 and is_static(x.shape):
        return np.empty(static((*x.shape[:axis], 0, *x.shape[axis + 1 :])), x.dtype)
    return moved(ops.Slice(axis, start, length, step if length != 1 else 1), x)


@operator("Slice", "DynamicSlice")
def slice_(call: Call) -> Value:
    x, starts, ends = call.value(), call.dims(1, "starts"), call.dims(2, "ends")
    axes = checked_axes(call.fixed(3, "axes", range(len(starts))), len(x.shape))
    for axis, start, end, step in zip(axes, starts, ends, call.fixed(4, "steps", [1] * len(axes)), strict=True):
        extent = x.shape[axis]
        if step > 0:
            start, end = _position(start, extent, 0, extent), _position(end, extent, 0, extent)
        else:
            start, end = _position(start, extent, 0, extent - 1), _position(end, extent, -1, extent - 1)
        x = _cells(x, axis, start, ceil_div(end - start if step > 0 else start - end, abs(step)), step)
    return x


def _position(index: Dim, extent: Dim, lowest: int, highest: Dim) -> Dim:
    """Counted from the start, and clamped. If clamping depends on a symbol, a size rule pins the case assumed."""
    if isinstance(index, int) and not isinstance(extent, int) and abs(index) >= _BEYOND_ANY_EXTENT:
        return highest if index > 0 else lowest
    place = index + extent if is_negative(index) else index
    for limit, excess in ((highest, place - highest), (lowest, lowest - place)):
        # A constant such as 9999 can mean "to the end". A computed index is meant to lie inside.
        if bounds(excess)[0] >= 0 or (isinstance(index, int) and is_likely(excess - 1)):
            require(excess)
            return limit
    return place


@operator("Crop")
def crop(call: Call) -> Value:
    """It was experimental, and left the standard with opset 10."""
    x, (left, top, right, bottom) = call.value(), call.integers("border")
    height, width = call.integers("scale", ()) or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return _cells(_cells(x, 2, top, height), 3, left, width)


@operator("Split")
def split(call: Call) -> list[Value]:
    x, count = call.value(), len(call.step.outputs)
    axis = call.axis(len(x.shape), 0)
    extent, lengths = x.shape[axis], call.dims(1, "split", None)
    if call.integer("num_outputs", count) != count or len(lengths or range(count)) != count:
        raise ConvchainError(f"its attributes contradict its {count} outputs.")
    if not lengths:
        lengths = [ceil_div(extent, count)] * (count - 1)
        lengths.append(extent - sum(lengths))
    return parts_of(x, axis, lengths)


def parts_of(x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    extent = x.shape[axis]
    if (isinstance(excess := sum(lengths) - extent, int) and excess) or any(map(is_negative, lengths)):
        raise ConvchainError(f"parts of {shape_text(lengths)} do not add up to {extent}.")
    parts = [_cells(x, axis, start, length) for start, length in zip(accumulate([0, *lengths]), lengths, strict=False)]
    require(excess)
    require(-excess)
    return parts


@operator("Gather")
def gather(call: Call) -> Value:
    x, indices = call.value(), call.value(1)
    axis = call.axis(len(x.shape), 0)
    extent, flat = x.shape[axis], reshaped(indices, [volume(indices.shape)])
    if isinstance(flat, np.ndarray) and flat.size == 1 and flat.dtype.kind != "f":
        index = flat.item()
        picked = _cells(x, axis, index + extent if is_negative(index) else index, 1)
    else:
        picked = moved(ops.Gather(axis), x, _in_range(flat, extent))
    return reshaped(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def gather_elements(call: Call) -> Value:
    x, indices = call.value(), call.value(1)
    axis = call.axis(len(x.shape), 0)
    for other, length in enumerate(indices.shape):
        if other != axis and length != x.shape[other]:
            x = _cells(x, other, 0, length)
    return moved(ops.GatherElements(axis), x, _in_range(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(call: Call) -> Value:
    x, indices, shared = call.value(), call.value(1), call.integer("batch_dims", 0)
    if not isinstance(depth := indices.shape[-1], int) or not 0 <= shared < shared + depth <= len(x.shape):
        raise ConvchainError(f"indices of {shape_text(indices.shape)} do not fit a tensor of {shape_text(x.shape)}.")
    samples, inner = volume(x.shape[:shared]), x.shape[shared + depth :]
    tuples = reshaped(indices, (samples, volume(indices.shape[shared:-1]), depth))
    row = build.reshape(ops.Range(0, samples, "int64")(), samples, 1, 1)
    for column, extent in enumerate(x.shape[shared : shared + depth]):
        row = row * ops.Range(extent, 1, "int64")() + as_node(_in_range(_cells(tuples, 2, column, 1), extent))
    table = reshaped(x, (volume(x.shape[: shared + depth]), *inner))
    return reshaped(moved(ops.Gather(0), table, reshaped(row, [volume(row.shape)])), (*indices.shape[:-1], *inner))


def _in_range(indices: Value, extent: Dim) -> Value:
    """Negative indices count from the end. Computed ones are clamped, since compiled code does not check them."""
    if "int" not in (dtype := as_node(indices).dtype):
        raise ConvchainError(f"its indices must be integers, not {dtype}.")
    if isinstance(indices, np.ndarray) and is_plain(indices):
        needed = max(int(indices.max()) + 1, -int(indices.min()))
        if isinstance(extent, int):
            if extent < needed:
                raise ConvchainError(f"some of its indices lie outside an axis of {extent}.")
            return indices.astype(np.int64) % extent
        require(extent - needed)
    given = build.cast(as_node(indices), "int64")
    if isinstance(given.op, ops.TopK) and given.inputs[0].shape[given.op.axis] == extent:
        return given
    last, where, greater = build.reshape(ops.Range(extent - 1, 1, "int64")()), ops.Where(), ops.Greater()
    counted = where(greater(0, given), given + last + 1, given)
    return where(greater(counted, last), last, where(greater(0, counted), 0, counted))


@operator("ScatterND")
def scatter_nd(call: Call) -> Value:
    """PyTorch writes this for an assignment such as `y[..., 0:2] = ...`, which becomes a Concat."""
    call.choice("reduction", "none")
    if isinstance(given := call.value(1), Node) and depends_on_data(given):
        return scatter_as_unpooling(call)
    indices = call.known(1, "indices")
    x, updates = as_nodes(call.value(), call.value(2))
    depth = indices.shape[-1]
    if not is_static(x.shape[:depth]) or not is_plain(indices):
        raise NeedsFixedShape("what it overwrites")
    size, inner = static(x.shape[:depth]), x.shape[depth:]
    rows = indices.reshape(-1, depth)
    targets = np.ravel_multi_index(tuple((rows + (rows < 0) * np.array(size)).T), size)
    check_growth(size)
    cells = np.arange(np.prod(size)).reshape(size)
    for axis, extent in enumerate(size):
        start, end = rows[0, axis].item() % extent, rows[-1, axis].item() % extent + 1
        if np.array_equal(targets, cells.take(range(start, end), axis).ravel()):
            middle = build.reshape(updates, *x.type.with_extent(axis, end - start).shape)
            before = [build.narrow(x, axis, 0, start)] if start else []
            after = [build.narrow(x, axis, end, extent - end)] if end < extent else []
            return build.concat([*before, middle, *after], axis)
    sources = cells.ravel()
    sources[targets] = cells.size + np.arange(len(targets))
    both = build.concat([build.reshape(x, cells.size, *inner), build.reshape(updates, len(targets), *inner)], 0)
    return build.reshape(build.take(both, 0, sources), *x.shape)


@operator("Pad")
def pad(call: Call) -> Value:
    x, mode = call.node(), call.choice("mode", "constant", "reflect", "edge", "wrap")
    amounts = call.dims(1, "paddings" if "paddings" in call.step.attributes else "pads")
    (value,) = call.vector(2, "value") or [0]
    axes = checked_axes(call.fixed(3, "axes", range(x.rank)), x.rank)
    if len(amounts) != 2 * len(axes):
        raise ConvchainError(f"it has {len(amounts)} pads for {len(axes)} axes, and needs two for each.")
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        x = _padded(x, axis, before, after, mode, float(value))
    return x


def _padded(x: Node, axis: int, before: Dim, after: Dim, mode: str, value: float) -> Node:
    """A negative amount crops. One that depends on the size is added in full, and the excess is cut off again."""
    if isinstance(before, int) and isinstance(after, int) and min(before, after) < 0:
        x = build.narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        before, after = max(before, 0), max(after, 0)
    ranges = [bounds(amount) for amount in (before, after)]
    if any(math.isinf(most) for _, most in ranges):
        raise NeedsFixedShape("its padding")
    if mode != "constant" and min(least for least, _ in ranges) < 0:
        raise NeedsFixedShape("whether it crops")
    widest = [int(max(most, 0)) for _, most in ranges]
    if mode == "constant":
        y = build.pad_axis(x, axis, widest[0], widest[1], value)
    else:
        first, last = ([_border(x, axis, mode, count, side)] if count else [] for side, count in enumerate(widest))
        y = build.concat([*first, x, *last], axis)
    return build.narrow(y, axis, widest[0] - before, x.shape[axis] + before + after)


def _border(x: Node, axis: int, mode: str, count: int, is_after: int) -> Node:
    last = x.shape[axis] - 1
    if mode == "reflect":
        return build.narrow(x, axis, last - 1 if is_after else count, count, -1 if count > 1 else 1)
    if mode == "wrap":
        return build.narrow(x, axis, 0 if is_after else last + 1 - count, count)
    return ops.Expand(x.type.with_extent(axis, count).shape)(build.narrow(x, axis, last if is_after else 0, 1))
