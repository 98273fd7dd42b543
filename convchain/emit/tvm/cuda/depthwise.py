"""Depthwise convolution and pooling. A thread takes one vector of channels of one pixel."""

import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Condition, Index, Pointer
from convchain.emit.tvm.cuda.epilogue import VectorEpilogue
from convchain.emit.tvm.cuda.kernel import CudaKernel, Vectors, unrolled, zeros
from convchain.emit.tvm.planning.prepare import depthwise_table
from convchain.ir import ops
from convchain.ir.dims import ceil_div
from convchain.ir.window import Window

_MAX_UNROLLED_TAPS = 25


def write(kernel: CudaKernel, op: ops.Conv | ops.Pool) -> None:
    source, window = kernel.step.main_inputs[0].channels_last(), op.window
    *pixels, channels = kernel.step.out.channels_last().shape
    width = kernel.context.widest(source, kernel.typical(channels))
    x = Vectors(kernel, source, width)
    epilogue = VectorEpilogue(kernel, [view.channels_last() for view in kernel.step.results], width)
    if isinstance(op, ops.Conv):
        weights = Vectors.of_table(kernel, depthwise_table(op), width)

    for batch, *place, number in kernel.each([*pixels, ceil_div(channels, width)]):
        channel = tir.let(number * width)
        finish = epilogue.begin([batch, *place, channel])
        totals, counted = zeros(width), zeros(1)
        if isinstance(op, ops.Conv | ops.MaxPool):
            bias = weights.read([window.taps, channel]) if isinstance(op, ops.Conv) else None
            for lane in unrolled(width):
                (totals + lane).store((bias + lane).load() if bias else -math.inf)

        for tap in _taps(window):
            cells = cells_under(window, place, tir.unravel(tap, window.kernel))
            for _ in tir.when(is_real(window, cells, x.tensor.shape[1:-1])):
                values = x.read([batch, *cells, channel])
                factors = weights.read([tap, channel]) if isinstance(op, ops.Conv) else None
                _accumulate(op, totals, values, factors, width)
                counted.store(counted.load() + 1.0)

        if isinstance(op, ops.AvgPool):
            reciprocal = 1 / window.taps if op.counts_padding else tir.let(1.0 / counted.load())
            for lane in unrolled(width):
                (totals + lane).store((totals + lane).load() * reciprocal)
        finish(totals)


def cells_under(window: Window, place: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
    """Where in the input a tap of the window at `place` lies."""
    axes = zip(place, tap, window.strides, window.dilations, window.pads, strict=True)
    return [tir.let(at * stride + step * dilation - before) for at, step, stride, dilation, (before, _) in axes]


def is_real(window: Window, cells: Sequence[Index], size: Sequence[Index]) -> Condition:
    """Whether the cells are inside the input, and not in its padding."""
    axes = zip(cells, size, window.pads, strict=True)
    return tir.both(*(tir.within(cell, extent) for cell, extent, pads in axes if any(pads)))


def _taps(window: Window) -> Iterator[Index]:
    return unrolled(window.taps) if window.taps <= _MAX_UNROLLED_TAPS else tir.loop(window.taps)


def _accumulate(op: ops.Conv | ops.Pool, totals: Pointer, values: Pointer, factors: Pointer | None, width: int) -> None:
    for lane in unrolled(width):
        total, value = totals + lane, (values + lane).load()
        if isinstance(op, ops.MaxPool):
            total.store(tirx.Max(total.load(), value))
        else:
            total.store(total.load() + (value * (factors + lane).load() if factors else value))
