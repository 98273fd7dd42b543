"""Elementwise operators that exporters also use on integers, booleans and extents."""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from convchain.errors import ConvchainError
from convchain.importers.onnx import extents
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import OPERATORS, Call, Unsupported, operator
from convchain.importers.onnx.file import dtype_of
from convchain.importers.onnx.values import (
    Value,
    as_node,
    as_nodes,
    check_growth,
    each,
    is_plain,
    is_symbolic,
    reshaped,
)
from convchain.ir import Node, constant, ops
from convchain.ir.build import cast, ceil, floor_divide, reshape
from convchain.ir.dims import shape_text

_COMPUTED_DTYPES = ("float32", "int32", "int64", "bool")
_MAX_DIVISOR = 1 << 20


class Function(NamedTuple):
    on_arrays: Callable[..., np.ndarray]
    on_nodes: Callable[..., Node]
    inputs: int = 2


def _number(x: Node) -> Node:
    return cast(x, "float32") if x.dtype == "bool" else x


def _both(a: Node, b: Node) -> Node:
    return ops.Greater()(_number(a) + _number(b), 1.5)


def _either(a: Node, b: Node) -> Node:
    return ops.Greater()(_number(a) + _number(b), 0.5)


def _at_least(a: Node, b: Node) -> Node:
    return _either(ops.Greater()(a, b), ops.Equal()(a, b))


def _where(condition: Node, a: Node, b: Node) -> Node:
    return cast(ops.Where()(condition, _number(a), _number(b)), a.dtype)


def _extreme(op: ops.Max | ops.Min) -> Callable[[Node, Node], Node]:
    def of(a: Node, b: Node) -> Node:
        if a.dtype == "float32":
            return op(a, b)
        return ops.Where()(ops.Greater()(a, b), *((a, b) if isinstance(op, ops.Max) else (b, a)))

    return of


