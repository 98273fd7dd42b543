"""From a graph to the steps that a GPU runs."""

from collections.abc import Mapping
from functools import partial

from convchain.emit.tvm.cuda.fetching import pad_first
from convchain.emit.tvm.cuda.schedule import scheduled
from convchain.emit.tvm.planning.plan import FEW_CHANNELS, Plan, plan
from convchain.emit.tvm.planning.prepare import merge_groups, separate_pool, trim_pool_padding
from convchain.emit.tvm.program import in_kernel_ops
from convchain.ir import Graph
from convchain.ir.dims import ceil_div
from convchain.ir.rewrites import rewrite

_NARROWEST_TILE = 32


def prepared(graph: Graph) -> Graph:
    fill_tiles = partial(merge_groups, lanes=_NARROWEST_TILE)
    graph = in_kernel_ops(rewrite(in_kernel_ops(graph), [pad_first]))
    return rewrite(graph, [trim_pool_padding, separate_pool, fill_tiles])


def planned(graph: Graph, typical_sizes: Mapping[str, int]) -> Plan:
    return scheduled(plan(graph, _pitch), typical_sizes)


def _pitch(channels: int) -> int:
    """Each pixel starts on a vector, in either precision."""
    return channels if channels <= FEW_CHANNELS else ceil_div(channels, 8) * 8
