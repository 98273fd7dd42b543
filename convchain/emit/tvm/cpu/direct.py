"""Direct convolution, for any window: an implicit matrix product, which reads its rows in the input itself.

A 1x1 layer may multiply in integers. It then quantises each block's rows first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.cpu import quantising
from convchain.emit.tvm.cpu.blocks import Blocking, Blocks
from convchain.emit.tvm.cpu.dot_products import DotProduct
from convchain.emit.tvm.cpu.fusion import pool_size
from convchain.emit.tvm.cpu.gemm import Accumulators, Prefetcher, in_panels
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.cpu.machine import LINE
from convchain.emit.tvm.planning.plan import FEW_CHANNELS, Step
from convchain.emit.tvm.planning.views import View, merged
from convchain.ir import ops
from convchain.ir.dims import ceil_div
from convchain.ir.window import Window

_MAX_TABLE_TAPS = 1024  # in the offset table, which is on the stack


def loop_views(step: Step, conv: ops.Conv) -> list[View]:
    """The input at each window's first cell, then the step's results: pixel axes first, merged where possible."""
    x, results, window = step.main_inputs[0].channels_last(), [v.channels_last() for v in step.results], conv.window
    steps = (1, *(stride * size for stride, size in zip(window.strides, pool_size(step.group), strict=True)), 1)
    strides = tuple(stride * step for stride, step in zip(x.strides, steps, strict=True))
    views = [replace(x, shape=(*results[0].shape[:-1], x.shape[-1]), strides=strides), *results]
    return views if window.is_padded else merged(views, len(x.shape) - 1)


def pixels_per_tile(step: Step, rows: int) -> int:
    """With a fused pool, an output pixel takes one row of the tile for each cell of its pool."""
    return rows // math.prod(pool_size(step.group))


def follows_lines(line: int, pixels: int, is_fixed: bool) -> bool:
    """Whether tiles stay within one line of pixels. That makes addresses cheap, but wastes part of each last tile."""
    return -line % pixels <= line // 32 if is_fixed else line >= 6 * pixels


def write(kernel: CpuKernel, conv: ops.Conv, blocking: Blocking) -> None:
    tile, lanes = blocking.tile, kernel.machine.lanes
    filters, channels = conv.filters // conv.groups, conv.weight.shape[1]
    x_view, *results = loop_views(kernel.step, conv)
    x, epilogue = kernel.tensor(x_view), kernel.epilogue(results)
    taps = Taps(kernel, conv, x)
    by_panel = in_panels(
        conv.weight if _uses_offset_table(conv) else np.moveaxis(conv.weight, 1, -1), conv.groups, tile
    )
    integers = _IntegerRows(kernel, blocking, channels, tile.dot) if tile.dot else None
    if tile.dot:
        by_panel = quantising.quantise_columns(by_panel.reshape(-1, channels, tile.panel), tile.dot)
    weights = kernel.constant(by_panel)
    biases = kernel.constant(in_panels(conv.bias, conv.groups, tile))
    depth = integers.words if integers else conv.window.taps * channels
    panel_size = by_panel.size // (conv.groups * tile.panels(filters))
    streams_weights = conv.weight.size * tile.bits // 32 > kernel.machine.l2 // 8

    def run(blocking: Blocking, along_lines: bool) -> None:
        tile, per_tile = blocking.tile, pixels_per_tile(kernel.step, blocking.tile.rows)
        pixels = _Pixels(x.shape[:-1], per_tile, along_lines)
        blocks = Blocks(kernel, blocking, pixels.tiles, conv.groups)
        for block, panels in blocks.of_thread(filters, whole=bool(integers)):
            if integers:
                for nth in tir.loop(block.count):
                    integers.fill(nth * tile.rows, taps.rows(pixels.of_tile(block.first + nth), block.group * channels))
            for panel, count in panels:
                panel_number = tir.let(block.group * tile.panels(filters) + panel)
                panel_weights = weights + panel_number * panel_size
                next_panel = Prefetcher.over(panel_weights + panel_size, panel_size, depth, block.count, blocking.block)
                for nth in tir.loop(block.count):
                    places = pixels.of_tile(block.first + nth)
                    acc, bias = Accumulators(tile, count), biases + panel_number * tile.panel
                    prefetcher = next_panel.after(nth * depth) if streams_weights else None
                    if span := _input_prefetch_span(kernel, x_view, conv, tile.rows):
                        ahead = block.count if integers else 2  # tiles
                        prefetcher = Prefetcher.over(x.at([*places[0], 0]) + ahead * span, span, depth, 1, 1)
                    if integers:
                        sums = integers.multiply(acc, nth * tile.rows, panel_weights, bias, prefetcher)
                    else:
                        acc.load(bias, row_stride=0)
                        taps.accumulate(acc, places, block.group * channels, panel_weights, prefetcher)
                        sums = acc.__getitem__

                    pooled = tile.rows // per_tile
                    for number, place in enumerate(places):
                        for column in acc.columns:
                            value = tir.largest([sums((number * pooled + cell, column)) for cell in range(pooled)])
                            width = min(lanes, count - column)
                            channel = block.group * filters + panel * tile.panel + column
                            epilogue.finish([*place, channel], width, tir.lanes(value, range(width)))

    line, per_tile = x.shape[-2], pixels_per_tile(kernel.step, tile.rows)
    if not follows_lines(kernel.typical(x_view.shape[-2]), per_tile, is_fixed=isinstance(line, int)):
        run(blocking, along_lines=False)
        return
    for _ in tir.when(line >= per_tile):
        run(blocking, along_lines=True)
    for _ in tir.when(line < per_tile):  # a dynamic size far below the typical one
        run(replace(blocking, tile=replace(tile, rows=tile.rows // per_tile)), along_lines=True)


def _uses_offset_table(conv: ops.Conv) -> bool:
    """With few channels a loop over them would be too short, so channels and taps share one, through a table."""
    window = conv.window
    return conv.weight.shape[1] <= FEW_CHANNELS and not window.is_padded and 1 < window.taps <= _MAX_TABLE_TAPS


def _input_prefetch_span(kernel: CpuKernel, x: View, conv: ops.Conv, rows: int) -> int:
    """How many floats of input to prefetch for each tile, or 0 if the weights need the prefetches more.

    The input gets them in a 1x1 layer where it is nearly contiguous, and larger than both L2 and twice the weights.
    """
    pitch, channels = x.strides[-2], conv.weight.shape[1]
    is_large = kernel.typical(math.prod(x.shape)) > max(kernel.machine.l2, 2 * conv.weight.size)
    is_dense = conv.window.taps == 1 and isinstance(pitch, int) and pitch <= 2 * channels
    return rows * kernel.typical(pitch) if is_large and is_dense else 0


class _Pixels:
    """Assigns the output's pixels to tiles. The last tile recomputes some pixels instead of running past the end."""

    def __init__(self, extents: Sequence[Index], per_tile: int, along_lines: bool) -> None:
        self._extents, self._per_tile, self._along_lines = extents, per_tile, along_lines
        self._total = tir.let(math.prod(extents))
        self._tile_grid = [*extents[:-1], tir.let(tir.ceil_quotient(extents[-1], per_tile))]
        self.tiles = tir.let(math.prod(self._tile_grid) if along_lines else tir.ceil_quotient(self._total, per_tile))

    def of_tile(self, number: Index) -> list[list[Index]]:
        if not self._along_lines:
            return [tir.unravel(flat, self._extents) for flat in self._run(number, self._total)]
        *outer, last = tir.unravel(number, self._tile_grid)
        return [[*outer, at] for at in self._run(last, self._extents[-1])]

    def _run(self, number: Index, extent: Index) -> list[Index]:
        if self._along_lines or (isinstance(extent, int) and extent >= self._per_tile):
            start = tir.let(tir.smaller(number * self._per_tile, extent - self._per_tile))
            return [start + offset for offset in range(self._per_tile)]
        return [tir.let(tir.smaller(number * self._per_tile + offset, extent - 1)) for offset in range(self._per_tile)]


