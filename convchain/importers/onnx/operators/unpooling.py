"""Unpooling by the indices of a MaxPool: MaxUnpool, and the ScatterND that PyTorch writes for it."""

from typing import Any

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape, require
from convchain.importers.onnx.call import Call, Unpooler, Unsupported, operator
from convchain.importers.onnx.operators.windows import declared_window
from convchain.importers.onnx.values import check_growth, computed, depends_on_data, is_plain
from convchain.ir import Node, ops
from convchain.ir.build import concat, filled, reshape, take
from convchain.ir.dims import is_static, shape_text, static, static_volume, volume


@operator("MaxUnpool")
def max_unpool(call: Call) -> Node:
    x = call.node()
    window, _ = declared_window(call, x, call.integers("kernel_shape"))
    implied = (*x.shape[:2], *window.transposed_size(x.shape[2:]))
    shape = tuple(call.dims(2, "output_shape", implied))
    if is_plain(call.value(1)):
        if not is_static(shape):
            raise NeedsFixedShape("what its constant indices mean")
        if shape != implied:
            raise Unsupported(
                "with constant indices, ONNX's own test and onnxruntime fill its output_shape differently."
            )
        return _scattered(x, call.known(1, "I"), static(shape))
    y = _unpooler(call, call.node(1))(x)
    for found, wanted in zip(y.shape, shape, strict=True):
        if isinstance(gap := found - wanted, int) and gap:
            raise Unsupported(f"its indices are for {shape_text(y.shape)}, but its result is {shape_text(shape)}.")
        require(gap)
        require(-gap)
    return y


def scatter_as_unpooling(call: Call) -> Node:
    """For a ScatterND whose indices depend on the data."""
    unpooled, blank = _unpooler(call, call.node(1))(call.node(2)), call.value()
    if not (isinstance(blank, np.ndarray) and blank.shape == (volume(unpooled.shape),)) or blank.any():
        raise Unsupported("with the indices of a MaxPool, it must fill a vector of zeros as large as what was pooled.")
    return reshape(unpooled, *blank.shape)


def _unpooler(call: Call, indices: Node) -> Unpooler:
    """PyTorch subtracts the start of each plane from MaxPool's indices, and adds it again to unpool."""
    offsets: Any = 0
    while indices not in call.context.unpoolers:
        match indices:
            case Node(ops.Reshape(), [x]):
                indices = x
            case Node(ops.Add() | ops.Sub() as op, [x, y]) if x.shape == indices.shape and not depends_on_data(y):
                if not is_static(x.shape):
                    raise NeedsFixedShape("what is added to its indices")
                offsets, indices = offsets + np.broadcast_to(computed(op(0, y)), static(x.shape)).ravel(), x
            case _:
                break
    if indices not in call.context.unpoolers or np.any(offsets):
        raise Unsupported("its indices must be constants, or those that a MaxPool gave.")
    return call.context.unpoolers[indices]


def _scattered(x: Node, indices: np.ndarray, shape: tuple[int, ...]) -> Node:
    check_growth(shape)
    if indices.min() < 0 or indices.max() >= static_volume(shape):
        raise ConvchainError(f"its indices must be from 0 to {static_volume(shape) - 1:,}.")
    sources = np.zeros(static_volume(shape), np.int64)
    sources[indices.ravel()] = np.arange(static_volume(x.shape)) + 1
    return reshape(take(concat([filled(0, [1]), reshape(x, indices.size)], 0), 0, sources), *shape)
