"""The groups of several window ops that the CPU has one kernel for, and where such a kernel wins."""

from collections.abc import Mapping, Sequence

from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.planning.fusion import Group
from convchain.emit.tvm.planning.plan import FEW_CHANNELS
from convchain.emit.tvm.planning.prepare import is_depthwise
from convchain.ir import Graph, Node, ops
from convchain.ir.dims import substitute
from convchain.ir.window import Window

# Direct and Winograd convolution take this maximum in registers, before they store.
FUSED_POOL = ops.MaxPool(Window.square(2, stride=2))

# What chain.py runs. A chain grows by one stage at a time, so each one's beginnings are here too.
_CHAINS = {
    ("gate", "pointwise"),
    ("pointwise", "depthwise"),
    ("pointwise", "depthwise", "pointwise"),
    ("first", "depthwise"),
    ("first", "depthwise", "pointwise"),
    ("first", "pointwise"),
    ("first", "pointwise", "depthwise"),
    ("first", "pointwise", "depthwise", "pointwise"),
}
_WIDEST_WINDOW = 7
_SHORTEST_LINE = 14  # pixels; shorter ones fill register tiles badly
_CYCLES_THROUGH_L3 = 0.25  # what it adds to write a float beyond the second-level cache, and to read it back
_WIDE_ENOUGH_FOR_INTEGERS = 32  # channels and filters; a chain computes in float32


def has_kernel(
    producer: Group, consumer: Group, graph: Graph, machine: Machine, typical_sizes: Mapping[str, int]
) -> bool:
    if consumer.main and consumer.main.op == FUSED_POOL:
        return _takes_pool(producer)
    if [reader.op for reader in graph.readers[consumer.root]] == [FUSED_POOL] and _takes_pool(consumer):
        return False  # fusing the pool saves more
    stages = [*producer.stages, consumer]
    return tuple(map(_role, stages)) in _CHAINS and _chain_wins(stages, machine, typical_sizes)


def is_chain(group: Group) -> bool:
    return tuple(map(_role, group.stages)) in _CHAINS


def is_pointwise(conv: ops.Conv) -> bool:
    return conv.groups == 1 and conv.window == Window.square(1)


def convolutions(stages: Sequence[Group]) -> list[ops.Conv]:
    return [stage.main.op for stage in stages if stage.main and isinstance(stage.main.op, ops.Conv)]


def pool_size(group: Group) -> tuple[int, ...]:
    """For a convolution's group: how many of its outputs give one result, along each spatial axis."""
    return FUSED_POOL.window.kernel if group.producer and not is_chain(group) else (1,) * (group.root.rank - 2)


def _takes_pool(group: Group) -> bool:
    return [conv.groups for conv in convolutions(group.stages)] == [1] and not group.elementwise and not group.producer


def _chain_wins(stages: Sequence[Group], machine: Machine, sizes: Mapping[str, int]) -> bool:
    """Whether the last stage is better off in one kernel with those before it."""
    *earlier, conv = convs = convolutions(stages)
    batch, channels, height, width = (substitute(dim, sizes) for dim in stages[-2].root.shape)
    between = batch * channels * height * width
    if earlier and is_depthwise(earlier[-1]) and conv.filters > channels:
        return False  # as an expansion it can begin the next chain, and keep a larger map in the cache
    if (machine.dot or machine.byte_dot) and any(min(c.weight.shape[:2]) >= _WIDE_ENOUGH_FOR_INTEGERS for c in convs):
        return False
    stays_in_cache = between // machine.cores <= machine.l2 // 4
    # Every line reads all the weights, and they share the cache with the lines of earlier convolutions.
    crowds_cache = sum(c.weight.size for c in convs) > machine.l2 // (8 if earlier else 4)
    if stays_in_cache or crowds_cache or width // conv.window.strides[1] < _SHORTEST_LINE:
        return False
    # Where two threads' shares meet, both compute the lines that the windows overlap in.
    repeated = (conv.window.spans[0] - conv.window.strides[0]) * (machine.cores - 1) * width
    cycles_per_pixel = sum(c.weight.size for c in earlier) / 2 / machine.lanes
    return repeated * cycles_per_pixel < between * _CYCLES_THROUGH_L3


def _role(stage: Group) -> str | None:
    match stage.main:
        case Node(ops.Mul(), [x, gate]) if x.shape == stage.root.shape and gate.shape == (*x.shape[:2], 1, 1):
            return "gate"  # of a squeeze-excite
        case Node(ops.Conv(window=window) as conv) if window.rank == 2 and max(window.spans) <= _WIDEST_WINDOW:
            if is_depthwise(conv):
                return "depthwise"
            if is_pointwise(conv):
                return "pointwise"
            if conv.groups == 1 and conv.weight.shape[1] <= FEW_CHANNELS and not window.is_padded:
                return "first"
    return None
