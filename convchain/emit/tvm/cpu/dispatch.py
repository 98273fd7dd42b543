"""Picks and writes the kernel for a step."""

from collections.abc import Mapping

from convchain.emit.tvm.cpu import chain, depthwise, direct, elementwise, recurrence, regions, selection, winograd
from convchain.emit.tvm.cpu.costs import Choice
from convchain.emit.tvm.cpu.fusion import is_chain, pool_size
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.cpu.work import Problem
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.prepare import is_depthwise
from convchain.ir import ops
from convchain.ir.dims import substitute


def write_kernel(kernel: CpuKernel, choice: Choice | None) -> None:
    """`choice` is needed for the steps to which `problem_of` applies."""
    match op := kernel.step.op:
        case _ if is_chain(kernel.step.group):
            chain.write(kernel)
        case ops.Conv() if choice:
            kernel.cycles, kernel.method = choice.cycles * kernel.machine.cores, f" ({choice.method})"
            if isinstance(choice.method, winograd.Winograd):
                winograd.write(kernel, op, choice.method)
            else:
                direct.write(kernel, op, choice.method)
        case ops.Conv() | ops.Pool():
            depthwise.write(kernel, op)
        case ops.TopK() | ops.Nms():
            selection.write(kernel, op)
        case ops.Recurrence():
            recurrence.write(kernel, op)
        case ops.RoiPool():
            regions.write(kernel, op)
        case _:
            elementwise.write(kernel)


def problem_of(step: Step, typical_sizes: Mapping[str, int], exact: bool) -> Problem | None:
    """What the cost model needs to know, if the step is a convolution that can be computed in several ways."""
    conv = step.op
    if not isinstance(conv, ops.Conv) or is_depthwise(conv) or is_chain(step.group):
        return None
    batch, _, *size = (substitute(dim, typical_sizes) for dim in step.out.shape)
    pool = pool_size(step.group)
    unpooled = tuple(extent * cells for extent, cells in zip(size, pool, strict=True))
    extent = direct.loop_views(step, conv)[0].shape[-2]
    line = substitute(extent, typical_sizes), isinstance(extent, int)
    channels, filters = conv.weight.shape[1], conv.filters // conv.groups
    return Problem(conv.window, conv.groups, channels, filters, batch, unpooled, pool, *line, exact)
