"""Activations and arithmetic. Eltwise never broadcasts, and Scale and Bias only along a run of axes."""

from dataclasses import replace

import numpy as np

from convchain.emit.caffe.layer import EnumValue, StockLayer, emit, layer, unless_default
from convchain.ir import Node, Op, Shape, ops
from convchain.ir.build import reshape
from convchain.ir.dims import static
from convchain.ir.graph import LARGEST_FLOAT
from convchain.ir.rewrites.decompose import decomposed
from convchain.ir.rewrites.driver import Uses
from convchain.ir.rewrites.simplify import channel_values, constant_value

_PLAIN: dict[type[Op], str] = {
    ops.Abs: "AbsVal",
    ops.Exp: "Exp",
    ops.Log: "Log",
    ops.Sigmoid: "Sigmoid",
    ops.Softplus: "BNLL",
    ops.Tanh: "TanH",
}


def _plain(op: Op, x: Node) -> Node:
    return layer(_PLAIN[type(op)], x)


for _op_class in _PLAIN:
    emit.register(_op_class, _plain)


@emit.register
def _relu(op: ops.LeakyRelu, x: Node) -> Node:
    return layer("ReLU", x, negative_slope=unless_default(0, op.slope))


@emit.register
def _prelu(op: ops.PRelu, x: Node, slope: Node) -> Node:
    slopes = channel_values(slope, x)
    return decomposed(op, x, slope) if slopes is None or x.rank > 4 else layer("PReLU", x, blobs=[slopes])


@emit.register
def _elu(op: ops.Elu, x: Node) -> Node:
    return layer("ELU", x, alpha=unless_default(1, op.alpha))


@emit.register
def _softmax(op: ops.Softmax, x: Node) -> Node:
    return layer("Softmax", x, axis=unless_default(1, op.axis))


@emit.register
def _lrn(op: ops.Lrn, x: Node) -> Node:
    return layer("LRN", x, local_size=op.size, alpha=op.alpha, beta=op.beta, k=unless_default(1, op.bias))


@emit.register
def _sqrt(op: ops.Sqrt, x: Node) -> Node:
    return layer("Power", x, power=0.5)


@emit.register
def _power(op: ops.Pow, base: Node, exponent: Node) -> Node | None:
    if (power := uniform_value(exponent)) is not None:
        return layer("Power", _broadcast(base, op(base, exponent).shape), power=power)
    if (bases := constant_value(base)) is not None and bases.min() > 0:
        return ops.Exp()(exponent * np.log(bases))
    return None


@emit.register
def _clip(op: ops.Clip, x: Node) -> Node:
    """`relu(x) - relu(x - 6)` would be shorter, but rounds differently for a large `x`."""
    x = ops.Max()(x, op.low) if op.low > -LARGEST_FLOAT else x
    return ops.Min()(x, op.high) if op.high < LARGEST_FLOAT else x


@emit.register
def _extreme(op: ops.Max | ops.Min, a: Node, b: Node) -> Node:
    """A minimum is `-max(-a, -b)`."""
    shape, sign = op(a, b).shape, 1 if isinstance(op, ops.Max) else -1
    x, other = (b, a) if constant_value(a) is not None else (a, b)
    x, bound = _broadcast(x, shape), uniform_value(other)
    if bound == -sign * np.inf:
        return x
    if (bound, sign) == (0, 1):
        return ops.LeakyRelu()(x)
    x *= sign
    other = _broadcast(other * sign, shape) if bound is None else layer("Power", x, scale=0, shift=bound * sign or 0)
    return layer("Eltwise", x, other, operation=EnumValue("MAX")) * sign


@emit.register
def _difference(op: ops.Sub, a: Node, b: Node) -> Node:
    if a.shape == b.shape and constant_value(a) is None:
        return layer("Eltwise", a, b, operation=EnumValue("SUM"), coeff=[1, -1])
    return a + b * -1


@emit.register
def _quotient(op: ops.Div, a: Node, b: Node) -> Node:
    return a * ops.Pow()(b, -1)


@emit.register
def _sum_or_product(op: ops.Add | ops.Mul, x: Node, other: Node) -> Node:
    shape, is_product = op(x, other).shape, isinstance(op, ops.Mul)
    if other.shape == shape != x.shape and constant_value(other) is None:
        x, other = other, x
    x = _broadcast(x, shape)
    if (value := uniform_value(other)) is not None:
        return layer("Power", x, scale=value) if is_product else layer("Power", x, shift=value)
    if is_product and other is x:
        return layer("Power", x, power=2)
    if other.shape == shape and constant_value(other) is None:
        return layer("Eltwise", x, other, operation=EnumValue("PROD" if is_product else "SUM"))
    return _along_axes(op, x, other)


def merge_shift_into_scale(node: Node, uses: Uses) -> Node | None:
    """Power and Scale can add as well."""
    match node:
        case Node(StockLayer() as second, [Node(StockLayer() as first, [x]) as inner]) if uses[inner] == 1:
            if first.type == second.type == "Power" and [*first.param, *second.param] == ["scale", "shift"]:
                return replace(first, param={**first.param, **second.param})(x)
            if (first.type, second.type) == ("Scale", "Bias") and first.param == second.param:
                return replace(first, param={**first.param, "bias_term": True}, blobs=[*first.blobs, *second.blobs])(x)
    return None


def uniform_value(x: Node) -> float | None:
    """The value of a constant whose elements are all equal."""
    values = constant_value(x)
    return float(values.flat[0]) if values is not None and (values == values.flat[0]).all() else None


def _along_axes(op: Op, x: Node, operand: Node) -> Node:
    """Scale or Bias, with the operand broadcast over the run of axes along which it varies."""
    kind, extents = "Scale" if isinstance(op, ops.Mul) else "Bias", _aligned(operand, x.shape)
    varying = [axis for axis, extent in enumerate(extents) if extent != 1] or [0]
    start, end = varying[0], varying[-1] + 1
    if (values := constant_value(operand)) is not None:
        blob = np.broadcast_to(values.reshape(static(extents[start:end])), static(x.shape[start:end]))
        return layer(kind, x, blobs=[blob], axis=unless_default(1, start), num_axes=unless_default(1, end - start))
    if extents[:start] == x.shape[:start]:
        start = 0  # so that a batch of one is not baked in
    return layer(
        kind, x, ops.Expand(x.shape[start:end])(reshape(operand, *extents[start:end])), axis=unless_default(1, start)
    )


def _aligned(x: Node, shape: Shape) -> Shape:
    return (1,) * (len(shape) - x.rank) + x.shape


def _broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else ops.Expand(shape)(reshape(x, *_aligned(x, shape)))
