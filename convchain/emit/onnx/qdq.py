"""Emits int8 as pairs of QuantizeLinear and DequantizeLinear, which runtimes fuse into integer kernels."""

import numpy as np

from convchain.emit.onnx.operators import conv_attributes, emit
from convchain.emit.onnx.writer import Writer
from convchain.ir import Node, ops


@emit.register
def _quantize(op: ops.Quantize, node: Node, w: Writer, x: str) -> str:
    rounding = w.constant(op.scale, "float32", "scale"), w.constant(op.zero_point, "int8", "zero_point")
    return w.add("DequantizeLinear", w.add_named(op.name, "QuantizeLinear", x, *rounding), *rounding)


@emit.register
def _conv(op: ops.QuantizedConv, node: Node, w: Writer, x: str) -> str:
    return w.add("Conv", x, *_parameters(w, op), **conv_attributes(op))


@emit.register
def _dense(op: ops.QuantizedDense, node: Node, w: Writer, x: str) -> str:
    return w.add("Gemm", x, *_parameters(w, op), transB=1)


def _parameters(w: Writer, op: ops.QuantizedLinear) -> tuple[str, str]:
    """The bias stays a float, since TensorRT dequantises no int32. Runtimes turn it into one themselves."""
    levels, scale = w.constant(op.weight_levels, "int8", "weight"), w.constant(op.weight_scale, "float32", "scale")
    weight = w.add("DequantizeLinear", levels, scale, w.constant(np.zeros(op.filters), "int8", "zero_point"), axis=0)
    return weight, w.constant(op.bias, "float32", "bias")
