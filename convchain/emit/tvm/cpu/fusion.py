"""The groups of several window ops that the CPU has one kernel for."""

from convchain.emit.tvm.planning.fusion import Group
from convchain.ir import Node, ops
from convchain.ir.window import Window

# Direct and Winograd convolution take this maximum in registers, before they store.
FUSED_POOL = ops.MaxPool(Window.square(2, stride=2))


def has_kernel(producer: Group, consumer: Group) -> bool:
    match producer, consumer:
        case Group(main=Node(ops.Conv(groups=1)), elementwise=[], producer=None), Group(main=Node(op)):
            return op == FUSED_POOL
    return False


def pool_size(group: Group) -> tuple[int, ...]:
    """For a convolution's group: how many of its outputs give one result, along each spatial axis."""
    return FUSED_POOL.window.kernel if group.producer else (1,) * (group.root.rank - 2)
