"""Quantised models. They are computed in floats, and rounded wherever the file rounds.

Between nodes, a quantised tensor is a cast of whole floats. Operators here read those floats, so most casts are dead.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import OPERATORS, Call, Unsupported, operator
from convchain.importers.onnx.file import dtype_of
from convchain.importers.onnx.values import Value, as_node, computed, is_plain
from convchain.ir import Node, constant, ops
from convchain.ir.build import along, cast, reshape, take
from convchain.ir.dims import volume

_ORT = "com.microsoft."  # the domain of what onnxruntime's quantiser adds
BYTES = ("int8", "uint8")
_LEVELS = (*BYTES, "int16", "uint16")
# The axis along which each factor of a product may have several scales.
_FACTOR_AXES = {"Conv": (1, 0), "MatMul": (-2, -1)}


def also_on_bytes(convert: Callable[[Call], Node | list[Node]]) -> Callable[[Call], Node | list[Node]]:
    """For operators that only pick among their input's values, which quantisers therefore leave in bytes."""

    def converted(call: Call) -> Node | list[Node]:
        if (x := call.node()).dtype not in BYTES:
            return convert(call)
        if call.step.operator == "Resize" and call.attribute("mode", "nearest") != "nearest":
            raise Unsupported("runtimes round an interpolation of bytes differently. Quantise in the QDQ form.")
        result = convert(replace(call, inputs=[call.context.as_floats(x), *call.inputs[1:]]))
        y, *others = [result] if isinstance(result, Node) else result
        return [call.context.as_levels(y, x.dtype), *others]

    return converted


