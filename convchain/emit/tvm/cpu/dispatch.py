"""Picks and writes the kernel for a step."""

import math
from collections.abc import Mapping

from convchain.emit.tvm import tir
from convchain.emit.tvm.cpu import direct, winograd
from convchain.emit.tvm.cpu.costs import Choice
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.cpu.prepare import pool_size
from convchain.emit.tvm.cpu.selection import select
from convchain.emit.tvm.cpu.sliding import slide
from convchain.emit.tvm.cpu.work import Problem
from convchain.emit.tvm.plan import Step
from convchain.emit.tvm.pointwise import Pointwise
from convchain.emit.tvm.prepare import is_depthwise
from convchain.ir import ops
from convchain.ir.dims import substitute

# A thread takes runs of this many vectors, so that a tensor of one long line is still shared out.
_RUN = 64


def write_kernel(kernel: CpuKernel, choice: Choice | None) -> None:
    """A step that poses a problem needs a choice."""
    match op := kernel.step.op:
        case ops.Conv() if choice:
            kernel.cycles, kernel.method = choice.cycles * kernel.machine.cores, f" ({choice.method})"
            if isinstance(choice.method, winograd.Winograd):
                winograd.convolve(kernel, op, choice.method)
            else:
                direct.convolve(kernel, op, choice.method)
        case ops.Conv() | ops.Pool():
            slide(kernel, op)
        case ops.TopK() | ops.Nms():
            select(kernel, op)
        case _:
            _map(kernel)


def problem_of(step: Step, typical_sizes: Mapping[str, int], exact: bool) -> Problem | None:
    """If the step is a convolution that can be done in several ways."""
    conv = step.op
    if not isinstance(conv, ops.Conv) or is_depthwise(conv):
        return None
    batch, _, *size = (substitute(dim, typical_sizes) for dim in step.out.shape)
    unpooled = tuple(extent * pool for extent, pool in zip(size, pool_size(conv), strict=True))
    extent = direct.walked_views(step, conv)[0].shape[-2]
    line = substitute(extent, typical_sizes), isinstance(extent, int)
    channels, filters = conv.weight.shape[1], conv.filters // conv.groups
    return Problem(conv.window, conv.groups, channels, filters, batch, unpooled, pool_size(conv), *line, exact)


def _map(kernel: CpuKernel) -> None:
    lanes = kernel.machine.lanes
    work = Pointwise(kernel, lanes)
    # A reduction waits for each addition, so it keeps several vectors going.
    widths = [1] if work.vectors_along_depth else [4 * lanes, lanes] if work.reduces else [lanes]
    *outer_shape, line = map(kernel.dim, work.shape)
    run = widths[0] * max(_RUN // work.reads_per_result, 1)
    whole_runs = tir.let(tir.quotient(line, run))
    for *outer, number in kernel.shared_grid([*outer_shape, tir.let(tir.ceil_quotient(line, run))]):
        for _ in tir.when(number < whole_runs):
            for start in tir.loop(0, run, widths[0]):
                work.compute([*outer, number * run + start], widths[0])
        for _ in tir.when(number >= whole_runs):
            for start, width in tir.spans(line - whole_runs * run, *widths):
                work.compute([*outer, whole_runs * run + start], width)
    per_vector = work.reads_per_result + 2 * len(kernel.step.group.elementwise) + 2
    vectors_per_line = -(-kernel.typical(work.shape[-1]) // lanes)
    kernel.cycles = kernel.typical(math.prod(work.shape[:-1])) * vectors_per_line * per_vector
