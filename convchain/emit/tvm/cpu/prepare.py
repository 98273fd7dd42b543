"""Rewrites that bring a graph to the forms that the CPU kernels run best."""

from dataclasses import replace
from functools import partial

import numpy as np

from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.planning.plan import FEW_CHANNELS
from convchain.emit.tvm.planning.prepare import (
    average_first,
    is_depthwise,
    merge_groups,
    separate_pool,
    trim_pool_padding,
)
from convchain.ir import Graph, Node, TensorType, ops
from convchain.ir.build import pad_spatial
from convchain.ir.rewrites import rewrite
from convchain.ir.rewrites.decompose import decomposed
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


def prepared(graph: Graph, machine: Machine) -> Graph:
    graph = rewrite(graph, [average_first])  # on its own, since it would take a PooledConv for a plain one
    graph = rewrite(graph, [trim_pool_padding, _pool_before_activation, _pool_in_conv, separate_pool])
    return rewrite(graph, [partial(merge_groups, lanes=machine.lanes), _pad_first_layer])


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


def _pad_first_layer(node: Node, uses: Uses) -> Node | None:
    """With few channels, checking for the border at each tap costs more than a padded copy."""
    conv = node.op
    if not isinstance(conv, ops.Conv) or not conv.window.is_padded or is_depthwise(conv):
        return None
    if conv.weight.shape[1] * conv.groups > FEW_CHANNELS:
        return None
    padded = pad_spatial(node.inputs[0], conv.window.pads)
    return replace(conv, window=conv.window.unpadded)(decomposed(padded.op, *padded.inputs))
