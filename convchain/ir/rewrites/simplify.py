"""Rewrites that every graph gets on import: fold constants and batch norm, drop what does nothing."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from convchain.ir import ops
from convchain.ir.dims import exact_quotient, is_static, static_volume
from convchain.ir.graph import Graph, Node, constant
from convchain.ir.rewrites import recognise
from convchain.ir.rewrites.driver import Uses, rewrite
from convchain.ir.window import Pads

# A constant that grows past this many elements is cheaper to compute at run time than to store.
_MAX_FOLDED_GROWTH = 1 << 22
_REPEATING = ("asymmetric", "floor")


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, (*RULES, *recognise.RULES))


def constant_value(node: Node) -> np.ndarray | None:
    return node.op.value if isinstance(node.op, ops.Constant) else None


def channel_values(operand: Node, x: Node) -> np.ndarray | None:
    """One value per channel of `x`, if `operand` is a constant that varies along no other axis."""
    value = constant_value(operand)
    if value is None or x.rank < 2 or value.ndim > x.rank or not isinstance(x.shape[1], int):
        return None
    shape = (1,) * (x.rank - value.ndim) + value.shape
    if value.size != shape[1] or value.size not in (1, x.shape[1]):
        return None
    return np.broadcast_to(value.ravel(), x.shape[1])


def fold_constants(node: Node, uses: Uses) -> Node | None:
    if isinstance(node.op, ops.Constant | ops.Input) or not is_static(node.shape):
        return None
    if isinstance(node.op, ops.Range) and not is_static([node.op.start]):
        return None
    values = [value for x in node.inputs if (value := constant_value(x)) is not None]
    budget = _MAX_FOLDED_GROWTH + sum(value.size for value in values)
    if len(values) < len(node.inputs) or static_volume(node.shape) > budget:
        return None
    with np.errstate(all="ignore"):
        return constant(node.op.evaluate(*values), node.dtype)


def drop_identity(node: Node, uses: Uses) -> Node | None:
    if not node.inputs or node.inputs[0].type != node.type:
        return None
    match node:
        case Node(ops.Transpose(order), [x]) if list(order) == sorted(order):
            return x
        case Node(ops.Slice(start=0, step=1) | ops.LeakyRelu(1), [x]):
            return x
        case Node(ops.Reshape() | ops.Expand() | ops.Concat() | ops.Pad() | ops.Upsample() | ops.Cast(), [x]):
            return x
        case Node(ops.BlockShuffle(1), [x]):
            return x
        case Node(ops.Add() | ops.Sub(), [x, Node(ops.Constant(value))]) if not value.any():
            return x
        case Node(ops.Mul() | ops.Div() | ops.Pow(), [x, Node(ops.Constant(value))]) if (value == 1).all():
            return x
    return None


def put_constant_last(node: Node, uses: Uses) -> Node | None:
    """Later rules and the emitters then have one canonical form to match."""
    match node:
        case Node(ops.Add() | ops.Mul() as op, [Node(ops.Constant()) as value, x]) if constant_value(x) is None:
            return op(x, value)
        case Node(ops.Sub(), [x, Node(ops.Constant(value))]):
            return x + -value
    return None


def merge_movements(node: Node, uses: Uses) -> Node | None:
    match node:
        # An inner reshape that holds only for some sizes is also a check on those sizes.
        case Node(ops.Reshape() as outer, [Node(ops.Reshape(), [x]) as inner]) if not inner.equalities():
            return outer(x)
        case Node(ops.Transpose(outer_order), [Node(ops.Transpose(inner_order), [x])]):
            return ops.Transpose(tuple(inner_order[axis] for axis in outer_order))(x)
        case Node(ops.Pad(outer_pads, value), [Node(ops.Pad(inner_pads, same), [x])]) if value == same:
            return ops.Pad(_summed(outer_pads, inner_pads), value)(x)
    return None


def _summed(first: Iterable[tuple[int, int]], second: Iterable[tuple[int, int]]) -> Pads:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True))


def resize_by_repeating(node: Node, uses: Uses) -> Node | None:
    """Most exporters' nearest-neighbour enlargement is the plain Upsample, which every target has."""
    match node:
        case Node(ops.Resize(size, mode, coordinates, rounding, scales), [x]):
            if size == x.shape[2:]:
                return x
            factors = [exact_quotient(new, old) for new, old in zip(size, x.shape[2:], strict=True)]
            whole = tuple(factor for factor in factors if isinstance(factor, int))
            if len(whole) < len(size) or scales not in (None, whole):
                return None
            centred = coordinates.endswith("half_pixel") and rounding.startswith("round")
            if mode == "nearest" and (centred or (coordinates, rounding) == _REPEATING):
                return ops.Upsample(whole)(x)
    return None


def merge_affines(node: Node, uses: Uses) -> Node | None:
    """Any chain of multiplications and additions by per-channel constants becomes one of each."""
    match node:
        case Node(ops.Add() | ops.Mul(), [Node(ops.Add() | ops.Mul(), [x, first]) as inner, second]):
            if uses[inner] != 1 or channel_values(first, x) is None or channel_values(second, x) is None:
                return None
            a, b = first.op.evaluate(), second.op.evaluate()
            if node.op == inner.op:
                return node.op(x, node.op.evaluate(a, b))
            if node.op == ops.Mul():
                return x * second + a * b
    return None


def fold_affine_into_linear(node: Node, uses: Uses) -> Node | None:
    """This is what removes batch norm."""
    match node:
        case Node(ops.Add() | ops.Mul(), [Node(ops.Linear() as op, inputs) as inner, operand]):
            values = channel_values(operand, inner)
            if values is not None and uses[inner] == 1 and np.isfinite(values).all():
                folded = op.scaled(values) if node.op == ops.Mul() else replace(op, bias=op.bias + values)
                return Node(folded, inputs, inner.origin)
    return None


def fold_pad_into_conv(node: Node, uses: Uses) -> Node | None:
    match node:
        case Node(ops.Conv() as conv, [Node(ops.Pad(((0, 0), (0, 0), *pads), 0), [x])]):
            return replace(conv, window=replace(conv.window, pads=_summed(pads, conv.window.pads)))(x)
    return None


RULES = (
    fold_constants,
    put_constant_last,
    resize_by_repeating,
    drop_identity,
    merge_movements,
    fold_affine_into_linear,
    merge_affines,
    fold_pad_into_conv,
)