def _distance(start: Sequence[Index], end: Sequence[Index], strides: Sequence[Index]) -> Index:
    steps = [tir.simplified(b - a) for a, b in zip(start, end, strict=True)]
    return tir.let(tir.dot(steps, strides[:-1]))


class _IntegerRows:
    """A block's input pixels as integers, with their scales."""

    def __init__(self, kernel: CpuKernel, blocking: Blocking, channels: int, dot: DotProduct) -> None:
        self._channels, self._dot, self.words = channels, dot, quantising.words(channels, dot)
        count, self._pitch = blocking.block * blocking.tile.rows, kernel.machine.pitch(self.words)
        self._scales = kernel.scratch(count * (self._pitch + 1) + LINE)
        self._rows = self._scales + ceil_div(count, LINE) * LINE

    def fill(self, first: Index, sources: Sequence[Pointer]) -> None:
        scales = quantising.quantise_rows(sources, self._of_tile(first, len(sources)), self._channels, self._dot)
        for number, scale in enumerate(scales):
            (self._scales + first + number).store(scale)

    def multiply(
        self, acc: Accumulators, first: Index, weights: Pointer, bias: Pointer, prefetcher: Prefetcher | None
    ) -> Callable[[tuple[int, int]], Value]:
        """Gives the floats for each place of the accumulators."""
        acc.add_integer_products(self._of_tile(first, acc.tile.rows), weights, self.words, prefetcher)
        scales = self._scales + first, weights + self.words * acc.tile.panel
        return lambda place: acc.scaled(*place, *scales) + (bias + place[1]).load(acc.tile.lanes)

    def _of_tile(self, first: Index, count: int) -> list[Pointer]:
        start = self._rows + tir.let(first * self._pitch)
        return [start + number * self._pitch for number in range(count)]


