"""Rewrites that bring a graph to the forms that the CPU kernels run best."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np

from convchain.emit.tvm.cpu.dilation import space_to_batch
from convchain.emit.tvm.cpu.fusion import FUSED_POOL, has_kernel, is_pointwise
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.recurrence import project_first
from convchain.emit.tvm.planning.plan import FEW_CHANNELS, Plan, plan
from convchain.emit.tvm.planning.prepare import (
    average_first,
    is_depthwise,
    merge_groups,
    separate_pool,
    trim_pool_padding,
)
from convchain.emit.tvm.program import in_kernel_ops
from convchain.ir import Graph, Node, ops
from convchain.ir.build import pad_spatial
from convchain.ir.rewrites import rewrite
from convchain.ir.rewrites.decompose import decomposed
from convchain.ir.rewrites.driver import Uses

_OWN_OPS = (ops.Lstm, ops.Gru, ops.Rnn, ops.RoiMaxPool, ops.PsRoiPool)  # which only the CPU has kernels for


def in_cpu_ops(graph: Graph) -> Graph:
    return in_kernel_ops(rewrite(graph, [project_first]), *_OWN_OPS)


def prepared(graph: Graph, machine: Machine) -> Graph:
    graph = rewrite(graph, [average_first, _merge_pointwise, _gate_last, trim_pool_padding, separate_pool])
    merge = partial(merge_groups, lanes=machine.lanes)
    return rewrite(graph, [merge, _pad_first_layer, space_to_batch, _pool_before_activation])


def planned(graph: Graph, machine: Machine, typical_sizes: Mapping[str, int] = MappingProxyType({})) -> Plan:
    return plan(graph, machine.pitch, partial(has_kernel, graph=graph, machine=machine, typical_sizes=typical_sizes))


def _merge_pointwise(node: Node, uses: Uses) -> Node | None:
    """Two 1x1 layers with no activation between them are one, which is cheaper unless they form a bottleneck."""
    match node:
        case Node(ops.Conv() as second, [Node(ops.Conv() as first, [x]) as inner]) if uses[inner] == 1:
            is_cheaper = second.filters * first.weight.shape[1] < first.weight.size + second.weight.size
            if is_pointwise(first) and is_pointwise(second) and is_cheaper:
                mixing = second.weight[..., 0, 0].astype(np.float64)
                weight, bias = np.tensordot(mixing, first.weight, 1), mixing @ first.bias + second.bias
                return replace(second, weight=weight.astype(second.weight.dtype), bias=bias.astype(second.bias.dtype))(
                    x
                )
    return None


def _gate_last(node: Node, uses: Uses) -> Node | None:
    """The order in which fusion looks for a squeeze-excite's product."""
    match node:
        case Node(ops.Mul(), [gate, x]) if gate.shape[2:] == (1, 1) != x.shape[2:] and x.shape == node.shape:
            return x * gate
    return None


def _pool_before_activation(node: Node, uses: Uses) -> Node | None:
    """A monotonic activation commutes with the maximum, which can then fuse with the convolution before it.

    It must fuse. Otherwise a trace would show values without their activation as the result of their layer.
    """
    match node:
        case Node(op, [Node(ops.LeakyRelu() | ops.Clip() as activation, [Node(ops.Conv(groups=1)) as x]) as inner]):
            if op == FUSED_POOL and uses[inner] == uses[x] == 1 and getattr(activation, "slope", 0) >= 0:
                return activation(op(x))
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