def _parameter(call: Call, index: int, x: Node, axis: int, block: int = 0) -> Node:
    """A scale or a zero point that broadcasts to `x`. It is for the whole tensor, along one axis, or for blocks."""
    values = call.context.as_floats(call.node(index))
    if volume(values.shape) == 1:
        return reshape(values)
    if block:
        if not isinstance(extent := x.shape[axis], int):
            raise NeedsFixedShape("the number of its blocks")
        return take(values, axis, np.arange(extent) // block)
    return along(values, range(x.rank)[axis], x.rank) if values.rank == 1 else values


def _zero_point(call: Call, index: int, x: Node, axis: int, block: int) -> Node:
    return _parameter(call, index, x, axis, block) if call.has(index) else constant(0)


def _rounded(x: Node, scale: Node, zero_point: Node, dtype: str) -> Node:
    if dtype not in _LEVELS:
        raise Unsupported(f"quantising to {dtype} is not supported.")
    return ops.Clip(np.iinfo(dtype).min, np.iinfo(dtype).max)(ops.Round()(x / scale) + zero_point)


def _quantized(call: Call, x: Node, scale: int, dtype: str, axis: int = 1, block: int = 0) -> Node:
    """`scale` is the index of that input. The zero point follows it, and has the last word on the type."""
    dtype = call.node(scale + 1).dtype if call.has(scale + 1) else dtype
    parameters = _parameter(call, scale, x, axis, block), _zero_point(call, scale + 1, x, axis, block)
    return call.context.as_levels(_rounded(x, *parameters, dtype), dtype)


def _centred(call: Call, index: int, zero_point: int, axis: int, block: int = 0) -> Node:
    x = call.node(index)
    return call.context.as_floats(x) - _zero_point(call, zero_point, x, axis, block)


def _dequantized(call: Call, index: int, axis: int = 1, block: int = 0) -> Node:
    """Of the input at `index`, which its scale and its zero point follow."""
    x = _centred(call, index, index + 2, axis, block)
    return x * _parameter(call, index + 1, x, axis, block)


def _settled(call: Call, x: Node, *sources: int) -> Value:
    """As weights, if the inputs at `sources`, from which `x` was computed, are constants."""
    return computed(x) if all(is_plain(call.value(index)) for index in sources if call.has(index)) else x


def _operand(call: Call, index: int, axis: int = 1) -> Value:
    return _settled(call, _dequantized(call, index, axis), index, index + 1, index + 2)


def _in_floats(call: Call, name: str, inputs: Sequence[Value]) -> Node:
    """The plain operator, with this node's attributes."""
    result: Any = OPERATORS[name](replace(call, step=replace(call.step, operator=name), inputs=inputs))
    return as_node(result)


@operator("QuantizeLinear", f"{_ORT}QuantizeLinear")
def quantize(call: Call) -> Node:
    call.ignore("saturate")  # it is for 8-bit floats
    if dtype_of(call.integer("precision", 0) or TensorProto.FLOAT) != "float32":
        raise Unsupported("it divides in another precision than float32.")
    dtype = dtype_of(call.integer("output_dtype", 0) or TensorProto.UINT8)
    return _quantized(call, cast(call.node(), "float32"), 1, dtype, *_granularity(call))


@operator("DequantizeLinear", f"{_ORT}DequantizeLinear")
def dequantize(call: Call) -> Node:
    call.ignore("output_dtype")  # floats of any width are computed in float32
    return _dequantized(call, 0, *_granularity(call))


def _granularity(call: Call) -> tuple[int, int]:
    return call.integer("axis", 1), call.integer("block_size", 0)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(call: Call) -> list[Node]:
    x = call.node()
    above, below = (ops.LeakyRelu()(reshape(ops.ReduceMax(tuple(range(x.rank)))(side))) for side in (x, x * -1))
    scale = ops.Where()(ops.Equal()(above + below, 0), 1, (above + below) / 255)
    zero_point = _rounded(below, scale, constant(0), "uint8")
    return [
        call.context.as_levels(_rounded(x, scale, zero_point, "uint8"), "uint8"),
        scale,
        call.context.as_levels(zero_point, "uint8"),
    ]


@operator("ConvInteger", "MatMulInteger")
def integer_product(call: Call) -> Node:
    """The sums are right to float32's precision, so large ones may be off by a few units."""
    name = call.step.operator.removesuffix("Integer")
    factors = [_settled(call, _centred(call, i, i + 2, axis), i, i + 2) for i, axis in enumerate(_FACTOR_AXES[name])]
    sums = _in_floats(call, name, factors)
    # Only where they are read as integers must the error of a fast convolution be rounded away.
    levels = cast(ops.Round()(sums), "int32")
    call.context.levels[levels] = sums
    return levels


@operator("QLinearConv", "QLinearMatMul")
def quantized_product(call: Call) -> Node:
    name = call.step.operator.removeprefix("QLinear")
    factors = [_operand(call, 3 * index, axis) for index, axis in enumerate(_FACTOR_AXES[name])]
    return _quantized(call, _in_floats(call, name, factors + _bias(call, 8)), 6, call.node().dtype)


@operator(f"{_ORT}QGemm")
def quantized_gemm(call: Call) -> Node:
    """Alpha also scales the bias. Without a scale for it, the result stays in floats."""
    factors = [_operand(call, 0), _operand(call, 3, 0 if call.integer("transB", 0) else 1)]
    y = _in_floats(call, "Gemm", factors + _bias(call, 6, call.real("alpha", 1)))
    return _quantized(call, y, 7, call.node().dtype) if call.has(7) else y


def _bias(call: Call, index: int, alpha: float = 1) -> list[Value]:
    """It is in the scale of the products."""
    if not call.has(index):
        return []
    return [_settled(call, cast(call.node(index), "float32") * (call.node(1) * call.node(4) * alpha), index, 1, 4)]


# onnxruntime's operators that are a plain one between dequantising and quantising, with their numbers of tensors.
_WRAPPED = {"Add": 2, "Mul": 2, "Sigmoid": 1, "LeakyRelu": 1, "Softmax": 1, "AveragePool": 1, "GlobalAveragePool": 1}


@operator(*(f"{_ORT}QLinear{name}" for name in _WRAPPED))
def wrapped(call: Call) -> Node:
    name = call.step.operator.removeprefix(f"{_ORT}QLinear")
    if call.integer("channels_last", 0):
        raise Unsupported("channels_last comes from optimising for one machine. Convert the model from before that.")
    inputs = [_operand(call, 3 * index) for index in range(_WRAPPED[name])]
    y = _in_floats(replace(call, version=call.integer("opset", call.version)), name, inputs)
    return _quantized(call, y, 3 * len(inputs), call.node().dtype)


@operator(f"{_ORT}QLinearConcat")
def quantized_concat(call: Call) -> Node:
    parts = [_operand(call, index) for index in range(2, len(call.inputs), 3)]
    return _quantized(call, _in_floats(call, "Concat", parts), 0, call.node(2).dtype)
