"""The end of every kernel: its elementwise nodes, and the store of the result."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from convchain.emit.tvm.codegen import tir, vector_math
from convchain.emit.tvm.codegen.tir import Index, Tensor, Value
from convchain.emit.tvm.codegen.vector_math import at_least, at_most
from convchain.emit.tvm.planning.fusion import Group
from convchain.ir import Node, ops

_FUNCTIONS: dict[type, Callable[..., Value]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Div: lambda a, b: tir.opaque(a) / tir.opaque(b),  # TVM raises on a divisor that it can prove to be 0
    ops.Pow: tirx.power,
    ops.Max: lambda a, b: tir.select(tirx.isnan(a), a, tirx.Max(a, b)),
    ops.Min: lambda a, b: tir.select(tirx.isnan(a), a, tirx.Min(a, b)),
    ops.Greater: tirx.GT,
    ops.Equal: tirx.EQ,
    ops.Where: tir.select,
    ops.Abs: tirx.abs,
    ops.Sqrt: tirx.sqrt,
    ops.Floor: tirx.floor,
    ops.Round: tirx.nearbyint,
    ops.Exp: vector_math.exp,
    ops.Log: vector_math.log,
    ops.Tanh: vector_math.tanh,
    ops.Erf: vector_math.erf,
    ops.Sigmoid: vector_math.sigmoid,
    ops.Softplus: vector_math.softplus,
    ops.Mish: vector_math.mish,
    ops.PRelu: lambda x, slope: at_most(x, 0) * slope + at_least(x, 0),
}
ELEMENTWISE_OPS = (*_FUNCTIONS, ops.LeakyRelu, ops.Clip, ops.Cast)


@dataclass(frozen=True)
class Epilogue:
    """`out` and `operands` have one shape, whose last axis is the one that vectors run along."""

    group: Group
    out: Tensor
    operands: Sequence[Tensor]

    def finish(self, coordinates: Sequence[Index], width: int, main: Value = None) -> None:
        """Compute and store `width` results, given the main op's."""
        values = {self.group.main: main}
        for node, tensor in zip(self.group.operands, self.operands, strict=True):
            number = scalar_of(node)
            values[node] = (
                tensor.load(coordinates, width)
                if number is None
                else tir.splat(number, width, tir.computed_as(node.dtype))
            )
        for node in self.group.elementwise:
            values[node] = tir.let(self.apply(node, *(values[x] for x in node.inputs)))
        self.out.store(coordinates, values[self.group.root])

    def apply(self, node: Node, *inputs: Value) -> Value:
        """One elementwise node. A target with instructions of its own for some overrides this."""
        return elementwise(node, *inputs)


def scalar_of(node: Node) -> float | None:
    return node.op.value.item() if isinstance(node.op, ops.Constant) and node.op.value.size == 1 else None


def elementwise(node: Node, x: Value, *others: Value) -> Value:
    match node.op:
        case ops.LeakyRelu(0):
            return at_least(x, 0)
        case ops.LeakyRelu(slope):
            return (tirx.Max if slope < 1 else tirx.Min)(x * float(slope), x)
        case ops.Clip(low, high):
            return at_most(at_least(x, low), high)
        case ops.Cast(dtype):
            return tir.cast(tir.cast(x, dtype), tir.computed_as(dtype))
        case ops.Mul() if 0 in map(scalar_of, node.inputs):  # TVM would fold 0 * x to 0, even where x is infinite
            return tir.opaque(x) * tir.opaque(*others)
        case ops.Pow() if (exponent := scalar_of(node.inputs[1])) is not None and np.isfinite(exponent):
            return vector_math.power(x, exponent)
    return _FUNCTIONS[type(node.op)](x, *others)
