"""Operators that combine or rank the values along axes."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from convchain.importers.onnx.call import OPERATORS, Call, Unsupported, checked_axes, operator
from convchain.importers.onnx.operators.arithmetic import applied
from convchain.importers.onnx.operators.quantized import BYTES
from convchain.importers.onnx.values import Value, as_node, is_plain, moved, reshaped
from convchain.ir import Node, ops
from convchain.ir.build import reverse
from convchain.ir.graph import LARGEST_FLOAT

type Axes = tuple[int, ...]
_MAX_FACTORS = 64


def _sum(x: Node, axes: Axes) -> Node:
    return ops.ReduceSum(axes)(x) if axes else x


def _max(x: Node, axes: Axes) -> Node:
    return ops.ReduceMax(axes)(x) if axes else x


def _log_sum_exp(x: Node, axes: Axes) -> Node:
    peak = ops.Clip(-LARGEST_FLOAT, LARGEST_FLOAT)(_max(x, axes))
    return ops.Log()(_sum(ops.Exp()(x - peak), axes)) + peak


_ON_NODES: dict[str, Callable[[Node, Axes], Node]] = {
    "ReduceL1": lambda x, axes: _sum(ops.Abs()(x), axes),
    "ReduceL2": lambda x, axes: ops.Sqrt()(_sum(x * x, axes)),
    "ReduceLogSum": lambda x, axes: ops.Log()(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _max,
    "ReduceMean": lambda x, axes: ops.ReduceMean(axes)(x) if axes else x,
    "ReduceMin": lambda x, axes: _max(x * -1, axes) * -1,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}
_ON_ARRAYS: dict[str, np.ufunc] = {
    "ReduceMax": np.maximum,
    "ReduceMin": np.minimum,
    "ReduceProd": np.multiply,
    "ReduceSum": np.add,
}


def _product(x: Value, axes: Axes) -> Value:
    """Exporters use it on shapes, so its axes are short."""
    for axis in axes:
        if not isinstance(count := x.shape[axis], int) or count > _MAX_FACTORS:
            raise Unsupported(f"it is supported on fixed axes of up to {_MAX_FACTORS} values.")
        factors = [moved(ops.Slice(axis, index, 1), x) for index in range(count)]
        x = reduce(lambda a, b: applied("Mul", a, b), factors)
    return x


def _reduction(call: Call) -> Value:
    x, name = call.value(), call.step.operator
    axes = tuple(checked_axes(call.fixed(1, "axes", []), len(x.shape)))
    if not call.integer("noop_with_empty_axes", 0):
        axes = axes or tuple(range(len(x.shape)))
    if isinstance(x, np.ndarray) and is_plain(x) and name in _ON_ARRAYS:
        y = np.asarray(_ON_ARRAYS[name].reduce(x, axes, x.dtype, keepdims=True))
        return _kept(call, y, axes)
    return _kept(call, _product(x, axes) if name == "ReduceProd" else _ON_NODES[name](as_node(x), axes), axes)


OPERATORS.update(dict.fromkeys([*_ON_NODES, *_ON_ARRAYS], _reduction))


def _kept(call: Call, y: Value, axes: Sequence[int]) -> Value:
    if call.integer("keepdims", 1):
        return y
    return reshaped(y, (dim for axis, dim in enumerate(y.shape) if axis not in axes))


@operator("ArgMax", "ArgMin")
def arg_extreme(call: Call) -> Value:
    x = call.context.as_floats(call.node()) if call.node().dtype in BYTES else call.node()
    x = x if call.step.operator == "ArgMax" else x * -1
    axis = call.axis(x.rank, 0)
    if not call.integer("select_last_index", 0):
        return _kept(call, ops.TopK(axis, 1)(x), [axis])
    from_the_end = ops.TopK(axis, 1)(reverse(x, axis))
    return _kept(call, ops.Range(x.shape[axis] - 1, 1, "int64")() - from_the_end, [axis])


@operator("TopK")
def top_k(call: Call) -> list[Node]:
    call.ignore("sorted")  # sorted results are also a valid unsorted order
    x, (k,) = call.node(), call.fixed(1, "k")
    axis = call.axis(x.rank, -1)
    indices = ops.TopK(axis, k)(x if call.integer("largest", 1) else x * -1)
    return [ops.GatherElements(axis)(x, indices), indices]
