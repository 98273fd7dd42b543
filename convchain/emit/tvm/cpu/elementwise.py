"""Elementwise maps, copies, gathers and reductions."""

import math

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.pointwise import Pointwise
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.ir.dims import ceil_div

# A thread takes runs of this many vectors, so that a tensor of one long line is still divided among threads.
_RUN = 64


def write(kernel: CpuKernel) -> None:
    lanes = kernel.machine.lanes
    work = Pointwise(kernel, lanes)
    epilogue = kernel.epilogue(work.results)

    def compute(place: list[tir.Index], width: int) -> None:
        epilogue.finish(place, width, work.main(place, width))

    # A reduction is bound by the latency of its additions, so it works on several vectors at once.
    widths = [1] if work.vectors_along_depth else [4 * lanes, lanes] if work.reduces else [lanes]
    *outer_shape, line = map(kernel.dim, work.shape)
    run = widths[0] * max(_RUN // work.reads_per_result, 1)
    whole_runs = tir.let(tir.quotient(line, run))
    for *outer, number in kernel.thread_grid([*outer_shape, tir.let(tir.ceil_quotient(line, run))]):
        for _ in tir.when(number < whole_runs):
            for start in tir.loop(0, run, widths[0]):
                compute([*outer, number * run + start], widths[0])
        for _ in tir.when(number >= whole_runs):
            for start, width in tir.spans(line - whole_runs * run, *widths):
                compute([*outer, whole_runs * run + start], width)
    per_vector = work.reads_per_result + 2 * len(kernel.step.group.elementwise) + 2
    vectors_per_line = ceil_div(kernel.typical(work.shape[-1]), lanes)
    kernel.cycles = kernel.typical(math.prod(work.shape[:-1])) * vectors_per_line * per_vector
