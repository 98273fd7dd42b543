"""Recognises ops that the source format had to decompose, so that they get their fast kernels again.

These rules undo decompositions, so they must not run together with them.
"""

from dataclasses import replace

import numpy as np

from convchain.ir import ops
from convchain.ir.build import per_channel
from convchain.ir.dims import is_static, static
from convchain.ir.graph import Node
from convchain.ir.rewrites.driver import Uses
from convchain.ir.window import Window


def recognise_upsample(node: Node, uses: Uses) -> Node | None:
    """A depthwise transposed convolution that fills each block with one value."""
    match node:
        case Node(ops.ConvTranspose(weight, bias, window, groups), [x]) if groups == len(weight) == x.shape[1]:
            taps = weight.reshape(groups, -1)
            tiles = window.kernel == window.strides == window.spans and not window.is_padded
            if tiles and (taps == taps[:, :1]).all():
                return ops.Upsample(window.strides)(x) * per_channel(taps[:, 0], x) + per_channel(bias, x)
    return None


def recognise_gates(node: Node, uses: Uses) -> Node | None:
    """Mish, and swish in the one order that the emitters look for: `x * sigmoid(x)`."""
    if node.op != ops.Mul():
        return None
    for x, gate in (node.inputs, node.inputs[::-1]):
        match gate:
            case Node(ops.Tanh(), [Node(ops.Softplus(), [gated])]) if gated is x:
                return ops.Mish()(x)
            case Node(ops.Sigmoid(), [gated]) if gated is x and gate is node.inputs[0]:
                return x * gate
    return None


def recognise_clip(node: Node, uses: Uses) -> Node | None:
    """`-max(-x, -c)` is a minimum, and the minimum of a maximum is a clip."""
    match node:
        case Node(ops.Mul(), [Node(ops.Max(), [Node(ops.Mul(), [x, inner]), bound]), outer]):
            if _scalar(inner) == _scalar(outer) == -1 and (high := _scalar(bound)) is not None and x.type == node.type:
                return ops.Min()(x, -high)
        case Node(ops.Min(), [Node(ops.LeakyRelu(0) | ops.Max(), [x, *floor]), ceiling]) if x.type == node.type:
            low, high = _scalar(floor[0]) if floor else 0.0, _scalar(ceiling)
            if low is not None and high is not None and low <= high:
                return ops.Clip(low, high)(x)
    return None


def recognise_padding(node: Node, uses: Uses) -> Node | None:
    """Slicing the result of a pooling or a convolution is the same as padding it less."""
    match node:
        case Node(ops.Slice(axis, int(start), int(count), 1), [Node(ops.Pool() | ops.Conv() as op, [x]) as inner]):
            if axis >= 2 and uses[inner] == 1 and is_static([x.shape[axis]]):
                window = _trimmed(op.window, axis - 2, static([x.shape[axis]])[0], start, count)
                return Node(replace(op, window=window), (x,), inner.origin) if window else None
    return None


def _trimmed(window: Window, axis: int, extent: int, start: int, count: int) -> Window | None:
    """The window that gives only `count` of the results along `axis`, from `start` on, if padding can do that."""
    stride = window.strides[axis]
    before = window.pads[axis][0] - start * stride
    least_after = (count - 1) * stride + window.spans[axis] - before - extent
    if before < 0 or least_after <= -stride:
        return None
    after = before if least_after <= before < least_after + stride else max(least_after, 0)
    return replace(window, pads=(*window.pads[:axis], (before, after), *window.pads[axis + 1 :]))


def _scalar(node: Node) -> float | None:
    is_scalar = isinstance(node.op, ops.Constant) and node.op.value.size == 1
    return float(np.ravel(node.op.evaluate())[0]) if is_scalar else None


RULES = (recognise_upsample, recognise_gates, recognise_clip, recognise_padding)
