"""Depthwise convolution and pooling: each channel has a window of its own, so vectors run along channels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.epilogue import Epilogue
from convchain.emit.tvm.codegen.tir import Condition, Index, Pointer, Tensor, Value
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.planning.prepare import depthwise_table
from convchain.ir import ops
from convchain.ir.dims import ceil_div
from convchain.ir.window import Window

# A row of taps is unrolled, for a run of pixels. Wider windows take one pixel at a time, in a loop.
_MAX_UNROLLED_TAPS = 16


def write(kernel: CpuKernel, op: ops.Conv | ops.Pool) -> None:
    x = kernel.tensor(kernel.step.main_inputs[0].channels_last())
    epilogue = kernel.epilogue([view.channels_last() for view in kernel.step.results])
    writer = WindowWriter(kernel, op, kernel.typical(kernel.step.out.shape[-1]))
    *outer_shape, line, _ = epilogue.out.shape
    for outer in kernel.thread_grid(outer_shape):
        for start, count, inside in writer.runs(line, x.shape[-2]):
            writer.write_run(x, epilogue, outer, start, count, inside)
    outputs = kernel.typical(math.prod(kernel.step.out.shape))
    kernel.cycles = outputs * (op.window.taps + 4) / 2 / kernel.machine.lanes


class WindowWriter:
    def __init__(self, kernel: CpuKernel, op: ops.Conv | ops.Pool, line: int) -> None:
        """`line` is the typical number of pixels in a line of the output."""
        self.op, self.window, self.lanes = op, op.window, kernel.machine.lanes
        self.neutral = -math.inf if isinstance(op, ops.MaxPool) else 0.0
        self.unrolled = op.window.kernel[-1] if op.window.kernel[-1] <= _MAX_UNROLLED_TAPS else 1
        if isinstance(op, ops.Conv):
            self.pitch = kernel.machine.pitch(op.filters)
            self.weights = kernel.constant(np.pad(depthwise_table(op), [(0, 0), (0, self.pitch - op.filters)]))

        # Accumulators, one row of weights and one input share the registers.
        longest = max(min(kernel.machine.registers - self.unrolled - 2, 14), 4)
        self.run = ceil_div(line, ceil_div(line, longest)) if self.unrolled == op.window.kernel[-1] else 1

    def runs(self, line: Index, size: Index) -> Iterator[tuple[Index, int, bool]]:
        """Runs of pixels that cover a line: the first one, their count, and whether no window meets padding."""
        run = self.run
        stride, span, (before, _) = self.window.strides[-1], self.window.spans[-1], self.window.pads[-1]
        first_inside = ceil_div(before, stride)
        inside_end = tir.quotient(tir.larger(size + before - span + stride, 0), stride)
        if isinstance(line, int) and isinstance(inside_end, int):
            # Runs at the edges get code of their own, which leaves out the taps that fall outside.
            left = ceil_div(first_inside, run) * run
            right = max(inside_end // run * run, left)
            edges = [*range(0, min(left, line), run), *range(right, line, run)]
            if len(edges) <= 4:
                yield from ((start, min(run, line - start), False) for start in edges if start < left)
                yield from ((start, run, True) for start in tir.loop(left, right, run))
                yield from ((start, min(run, line - start), False) for start in edges if start >= left)
                return
        left = tir.let(tir.smaller(first_inside, line))
        right = tir.let(left + tir.quotient(tir.larger(inside_end - left, 0), run) * run)
        yield from ((start, run, True) for start in tir.loop(left, right, run))
        # The pixels before `left` and from `right` on share one loop, which checks each tap.
        for border in tir.loop(left + line - right):
            yield tir.let(tir.select(border < left, tir.index(border), tir.index(border - left + right))), 1, False

    def write_run(
        self, x: Tensor, epilogue: Epilogue, outer: Sequence[Index], start: Index, count: int, inside: bool
    ) -> None:
        """All channels of `count` pixels, in the line at `outer`."""
        for channel, width in tir.spans(x.shape[-1], self.lanes):
            for offset, total in enumerate(self._accumulate(x, outer, start, count, inside, channel, width)):
                value = total.load(width)
                if isinstance(self.op, ops.AvgPool):
                    value = tir.let(
                        value * tir.splat(1.0 / self._cells_counted(x, [*outer[1:], start + offset]), width)
                    )
                epilogue.finish([*outer, start + offset, channel], width, value)

    def _accumulate(
        self, x: Tensor, outer: Sequence[Index], start: Index, count: int, inside: bool, channel: Index, width: int
    ) -> list[Pointer]:
        window = self.window
        accumulators = [Pointer.local(width) for _ in range(count)]
        initial = self._weight(window.taps, channel, width) if isinstance(self.op, ops.Conv) else None
        for total in accumulators:
            total.store(tir.splat(self.neutral, width) if initial is None else initial)

        for *taps, first_tap in tir.grid([*window.kernel[:-1], window.kernel[-1] // self.unrolled]):
            cells = [tir.let(_cell(window, axis, outer[axis + 1], tap)) for axis, tap in enumerate(taps)]
            checks = (tir.within(cell, x.shape[axis + 1]) for axis, cell in enumerate(cells) if any(window.pads[axis]))
            for _ in tir.when(tir.both(*checks)):
                number = tir.ravel([*taps, first_tap], window.kernel)
                first_cell = _cell(window, -1, start, first_tap)
                self._add_row(x, accumulators, [outer[0], *cells], first_cell, inside, number, channel, width)
        return accumulators

    def _add_row(
        self,
        x: Tensor,
        accumulators: Sequence[Pointer],
        line: Sequence[Index],
        first_cell: Index,
        inside: bool,
        first_weight: Index,
        channel: Index,
        width: int,
    ) -> None:
        """Loads each cell of the line once, and adds it to every window that holds it."""
        stride, dilation = self.window.strides[-1], self.window.dilations[-1]
        readers: dict[int, list[tuple[Pointer, int]]] = {}
        for offset, total in enumerate(accumulators):
            for tap in range(self.unrolled):
                readers.setdefault(offset * stride + tap * dilation, []).append((total, tap))
        if isinstance(self.op, ops.Conv):
            weights = [self._weight(first_weight + tap, channel, width) for tap in range(self.unrolled)]
        for distance in sorted(readers):
            is_inside: Condition = inside or tir.within(first_cell + distance, x.shape[-2])
            for _ in tir.when(is_inside):
                value = x.load([*line, first_cell + distance, channel], width)
                for total, tap in readers[distance]:
                    if isinstance(self.op, ops.MaxPool):
                        total.store(tirx.Max(total.load(width), value))
                    else:
                        total.store(
                            (value * weights[tap] if isinstance(self.op, ops.Conv) else value) + total.load(width)
                        )

    def _weight(self, number: Index, channel: Index, width: int) -> Value:
        return (self.weights + number * self.pitch + channel).load(width)

    def _cells_counted(self, x: Tensor, place: Sequence[Index]) -> Value:
        window, count = self.window, tir.index(1)
        for axis, at in enumerate(place):
            taps: Index = window.kernel[axis]
            if any(window.pads[axis]) and not getattr(self.op, "counts_padding", False):
                first, dilation = _cell(window, axis, at, 0), window.dilations[axis]
                reached = tir.smaller(taps, tir.ceil_quotient(x.shape[axis + 1] - first, dilation))
                taps = reached - tir.ceil_quotient(tir.larger(0 - first, 0), dilation)
            count = count * taps
        return tir.cast(count, "float32")


def _cell(window: Window, axis: int, position: Index, tap: Index) -> Index:
    return position * window.strides[axis] + tap * window.dilations[axis] - window.pads[axis][0]