def _divide_arrays(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divmod(a: Node, b: Node) -> tuple[Node, Node]:
    """Detectors split an index into a box and a class this way."""
    if "int" not in a.dtype or not isinstance(b.op, ops.Constant) or b.op.value.size != 1:
        raise Unsupported("on data, it is supported for integers and one constant divisor.")
    if not 1 <= (divisor := b.op.value.item()) <= _MAX_DIVISOR:
        raise Unsupported(f"on data, it is supported for a divisor from 1 to {_MAX_DIVISOR:,}.")
    quotient = cast(floor_divide(cast(a, "int64"), divisor, np.iinfo(a.dtype).bits - 1), a.dtype)
    rest = a - quotient * b
    return reshape(quotient, *rest.shape), rest


def _divide(a: Node, b: Node) -> Node:
    if a.dtype == "float32":
        return a / b
    quotient, rest = _divmod(a, b)  # it rounds down, and ONNX toward zero
    return quotient + cast(_both(ops.Greater()(0, a), ops.Greater()(rest, 0)), a.dtype)


def _multiply(a: Node, b: Node) -> Node:
    """Also finds the form in which the ONNX emitter writes Mish."""
    match b:
        case Node(ops.Sub(), [Node(ops.Div(), [two, Node(ops.Add(), [Node(ops.Mul(), [s, t]), one])]), other_one]):
            match s:
                case Node(ops.Sigmoid(), [Node(ops.Mul(), [x, sign])]) if x is a and s is t:
                    numbers = [x.op.value for x in (two, one, other_one, sign) if isinstance(x.op, ops.Constant)]
                    if [number.tolist() for number in numbers] == [2, 1, 1, -1]:
                        return ops.Mish()(a)
    return a * b


def _power(a: Node, b: Node) -> Node:
    if isinstance(b.op, ops.Constant) and b.rank == 0 and b.op.value == 2:
        return a * a
    return ops.Pow()(a, cast(b, a.dtype))


def _only_constants(*inputs: Node) -> Node:
    raise Unsupported("it is supported on constants and shapes, not on data.")


_FUNCTIONS = {
    "Add": Function(np.add, ops.Add()),
    "Sub": Function(np.subtract, ops.Sub()),
    "Mul": Function(np.multiply, _multiply),
    "Div": Function(_divide_arrays, _divide),
    "Pow": Function(lambda a, b: np.power(a, b).astype(a.dtype), _power),
    "Mod": Function(np.mod, lambda a, b: _divmod(a, b)[1]),
    "Max": Function(np.maximum, _extreme(ops.Max())),
    "Min": Function(np.minimum, _extreme(ops.Min())),
    "Sin": Function(np.sin, _only_constants, 1),
    "Cos": Function(np.cos, _only_constants, 1),
    "Abs": Function(np.abs, ops.Abs(), 1),
    "Neg": Function(np.negative, lambda x: x * -1, 1),
    "Sign": Function(np.sign, lambda x: cast(ops.Greater()(x, 0), x.dtype) - cast(ops.Greater()(0, x), x.dtype), 1),
    "Floor": Function(np.floor, ops.Floor(), 1),
    "Ceil": Function(np.ceil, ceil, 1),
    "Reciprocal": Function(np.reciprocal, lambda x: 1 / x, 1),
    "Equal": Function(np.equal, lambda a, b: ops.Equal()(_number(a), _number(b))),
    "Greater": Function(np.greater, ops.Greater()),
    "Less": Function(np.less, lambda a, b: ops.Greater()(b, a)),
    "GreaterOrEqual": Function(np.greater_equal, _at_least),
    "LessOrEqual": Function(np.less_equal, lambda a, b: _at_least(b, a)),
    "Not": Function(np.logical_not, lambda x: ops.Greater()(0.5, _number(x)), 1),
    "And": Function(np.logical_and, _both),
    "Or": Function(np.logical_or, _either),
    "Xor": Function(np.logical_xor, lambda a, b: ops.Equal()(_number(a) + _number(b), 1)),
    "Where": Function(np.where, _where, 3),
}


def applied(name: str, *values: Value) -> Value:
    """The operator's result, as an array wherever that is possible."""
    arrays = [x for x in values if isinstance(x, np.ndarray)]
    if all(map(is_plain, values)):
        check_growth(np.broadcast_shapes(*(x.shape for x in arrays)), arrays)
        return np.asarray(_FUNCTIONS[name].on_arrays(*arrays))
    if len(arrays) == len(values) and name in extents.OPERATIONS:
        with suppress(NeedsFixedShape):  # then it is computed at run time
            return each(extents.OPERATIONS[name], *arrays)
    nodes = as_nodes(*values)
    for x in nodes:
        if x.dtype not in _COMPUTED_DTYPES:
            raise Unsupported(f"arithmetic on {x.dtype} is not supported.")
    return _FUNCTIONS[name].on_nodes(*nodes)


def _elementwise(call: Call) -> Value:
    values = [call.value(index) for index in range(_FUNCTIONS[call.step.operator].inputs)]
    broadcasts = call.integer("broadcast", 0) if len(values) == 2 else 0
    if len(values) == 2 and call.attribute("axis", None) is not None:
        # Before opset 7, the second operand starts at `axis` instead of ending at the last axis.
        a, b = values
        trailing = len(a.shape) - call.axis(len(a.shape)) - len(b.shape)
        if (trailing < 0 and any(dim != 1 for dim in b.shape)) or (not broadcasts and a.shape != b.shape):
            raise ConvchainError(
                "its attributes axis and broadcast contradict the shapes of its inputs, "
                f"{shape_text(a.shape)} and {shape_text(b.shape)}."
            )
        values[1] = reshaped(b, (*b.shape, *[1] * trailing))
    return applied(call.step.operator, *values)


OPERATORS.update(dict.fromkeys(_FUNCTIONS, _elementwise))


@operator("Mod")
def modulo(call: Call) -> Value:
    if not call.integer("fmod", 0):
        return _elementwise(call)
    a, b = call.known(0, "A"), call.known(1, "B")
    if is_symbolic(a) or is_symbolic(b):
        raise NeedsFixedShape("its remainder")
    check_growth(np.broadcast_shapes(a.shape, b.shape), (a, b))
    return np.fmod(a, b)


@operator("Sum", "Mean", "Max", "Min")
def of_many(call: Call) -> Value:
    name, values = call.step.operator, call.values()
    result = reduce(lambda a, b: applied(name if name in _FUNCTIONS else "Add", a, b), values)
    return as_node(result) / constant(len(values)) if name == "Mean" else result


@operator("Cast", "CastLike")
def cast_to(call: Call) -> Value:
    call.ignore("saturate", "round_mode")  # both are for 8-bit floats
    x = call.value()
    if call.step.operator == "CastLike":
        dtype = str(call.node(1).dtype if is_symbolic(call.value(1)) else call.value(1).dtype)
    else:
        to = call.attribute("to")
        dtype = dtype_of(TensorProto.DataType.Value(to.upper()) if isinstance(to, str) else call.integer("to"))
    if isinstance(x, np.ndarray):
        if is_plain(x):
            return x.astype(dtype, copy=False)
        with suppress(NeedsFixedShape):
            if dtype in ("float32", "float64"):
                return each(extents.ratio, x)
            if dtype in ("int32", "int64"):
                return each(lambda item: extents.ratio(item).truncated(), x)
    if dtype == "float32":
        return call.context.as_floats(as_node(x))
    y = cast(as_node(x), "float32" if dtype == "float64" else dtype)
    if dtype == "float16":
        call.repair("it casts to float16", "what follows is computed in float32")
        return cast(y, "float32")
    return y
