"""The stages of a chain. Each writes the code for one line of its result."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.epilogue import Epilogue
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.cpu.depthwise import WindowWriter
from convchain.emit.tvm.cpu.direct import Taps
from convchain.emit.tvm.cpu.gemm import UNROLL, Accumulators, Tile, in_panels, panel_range, tiles
from convchain.emit.tvm.cpu.kernel import CpuKernel, prefetch
from convchain.emit.tvm.cpu.machine import LINE
from convchain.ir import ops
from convchain.ir.dims import ceil_div


@dataclass(frozen=True)
class Columns:
    first: Index
    count: Index

    def inside(self, width: Index) -> Columns:
        """Without those that lie in the padding of a map."""
        first = tir.let(tir.larger(self.first, 0))
        return Columns(first, tir.let(tir.larger(tir.smaller(self.first + self.count, width) - first, 0)))

    def runs(self, length: int) -> Iterator[tuple[Index, int]]:
        """(start, length) pairs that cover them. If the count is dynamic, the last run recomputes some pixels."""
        if isinstance(self.count, int):
            start = self.first
            for size, runs in _even_runs(self.count, length):
                yield from ((tir.let(start + number * size), size) for number in tir.loop(runs))
                start = start + runs * size
            return
        for _ in tir.when(self.count >= length):
            for start in tir.loop(0, self.count, length):
                yield tir.let(self.first + tir.smaller(start, self.count - length)), length
        for _ in tir.when(self.count < length):
            yield from ((tir.let(self.first + start), 1) for start in tir.loop(self.count))


def _even_runs(count: int, longest: int) -> list[tuple[int, int]]:
    """Divides `count` into the fewest runs, of two lengths that differ by one: (length, how many) for each."""
    runs = ceil_div(count, longest)
    length, longer = divmod(count, max(runs, 1))
    return [(length + 1, longer), (length, runs - longer)]


@dataclass(frozen=True)
class NextLine:
    """Where a depthwise stage is about to store. It has too little arithmetic to hide the wait for that memory."""

    start: Pointer
    pitch: Index
    stride: int

    def prefetch(self, column: Index, done: Index, floats: int) -> None:
        """As much as `floats` of its inputs give, which come `done` floats after the beginning of `column`."""
        first = self.start + tir.let(tir.quotient(column * self.pitch + done, self.stride))
        for offset in range(0, ceil_div(floats, self.stride), LINE):
            prefetch(first + offset)


class DepthwiseLines:
    """Its input must hold the padding to the left and right."""

    def __init__(self, kernel: CpuKernel, conv: ops.Conv, line: int) -> None:
        self._writer = WindowWriter(kernel, conv, line)

    def write(self, x: Tensor, epilogue: Epilogue, photo: Index, row: Index, columns: Columns) -> None:
        for start, count in columns.runs(self._writer.run):
            self._writer.write_run(x, epilogue, [photo, row], start, count, inside=True)


class DenseLines:
    """A convolution of one group, without padding.

    With few filters, a tile would load an input for each multiply-add, and might leave lanes empty. So a step may take
    `fold` neighbouring channels at once: lane j multiplies channel j % fold. Each filter then has `fold` partial sums,
    of which part p lies in lane j ^ p of a vector of its own, so that cheap swaps of lanes bring them together.
    """

    def __init__(self, kernel: CpuKernel, conv: ops.Conv, line: int, x: Tensor, gate: Tensor | None = None) -> None:
        """`gate` holds a factor for each photo and channel of `x`."""
        self._conv, self._machine = conv, kernel.machine
        strides = [tensor.strides[3] for tensor in (x, gate) if tensor]
        may_fold = conv.window.taps == 1 and all(isinstance(stride, int) and stride == 1 for stride in strides)
        divisor = math.gcd(conv.filters, conv.weight.shape[1]) if may_fold else 1
        ways = itertools.product(tiles(kernel.machine), [fold for fold in (1, 2, 4) if divisor % fold == 0])
        self._tile, self._fold = min(ways, key=lambda way: _cycles(conv, line, isinstance(x.shape[2], int), *way))
        self._sums, self._steps = conv.filters * self._fold, conv.weight[0].size // self._fold
        packed = in_panels(self._folded_weights(), 1, self._tile)
        self._gate, self._plain_weights = gate, kernel.constant(packed)
        self._weights = kernel.scratch(packed.size) if gate else self._plain_weights
        self._iterations = kernel.constant(np.array([self._steps // UNROLL], np.uint32))
        self._taps = Taps(kernel, conv, _at_windows(x, conv)) if conv.window.taps > 1 else None

    def __str__(self) -> str:
        return f"{self._tile.rows}x{self._tile.panel // self._fold}"

    def start_photo(self, photo: Index) -> None:
        """A gate scales the weights, which are far fewer than the inputs."""
        if not self._gate:
            return
        tile, factors = self._tile, self._folded(self._gate.at([photo, 0, 0, 0]))
        for panel, column in tir.grid([tile.panels(self._sums), tile.vectors]):
            biases = tir.let(panel * (self._steps + 1) * tile.panel + column * tile.lanes)
            (self._weights + biases).store((self._plain_weights + biases).load(tile.lanes))
            for step in tir.loop(self._steps):
                at, factor = biases + (step + 1) * tile.panel, factors + step * self._fold * self._gate.strides[3]
                (self._weights + at).store((self._plain_weights + at).load(tile.lanes) * factor.load(tile.lanes))

    def write(
        self, x: Tensor, epilogue: Epilogue, photo: Index, row: Index, columns: Columns, ahead: NextLine | None = None
    ) -> None:
        def runs() -> Iterator[tuple[Index, int]]:
            return columns.runs(self._tile.rows)

        def panels() -> Iterator[tuple[Index, int]]:
            return panel_range(0, self._tile.panels(self._sums), self._sums, self._tile)

        if self._conv.weight.size <= self._machine.l1 // 2:
            jobs = ((run, panel) for run in runs() for panel in panels())
        else:  # one panel at a time stays in the first-level cache
            jobs = ((run, panel) for panel in panels() for run in runs())
        for (start, pixels), (panel, count) in jobs:
            acc = Accumulators(replace(self._tile, rows=pixels), count)
            self._accumulate(acc, x, [photo, row, start], panel)
            lanes, fold = self._tile.lanes, self._fold
            if ahead:
                ahead.prefetch(start, panel * pixels * (self._tile.panel // fold), pixels * count // fold)
            for pixel, column in itertools.product(range(pixels), range(0, count, fold * lanes)):
                width = min(lanes, (count - column) // fold)
                vectors = [acc[pixel, at] for at in range(column, column + fold * width, lanes)]
                parts = [tirx.Shuffle(vectors, [p * width + (j ^ p) for j in range(width)]) for p in range(fold)]
                channel = panel * (self._tile.panel // fold) + column // fold
                epilogue.finish([photo, row, start + pixel, channel], width, tir.let(sum(parts[1:], parts[0])))

    def _folded_weights(self) -> np.ndarray:
        """For each partial sum, what it starts from and then its weight in each step."""
        conv, fold, lanes = self._conv, self._fold, self._tile.lanes
        weight, table = conv.weight.reshape(conv.filters, self._steps, fold), []
        for first in range(0, conv.filters, lanes):
            for part, lane in np.ndindex(fold, min(lanes, conv.filters - first)):
                number = first + (lane ^ part)
                table.append(np.append(conv.bias[number] if part == 0 else 0, weight[number, :, lane % fold]))
        return np.array(table, np.float32)

    def _accumulate(self, acc: Accumulators, x: Tensor, place: Sequence[Index], panel: Index) -> None:
        (photo, row, column), x = place, _at_windows(x, self._conv)
        biases = self._weights + tir.let(panel * (self._steps + 1) * acc.tile.panel)
        weights, pixels = biases + acc.tile.panel, range(acc.tile.rows)
        acc.load(biases, row_stride=0)
        if self._taps:
            self._taps.accumulate(acc, [[photo, row, column + pixel] for pixel in pixels], 0, weights, None)
        else:
            first = self._folded(x.at([*place, 0]))
            rows = [first + pixel * x.strides[2] for pixel in pixels]
            acc.add_products(rows, x.strides[3] * self._fold, weights, self._hidden_steps(), None)

    def _folded(self, pointer: Pointer) -> Pointer:
        return _Folded(pointer.buffer, pointer.dtype, tir.let(pointer.offset), self._fold)

    def _hidden_steps(self) -> Index:
        """Read from memory. LLVM would unroll a loop of a known count, in an order that spills."""
        if self._steps <= 2 * UNROLL:
            return self._steps
        return tir.cast(self._iterations.load(), "int64") * UNROLL + self._steps % UNROLL


def _at_windows(x: Tensor, conv: ops.Conv) -> Tensor:
    """The first cell of each window."""
    steps = (1, *conv.window.strides, 1)
    return replace(x, strides=[stride * step for stride, step in zip(x.strides, steps, strict=True)])


@dataclass(frozen=True)
class _Folded(Pointer):
    """Broadcasts `fold` neighbouring elements together."""

    fold: int = 1

    def load(self, width: int = 1, stride: Index = 1) -> Value:
        values = super().load(self.fold)
        if self.fold == 1:
            return tir.splat(values, width)
        return tirx.Shuffle([values] * (width // self.fold), list(range(width)))


def _cycles(conv: ops.Conv, line: int, is_fixed: bool, tile: Tile, fold: int) -> float:
    """For a line. A step is bound by its multiply-adds, by their latency or by its loads."""
    whole, rest = divmod(ceil_div(conv.filters * fold, tile.lanes), tile.vectors)
    splits_a_sum = tile.vectors % fold and (whole, rest) != (1, 0)
    spills = tile.registers > 30  # LLVM wants two of 32 to spare
    if not whole or tile.rows > line or splits_a_sum or spills:
        return math.inf

    def of_tile(rows: int, vectors: int) -> float:
        step = max(rows * vectors / 2, 4.5, (rows + vectors) / 1.3) + 0.02 * rows + 0.05 * vectors
        return (step * conv.weight[0].size / fold + rows * vectors * 0.75 + 8) * (rows * vectors > 0)

    runs = _even_runs(line, tile.rows) if is_fixed else [(tile.rows, ceil_div(line, tile.rows))]
    return sum(count * (whole * of_tile(rows, tile.vectors) + of_tile(rows, rest)) for rows, count in runs)
