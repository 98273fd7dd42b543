"""Pooling over regions of interest. Threads share the regions, and vectors run along channels."""

import math
from collections.abc import Callable

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Value
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.ir import ops
from convchain.ir.ops.regions import Maths

_VECTORS = 8  # accumulators that share one walk over a bin's cells
_TYPICAL_CELLS = 10  # in a bin


def _choice(prefers: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """It drops a NaN in `a`, so that no region can lead outside the map."""
    return lambda a, b: tir.select(prefers(a, tir.splat(b, 1)), a, tir.splat(b, 1))


_FLOATS = Maths(lambda x: tir.opaque(tirx.floor(x)), _choice(tirx.GT), _choice(tirx.LT))


def write(kernel: CpuKernel, op: ops.RoiPool) -> None:
    x, rois = (kernel.tensor(view.channels_last()) for view in kernel.step.main_inputs)
    epilogue = kernel.epilogue([view.channels_last() for view in kernel.step.results])
    count, *_, channels = epilogue.out.shape
    lanes, is_max = kernel.machine.lanes, isinstance(op, ops.RoiMaxPool)
    combine, neutral = (tirx.Max, -math.inf) if is_max else (tirx.Add, 0.0)

    def cells(roi: Index, axis: int, index: Index) -> list[Index]:
        first, last = (rois.load([roi, column - axis]) for column in (2, 4))
        return [_whole(edge) for edge in op.cells(axis, first, last, _real(index), _real(x.shape[1 + axis]), _FLOATS)]

    for roi, row in kernel.thread_grid([count, op.bins[0]]):
        sample = _whole(_FLOATS.within(rois.load([roi, 0]), _real(x.shape[0] - 1)))
        top, bottom = cells(roi, 0, row)
        for column in tir.loop(op.bins[1]):
            left, right = cells(roi, 1, column)
            height, width = (tir.let(tir.larger(extent, 0)) for extent in (bottom - top, right - left))
            first = op.first_channel(row, column, channels)
            for channel, length in tir.spans(channels, _VECTORS * lanes):
                parts = [(start, min(lanes, length - start)) for start in range(0, length, lanes)]
                totals = [Pointer.filled(neutral, size) for _, size in parts]
                for down, across in tir.grid([height, width]):
                    for (start, size), total in zip(parts, totals, strict=True):
                        value = x.load([sample, top + down, left + across, first + channel + start], size)
                        total.store(combine(total.load(size), value))
                for (start, size), total in zip(parts, totals, strict=True):
                    value = total.load(size) if is_max else total.load(size) / tir.splat(_real(height * width), size)
                    value = tir.select(height * width > 0, value, tir.splat(0.0, size))
                    epilogue.finish([roi, row, column, channel + start], size, value)
    kernel.cycles = kernel.typical(math.prod(kernel.step.out.shape)) * _TYPICAL_CELLS / lanes


def _real(index: Index) -> Value:
    return tir.cast(tir.index(index), "float32")


def _whole(value: Value) -> Index:
    return tir.let(tir.cast(value, "int64"))
