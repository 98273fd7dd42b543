"""Convolutions and matrix products. Caffe pads both sides alike, so other padding is widened and the result cropped."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convchain.artifact.caffe_schema import MAX_BLOB_ELEMENTS
from convchain.emit.caffe.layer import emit, layer, unless_default
from convchain.ir import Node, Shape, ShapeError, Window, ops
from convchain.ir.build import narrow, transpose
from convchain.ir.dims import ceil_div, static, static_volume
from convchain.ir.ops.linear import swap_filters_and_channels
from convchain.ir.rewrites.decompose import decomposed
from convchain.ir.rewrites.simplify import constant_value


@emit.register
def _convolution(op: ops.Conv, x: Node) -> Node:
    window, extra = symmetrically_padded(op.window, x.shape[2:], rounds_up=False)
    y = _convolution_layer("Convolution", replace(op, window=window), x, op.weight)
    return cropped(y, extra, op(x).shape)


@emit.register
def _deconvolution(op: ops.ConvTranspose, x: Node) -> Node:
    window = replace(op.window, pads=tuple((min(pair),) * 2 for pair in op.window.pads))
    kernel = swap_filters_and_channels(op.weight, op.groups)
    y = _convolution_layer("Deconvolution", replace(op, window=window), x, kernel)
    return cropped(y, [pair[0] - min(pair) for pair in op.window.pads], op(x).shape)


@emit.register
def _dense(op: ops.Dense, x: Node) -> Node:
    shape = op(x).shape
    match x:
        case Node(ops.Reshape(), [source]) if source.rank > 1 and source.shape[0] == x.shape[0]:
            x = source  # the layer flattens by itself
    return layer("InnerProduct", x, result=shape, **_weights(op.weight, op.bias))


@emit.register
def _matmul(op: ops.MatMul, a: Node, b: Node) -> Node:
    if (matrix := constant_value(b)) is not None and b.rank == 2:
        weights = _weights(matrix.T, np.zeros(matrix.shape[1]))
        return layer("InnerProduct", a, result=op(a, b).shape, **weights, axis=unless_default(1, a.rank - 1))
    if constant_value(a) is not None and a.rank == 2:
        order = (*range(b.rank - 2), b.rank - 1, b.rank - 2)
        return transpose(op(transpose(b, *order), transpose(a, 1, 0)), *order)
    return decomposed(op, a, b)


def symmetrically_padded(window: Window, extents: Shape, rounds_up: bool) -> tuple[Window, list[int]]:
    """The least symmetric padding that gives all these windows, and how many extra ones lead on each axis."""
    pads, extra = [], []
    for axis, (extent, count) in enumerate(zip(static(extents), static(window.output_size(extents)), strict=True)):
        stride, (before, _) = window.strides[axis], window.pads[axis]
        overhang = (count - 1) * stride + window.spans[axis] - before - extent
        missing = overhang - before - (stride - 1) * rounds_up
        extra.append(max(0, ceil_div(missing, stride)))
        pads.append((before + extra[-1] * stride,) * 2)
    return replace(window, pads=tuple(pads)), extra


def cropped(x: Node, starts: Sequence[int], shape: Shape) -> Node:
    for axis, start in enumerate(starts, start=2):
        x = narrow(x, axis, start, shape[axis])
    return x


def window_fields(window: Window) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, values, default in (
        ("kernel_size", window.kernel, None),
        ("stride", window.strides, 1),
        ("pad", [before for before, _ in window.pads], 0),
        ("dilation", window.dilations, 1),
    ):
        if len(set(values)) == 1:
            fields[key] = unless_default(default, values[0])
        elif window.rank == 2 and key != "dilation":
            fields |= {f"{key.removesuffix('_size')}_{side}": value for side, value in zip("hw", values, strict=True)}
        else:
            fields[key] = list(values)
    return fields


def _convolution_layer(type: str, op: ops.Convolution, x: Node, kernel: np.ndarray) -> Node:
    shape = op(x).shape
    channels, places = (x.shape[1], shape[2:]) if type == "Convolution" else (op.filters, x.shape[2:])
    if (columns := static_volume([channels, op.window.taps, *places])) > MAX_BLOB_ELEMENTS:
        raise ShapeError(
            f"Caffe would unfold this layer into {columns:,} values, and its limit is {MAX_BLOB_ELEMENTS:,}. "
            "Choose a smaller --size."
        )
    fields = _weights(kernel, op.bias) | window_fields(op.window)
    return layer(type, x, result=shape, **fields, group=unless_default(1, op.groups))


def _weights(kernel: np.ndarray, bias: np.ndarray) -> dict[str, Any]:
    has_bias = bool(bias.any())
    return {
        "blobs": [kernel, bias][: 1 + has_bias],
        "num_output": len(bias),
        "bias_term": unless_default(True, has_bias),
    }
