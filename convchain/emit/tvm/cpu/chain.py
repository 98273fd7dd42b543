"""A chain of convolutions in one kernel, such as an inverted residual's expansion, depthwise layer and projection.

The stages take turns, a line of pixels at a time, so the maps between them never leave the thread's cache. The
depthwise stage reads a ring of the last few lines. A map that is too wide for the cache is cut into strips of columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.epilogue import Epilogue
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor
from convchain.emit.tvm.cpu.fusion import convolutions
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.cpu.lines import Columns, DenseLines, DepthwiseLines, NextLine
from convchain.emit.tvm.planning.fusion import Group
from convchain.emit.tvm.planning.prepare import is_depthwise
from convchain.emit.tvm.planning.views import View
from convchain.ir import ops
from convchain.ir.dims import ceil_div, volume
from convchain.ir.window import Window

_NARROWEST_STRIP = 16  # pixels


def write(kernel: CpuKernel) -> None:
    chain = _Chain(kernel)
    batch, height, width, _ = chain.epilogue.out.shape
    strips = tir.let(tir.ceil_quotient(width, chain.widest_strip))
    count = tir.let(tir.ceil_quotient(width, strips))
    for job, begin, end in kernel.thread_rows(batch * strips, height):
        strip, photo = tir.unravel(job, [strips, batch])
        first = 0 if isinstance(strips, int) and strips == 1 else tir.let(tir.smaller(strip * count, width - count))
        chain.write_strip(photo, begin, end, Columns(first, count))


@dataclass(frozen=True)
class _Ring(Tensor):
    """The last `lines` lines of a strip, addressed as if the whole map were there."""

    lines: int

    def at(self, coordinates: Sequence[Index]) -> Pointer:
        photo, row, *others = coordinates
        return super().at([photo, row - tir.quotient(row, self.lines) * self.lines, *others])


class _Chain:
    """The stages before the depthwise one are `early`: they compute the pixels that its windows cover."""

    def __init__(self, kernel: CpuKernel) -> None:
        x, *gates = (kernel.tensor(view.channels_last()) for view in kernel.step.main_inputs)
        stages = kernel.step.group.stages[len(gates) :]
        self._kernel, self._x, self._convs = kernel, x, convolutions(stages)
        self._early = next((number for number, conv in enumerate(self._convs) if is_depthwise(conv)), 0)
        self._window = self._convs[self._early].window if self._early else Window.square(1)
        self.epilogue = kernel.epilogue([view.channels_last() for view in kernel.step.results])

        width, fitting = kernel.step.out.shape[3], self._columns_that_fit()
        typical = ceil_div(kernel.typical(width), ceil_div(kernel.typical(width), fitting))
        self.widest_strip = typical if isinstance(width, int) else fitting
        self._into_rings = [self._into_ring(number, stage) for number, stage in enumerate(stages[:-1])]
        self._depthwise: DepthwiseLines | None = None
        self._dense: dict[int, DenseLines] = {}  # by the number of the stage
        for number, (stage, conv) in enumerate(zip(stages, self._convs, strict=True)):
            line = min(self._width(number, typical), kernel.typical(stage.root.shape[3]))
            if is_depthwise(conv):
                self._depthwise = DepthwiseLines(kernel, conv, line)
            else:
                source = self._into_rings[number - 1].out if number else x
                self._dense[number] = DenseLines(kernel, conv, line, source, *gates)
            vectors = kernel.typical(volume(stage.root.shape)) / kernel.machine.lanes
            kernel.cycles += vectors * (conv.weight[0].size + 4) / 2
        kernel.method = f" (by lines, in tiles of {', '.join(map(str, self._dense.values()))})"

    def write_strip(self, photo: Index, begin: Index, end: Index, outputs: Columns) -> None:
        """The output's rows from `begin` to `end`."""
        window, early, out = self._window, self._early, self.epilogue.out
        (down, across), (tall, _), ((top, _), (left, _)) = window.strides, window.spans, window.pads
        covered = Columns(tir.let(outputs.first * across - left), tir.let(self._width(early - 1, outputs.count)))
        epilogues = [_from_column(into, covered if n < early else outputs) for n, into in enumerate(self._into_rings)]
        epilogues.append(self.epilogue)
        sources = [self._x, *(epilogue.out for epilogue in epilogues)]

        def write_early_stages(row: Index) -> None:
            """For the lines that the windows of `row` cover, and that the ring does not hold yet."""
            _, height, width, _ = sources[early].shape
            start = tir.let(row * down - top)
            kept = tir.select(row > begin, tir.index(max(tall - down, 0)), tir.index(0))
            ahead = None if early + 1 in self._dense else NextLine(out.at([photo, row, 0, 0]), out.strides[2], across)
            for line in tir.loop(tir.let(tir.larger(start + kept, 0)), tir.smaller(start + tall, height)):
                for n in range(early):
                    arguments = sources[n], epilogues[n], photo, line, covered.inside(width)
                    self._dense[n].write(*arguments, ahead if n == early - 1 else None)

        self._dense[0].start_photo(photo)
        if self._depthwise:
            self._clear_padding(sources[early], covered)
        for row in tir.loop(begin, end):
            if self._depthwise:
                write_early_stages(row)
                self._depthwise.write(sources[early], epilogues[early], photo, row, outputs)
            for n in (n for n in self._dense if n >= early):
                self._dense[n].write(sources[n], epilogues[n], photo, row, outputs)

    def _columns_that_fit(self) -> int:
        """Of the output, with the rings in three quarters of the second-level cache."""
        into_rings = enumerate(self._convs[:-1])
        floats = sum(self._lines(n) * self._width(n, _NARROWEST_STRIP) * conv.filters for n, conv in into_rings)
        return max(_NARROWEST_STRIP * (self._kernel.machine.l2 * 3 // 4) // max(floats, 1), _NARROWEST_STRIP)

    def _lines(self, stage: int) -> int:
        """How many lines of the stage's result are kept."""
        return self._window.spans[0] if stage == self._early - 1 else 1

    def _width(self, stage: int, outputs: Index) -> Index:
        """How many columns of the stage's result, padding included, go into so many of the output."""
        return (outputs - 1) * self._window.strides[1] + self._window.spans[1] if stage < self._early else outputs

    def _into_ring(self, number: int, stage: Group) -> Epilogue:
        kernel, lines = self._kernel, self._lines(number)
        batch, channels, height, width = map(kernel.dim, stage.root.shape)
        pitch = kernel.machine.pitch(channels)
        line = kernel.machine.pitch(self._width(number, self.widest_strip) * pitch)
        ring = _Ring(kernel.scratch(lines * line), [batch, height, width, channels], [0, line, pitch, 1], lines)
        constants = [View.of(node.op.value) for node in stage.operands if isinstance(node.op, ops.Constant)]
        return Epilogue(stage, ring, [kernel.tensor(c.broadcast(stage.root.shape).channels_last()) for c in constants])

    def _clear_padding(self, ring: Tensor, covered: Columns) -> None:
        """With zeros to the left and right of the inputs, the depthwise stage needs no code for the edges."""
        inputs = covered.inside(ring.shape[2])
        for line, number in tir.grid([self._window.spans[0], covered.count - inputs.count]):
            column = covered.first + number
            column = tir.let(column + tir.select(column < inputs.first, tir.index(0), tir.index(inputs.count)))
            for channel, width in tir.spans(ring.shape[3], self._kernel.machine.lanes):
                ring.store([0, line, column, channel], tir.splat(0.0, width))


def _from_column(into_ring: Epilogue, columns: Columns) -> Epilogue:
    """Moves the ring so that its lines begin with the first of `columns`."""
    ring = into_ring.out
    return replace(into_ring, out=replace(ring, pointer=ring.pointer + tir.let(-ring.strides[2] * columns.first)))