class Taps:
    """The reduction over a window's taps and channels. A cell in the padding is read from a row of zeros."""

    def __init__(self, kernel: CpuKernel, conv: ops.Conv, x: Tensor) -> None:
        source, self._x = kernel.step.main_inputs[0], x
        self._window: Window = conv.window
        self._channels, self._pool = conv.weight.shape[1], pool_size(kernel.step.group)
        self._size, self._strides = ([kernel.dim(dim) for dim in dims[2:]] for dims in (source.shape, source.strides))
        self._pool_offsets = [
            tir.dot([cell * stride for cell, stride in zip(cells, conv.window.strides, strict=True)], self._strides)
            for cells in np.ndindex(self._pool)
        ]
        self._zeros = kernel.constant(np.zeros(self._channels, np.float32)) if conv.window.is_padded else None
        self._registers = kernel.machine.registers
        self._offsets = self._offset_table() if _uses_offset_table(conv) else None

    def rows(self, places: Sequence[Sequence[Index]], channel: Index) -> list[Pointer]:
        """The input at the first cell of each row's window."""
        return [self._x.at([*place, channel]) + cell for place in places for cell in self._pool_offsets]

    def accumulate(
        self,
        acc: Accumulators,
        places: Sequence[Sequence[Index]],
        channel: Index,
        weights: Pointer,
        prefetcher: Prefetcher | None,
    ) -> None:
        window, channels, x = self._window, self._channels, self._x
        first = tir.let(tir.dot([*places[0], channel], x.strides))
        # Where these are constants, one register addresses all the rows.
        distances = [_distance(places[0], place, x.strides) + cell for place in places for cell in self._pool_offsets]
        if self._offsets:
            # A tile of one vector is bound by loads. Taking a row of taps at once shares the pixels they overlap in.
            width = window.kernel[-1]
            together = width if acc.tile.vectors == 1 and acc.tile.rows + 3 * width <= self._registers else 1
            shifts = [tap * window.dilations[-1] * self._strides[-1] for tap in range(together)]
            for step in tir.loop(0, window.taps * channels, together):
                start = x.pointer + tir.let(first + (self._offsets + step).load())
                acc.add_step([start + distance for distance in distances], weights + step * acc.tile.panel, shifts)
            return
        for tap in tir.grid(window.kernel):
            cell = self._cell(tap)
            start = x.pointer + tir.let(first + tir.dot(cell, self._strides))
            rows = [start + distance for distance in distances]
            if self._zeros:
                checks = [self._inside(place, pooled, cell) for place in places for pooled in np.ndindex(self._pool)]
                rows = [row.where(inside, self._zeros) for row, inside in zip(rows, checks, strict=True)]
            done = tir.ravel(tap, window.kernel) * channels
            tap_weights = weights + done * acc.tile.panel
            acc.add_products(rows, x.strides[-1], tap_weights, channels, prefetcher and prefetcher.after(done))

    def _offset_table(self) -> Pointer:
        table = Pointer.local(self._window.taps * self._channels, "int64")
        for *tap, channel in tir.grid([*self._window.kernel, self._channels]):
            offset = tir.dot([*self._cell(tap), channel], [*self._strides, self._x.strides[-1]])
            (table + channel * self._window.taps + tir.ravel(tap, self._window.kernel)).store(tir.index(offset))
        return table

    def _cell(self, tap: Sequence[Index]) -> list[Index]:
        return [k * d - pads[0] for k, d, pads in zip(tap, self._window.dilations, self._window.pads, strict=True)]

    def _inside(self, place: Sequence[Index], pooled: Sequence[int], cell: Sequence[Index]) -> tir.Condition:
        position = [at * size + offset for at, size, offset in zip(place[1:], self._pool, pooled, strict=True)]
        axes = zip(position, self._window.strides, cell, self._size, self._window.pads, strict=True)
        return tir.both(*(tir.within(at * stride + k, size) for at, stride, k, size, pads in axes if any(pads)))
