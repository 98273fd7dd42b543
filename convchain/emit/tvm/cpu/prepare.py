"""Rewrites that bring a graph to the forms that the CPU kernels run best."""

from dataclasses import replace
from functools import partial

import numpy as np

from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.plan import FEW_CHANNELS
from convchain.ir import Graph, Node, TensorType, ops
from convchain.ir.rewrites import rewrite
from convchain.ir.rewrites.decompose import spelled_out
from convchain.ir.rewrites.driver import Uses
from convchain.ir.window import Window

_POOL = ops.MaxPool(Window.square(2, stride=2))


class PooledConv(ops.Conv):
    """A convolution, and then the largest of each two by two pixels."""

    def infer(self, x: TensorType) -> TensorType:
        return _POOL.infer(super().infer(x))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return _POOL.evaluate(super().evaluate(x))


def pool_size(conv: ops.Conv) -> tuple[int, ...]:
    return _POOL.window.kernel if isinstance(conv, PooledConv) else (1,) * conv.window.rank


def is_depthwise(conv: ops.Conv) -> bool:
    return conv.groups == conv.filters > 1 and conv.weight.shape[1] == 1


def prepared(graph: Graph, machine: Machine) -> Graph:
    graph = rewrite(graph, [_trim_pool_padding, _pool_before_activation, _pool_in_conv, _separate_pool])
    return rewrite(graph, [partial(_merge_groups, lanes=machine.lanes), _pad_first_layer])


def _trim_pool_padding(node: Node, uses: Uses) -> Node | None:
    """Darknet pads pools at the end, where on even sizes no window reaches."""
    if isinstance(node.op, ops.MaxPool) and node.op.window.is_padded:
        window = replace(node.op.window, pads=tuple((before, 0) for before, _ in node.op.window.pads))
        if window != node.op.window and window.output_size(node.inputs[0].shape[2:]) == node.shape[2:]:
            return ops.MaxPool(window)(*node.inputs)
    return None


def _pool_before_activation(node: Node, uses: Uses) -> Node | None:
    """A rising function keeps the order of values, and then has only a quarter as many to work on."""
    match node:
        case Node(op, [Node(ops.LeakyRelu() | ops.Clip() as rising, [x]) as inner]) if op == _POOL:
            if uses[inner] == 1 and getattr(rising, "slope", 0) >= 0:
                return rising(op(x))
    return None


def _pool_in_conv(node: Node, uses: Uses) -> Node | None:
    match node:
        case Node(op, [Node(ops.Conv() as conv, [x]) as inner]) if op == _POOL and uses[inner] == 1:
            if conv.groups == 1 and not isinstance(conv, PooledConv):
                return Node(PooledConv(conv.weight, conv.bias, conv.window), (x,), inner.origin)
    return None


def _separate_pool(node: Node, uses: Uses) -> Node | None:
    """A large maximum is one across and then one down."""
    match node:
        case Node(ops.MaxPool(Window((rows, columns), strides, dilations, pads)), [x]) if min(rows, columns) > 1:
            if rows * columns > 2 * (rows + columns * strides[0]):
                across = Window((1, columns), (1, strides[1]), (1, dilations[1]), ((0, 0), pads[1]))
                down = Window((rows, 1), (strides[0], 1), (dilations[0], 1), (pads[0], (0, 0)))
                return ops.MaxPool(down)(ops.MaxPool(across)(x))
    return None


def _merge_groups(node: Node, uses: Uses, lanes: int) -> Node | None:
    """Groups too small to fill a vector are joined, with zeros between them."""
    conv = node.op
    if not isinstance(conv, ops.Conv) or is_depthwise(conv):
        return None
    filters, (_, channels, *kernel) = conv.filters // conv.groups, conv.weight.shape
    joined = max(n for n in range(1, max(lanes // filters, 1) + 1) if conv.groups % n == 0)
    if joined == 1:
        return None
    weight = np.zeros((conv.groups // joined, joined, filters, joined, channels, *kernel), conv.weight.dtype)
    for member in range(joined):
        weight[:, member, :, member] = conv.weight.reshape(-1, joined, filters, channels, *kernel)[:, member]
    weight = weight.reshape(conv.filters, joined * channels, *kernel)
    return replace(conv, weight=weight, groups=conv.groups // joined)(*node.inputs)


def _pad_first_layer(node: Node, uses: Uses) -> Node | None:
    """With few channels, checking for the border at each tap costs more than a padded copy."""
    conv = node.op
    if isinstance(conv, ops.Conv) and conv.window.is_padded and not is_depthwise(conv):
        if conv.weight.shape[1] * conv.groups <= FEW_CHANNELS:
            padded = spelled_out(ops.Pad(((0, 0), (0, 0), *conv.window.pads)), *node.inputs)
            return replace(conv, window=replace(conv.window, pads=((0, 0),) * conv.window.rank))(padded)
    return None
