"""What a node costs to store and to compute."""

from convchain.ir import ops
from convchain.ir.dims import Dim, volume
from convchain.ir.graph import Node


def multiply_adds(node: Node) -> Dim:
    """For convolutions, matrix products and recurrences, by the direct algorithm. Other ops count as 0."""
    match node:
        case Node(ops.ConvTranspose() as op, [x]):
            return volume((x.shape[0], *x.shape[2:])) * op.weight.size
        case Node(ops.Linear() as op):
            return volume(node.shape) * op.weight[0].size
        case Node(ops.MatMul(), [a, _]):
            return volume(node.shape) * a.shape[-1]
        case Node(ops.Recurrence() as op, [x, *_]):
            return volume(x.shape[:2]) * (parameters(node) - op.bias.size)
    return 0


def parameters(node: Node) -> int:
    """Weights, biases and the values of floating-point constants other than scalars."""
    match node.op:
        case ops.Linear(weight, bias):
            return weight.size + bias.size
        case ops.Recurrence(weight=weight, bias=bias, feedback=feedback):
            return sum(array.size for array in (weight, bias, feedback) if array is not None)
        case ops.Constant(value) if value.dtype.kind == "f" and value.size > 1:
            return value.size
    return 0
