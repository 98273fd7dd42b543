"""Picks and writes the kernel for a step."""

import math

from convchain.emit.tvm import selection, tir
from convchain.emit.tvm.cpu import costs, direct, winograd
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.cpu.prepare import pool_size
from convchain.emit.tvm.cpu.sliding import slide
from convchain.emit.tvm.pointwise import Pointwise
from convchain.emit.tvm.prepare import is_depthwise
from convchain.emit.tvm.tir import Tensor
from convchain.ir import ops

# A thread takes runs of this many vectors, so that a tensor of one long line is still shared out.
_RUN = 64


def write_kernel(kernel: CpuKernel, exact: bool, growth: float) -> None:
    """`exact` and `growth` are as in costs.Problem."""
    match op := kernel.step.op:
        case ops.Conv() if not is_depthwise(op):
            _convolve(kernel, op, exact, growth)
        case ops.Conv() | ops.Pool():
            slide(kernel, op)
        case ops.TopK() | ops.Nms():
            _select(kernel, op)
        case _:
            _map(kernel)


def _convolve(kernel: CpuKernel, conv: ops.Conv, exact: bool, growth: float) -> None:
    batch, _, *size = map(kernel.typical, kernel.step.out.shape)
    problem = costs.Problem(
        conv.window,
        conv.groups,
        conv.weight.shape[1],
        conv.filters // conv.groups,
        batch,
        tuple(extent * pool for extent, pool in zip(size, pool_size(conv), strict=True)),
        pool_size(conv),
        kernel.typical(direct.walked_views(kernel.step, conv)[0].shape[-2]),
        exact,
        growth,
    )
    kernel.cycles, how = costs.choose(problem, kernel.machine)
    kernel.method = f" ({how})"
    if isinstance(how, winograd.Winograd):
        winograd.convolve(kernel, conv, how)
    else:
        direct.convolve(kernel, conv, how)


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


def _select(kernel: CpuKernel, op: ops.TopK | ops.Nms) -> None:
    views = [*kernel.step.main_inputs, kernel.step.out]
    if isinstance(op, ops.TopK):
        order = [*(axis for axis in range(len(views[0].shape)) if axis != op.axis), op.axis]
        views = [view.transposed(order) for view in views]
    tensors = [kernel.tensor(view) for view in views]
    rank = len(views[-1].shape) - 1
    for place in kernel.shared_grid([1, *tensors[-1].shape[:rank]]):
        rows = [
            Tensor(x.pointer + tir.dot(place[1:], x.strides[:rank]), x.shape[rank:], x.strides[rank:]) for x in tensors
        ]
        if isinstance(op, ops.TopK):
            selection.top_k(rows[0], rows[1], op.k)
        else:
            selection.nms(op, *rows)
    kernel.cycles = kernel.typical(math.prod(views[0].shape)) * 4 if math.prod(views[-1].shape[:rank]) != 1 else 0
