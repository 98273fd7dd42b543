"""Pooling and reductions. Caffe's Pooling is 2-D, pads both sides alike and rounds up."""

from dataclasses import replace
from functools import reduce

import numpy as np

from convchain.artifact.caffe_schema import rounded_up
from convchain.emit.caffe.layer import EnumValue, emit, layer
from convchain.emit.caffe.linear import cropped, symmetrically_padded, window_fields
from convchain.ir import Node, Window, ops
from convchain.ir.build import narrow, pad_axis, reshape
from convchain.ir.dims import static, static_volume
from convchain.ir.graph import LARGEST_FLOAT
from convchain.ir.rewrites.decompose import decomposed


@emit.register
def _pool(op: ops.MaxPool | ops.AvgPool, x: Node) -> Node:
    window, shape, is_max = op.window, op(x).shape, isinstance(op, ops.MaxPool)
    if window.spans != window.kernel:
        return _dilated_maximum(window, x) if is_max else decomposed(op, x)
    if window.rank != 2:
        for axis in range(window.rank):
            line = Window((window.kernel[axis],), (window.strides[axis],), (1,), (window.pads[axis],))
            x = pooled_along(replace(op, window=line), x, axis + 2)
        return x

    for axis, (kernel, stride, (before, _)) in enumerate(zip(window.kernel, window.strides, window.pads, strict=True)):
        if kernel < stride:  # rounding up could add a window that holds no pixel
            used = (shape[axis + 2] - 1) * stride + kernel - before
            x = narrow(x, axis + 2, 0, min(static([used, x.shape[axis + 2]])))
    even, extra = symmetrically_padded(window, x.shape[2:], rounds_up=True)
    result = (*shape[:2], *rounded_up(even).output_size(x.shape[2:]))
    y = cropped(layer("Pooling", x, result=result, pool=_method(is_max), **window_fields(even)), extra, shape)
    if isinstance(op, ops.AvgPool):
        y *= np.outer(*(_divisor_ratios(op, even, x, axis) for axis in (0, 1)))
    return y


@emit.register
def _reduction(op: ops.ReduceSum | ops.ReduceMean | ops.ReduceMax, x: Node) -> Node:
    is_max, count = isinstance(op, ops.ReduceMax), static_volume([x.shape[axis] for axis in op.axes])
    if isinstance(op, ops.ReduceSum):
        return ops.ReduceMean(op.axes)(x) * count
    if x.rank == 4 and sorted(op.axes) == [2, 3]:
        return layer("Pooling", x, result=op(x).shape, pool=_method(is_max), global_pooling=True)
    for axis in op.axes:
        if (extent := static_volume([x.shape[axis]])) > 1:
            x = pooled_along((ops.MaxPool if is_max else ops.AvgPool)(Window.square(extent, rank=1)), x, axis)
    return x


def pooled_along(op: ops.Pool, x: Node, axis: int) -> Node:
    """Applies a 1-D pooling to any axis."""
    (kernel,), (stride,), (pads,) = op.window.kernel, op.window.strides, op.window.pads
    if (x.rank, axis) == (4, 3):
        return replace(op, window=Window((1, kernel), (1, stride), (1, 1), ((0, 0), pads)))(x)
    outer = x.shape[:axis]
    planes = reshape(
        x, static_volume(outer[:1]), static_volume(outer[1:]), x.shape[axis], static_volume(x.shape[axis + 1 :])
    )
    y = replace(op, window=Window((kernel, 1), (stride, 1), (1, 1), (pads, (0, 0))))(planes)
    return reshape(y, *x.type.with_extent(axis, y.shape[2]).shape)


def _method(is_max: bool) -> EnumValue:
    return EnumValue("MAX" if is_max else "AVE")


def _divisor_ratios(op: ops.AvgPool, even: Window, x: Node, axis: int) -> np.ndarray:
    """For each window along the axis, what Caffe divides by, over what the op divides by."""
    extent, count = static([x.shape[axis + 2], op(x).shape[axis + 2]])
    starts = np.arange(count) * even.strides[axis] - op.window.pads[axis][0]
    ends = starts + even.kernel[axis]
    wanted = ends - starts if op.counts_padding else ends.clip(max=extent) - starts.clip(min=0)
    return (ends.clip(max=extent + even.pads[axis][1]) - starts) / wanted


def _dilated_maximum(window: Window, x: Node) -> Node:
    for axis, count in enumerate(window.output_size(x.shape[2:])):
        padded = pad_axis(x, axis + 2, *window.pads[axis], -LARGEST_FLOAT)
        starts = range(0, window.spans[axis], window.dilations[axis])
        x = reduce(ops.Max(), (narrow(padded, axis + 2, start, count, window.strides[axis]) for start in starts))
    return x
