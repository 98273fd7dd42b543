"""Operators that make a tensor from attributes and shapes alone."""

import math

import numpy as np
from onnx import TensorProto

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import Call, operator
from convchain.importers.onnx.extents import ratio
from convchain.importers.onnx.file import dtype_of
from convchain.importers.onnx.values import Value, array_of, check_growth, is_plain, moved
from convchain.ir import Node, Shape, ops
from convchain.ir.dims import ceil_div, volume

_LISTED_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


@operator("Constant")
def constant(call: Call) -> Value:
    for name, dtype in _LISTED_DTYPES.items():
        if (value := call.attribute(name, None)) is not None:
            return np.array(value, dtype)
    return call.tensor("value")


@operator("ConstantOfShape")
def constant_of_shape(call: Call) -> Value:
    shape = tuple(call.dims(0, "shape"))
    filler = call.tensor("value") if "value" in call.step.attributes else np.zeros(1, np.float32)
    return moved(ops.Expand(shape), filler.reshape((1,) * len(shape)))


@operator("ConstantFill")
def constant_fill(call: Call) -> Value:
    """ConstantOfShape's experimental forerunner, from Caffe2. Its input is a shape, or a tensor that has the shape."""
    if call.integer("input_as_shape", 0):
        dims = tuple(call.dims(0, "shape"))
    else:
        dims = _measured(call) if call.has(0) else call.integers("shape", ())
    shape, dtype = (*dims, *call.integers("extra_shape", ())), dtype_of(call.integer("dtype", TensorProto.FLOAT))
    return moved(ops.Expand(shape), np.full((1,) * len(shape), call.real("value", 0), dtype))


def _measured(call: Call) -> Shape:
    if isinstance(x := call.value(), Node):
        call.context.measured.append(x)
    return x.shape


@operator("Shape")
def shape(call: Call) -> Value:
    dims = _measured(call)
    return array_of(dims[call.integer("start", 0) : call.integer("end", len(dims))])


@operator("Size")
def size(call: Call) -> Value:
    return array_of([volume(_measured(call))], ())


@operator("NonZero")
def non_zero(call: Call) -> Value:
    """Before Range existed, PyTorch wrote `arange` as the NonZero of ones."""
    if not is_plain(x := call.known(0, "X")):
        raise NeedsFixedShape("its input")
    check_growth((x.ndim, x.size))
    return np.argwhere(x).T


@operator("Range")
def arange(call: Call) -> Value:
    call.ignore("stash_type")
    bounds = [call.known(index, name) for index, name in enumerate(("start", "limit", "delta"))]
    start, limit, delta = (x.item() for x in bounds)
    if delta == 0:
        raise ConvchainError("its step is 0.")
    if all(map(is_plain, bounds)):
        count = max(math.ceil((limit - start) / delta), 0)
        check_growth([count])
        return (start + np.arange(count) * delta).astype(bounds[0].dtype)
    first, end, step = map(ratio, (start, limit, delta))
    if any(x.bottom != 1 or x.in_float32 for x in (first, end, step)) or not isinstance(step.top, int):
        raise NeedsFixedShape("its length")
    length = ceil_div((end.top - first.top) * (1 if step.top > 0 else -1), abs(step.top))
    dtype = "float32" if isinstance(delta, float) else "int64"
    if step.top == 1:
        return ops.Range(first.top, length, dtype)()
    return ops.Range(0, length, dtype)() * step.top + ops.Range(first.top, 1, dtype)()
