"""The micro-kernel that every convolution uses: a register tile of a matrix product. Also packs its weights."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Value
from convchain.emit.tvm.cpu.dot_products import DotProduct
from convchain.emit.tvm.cpu.kernel import prefetch
from convchain.emit.tvm.cpu.machine import LINE, Machine
from convchain.ir.dims import ceil_div

UNROLL = 2  # reduction steps in one iteration of the innermost loop
_MAX_PREFETCHES = 8  # in one iteration
_MAX_ROWS = 14  # a row may need an address register


@dataclass(frozen=True)
class Tile:
    """`rows` pixels by `vectors` vectors of filters. That many filters are a panel."""

    rows: int
    vectors: int
    lanes: int
    dot: DotProduct | None = None  # None: it multiplies in float32

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    @property
    def bits(self) -> int:
        """Of the numbers that it multiplies."""
        return self.dot.bits if self.dot else 32

    @property
    def registers(self) -> int:
        """For the accumulators, all vectors of the smaller operand, and one of the other."""
        for_products = 0 if not self.dot or self.dot.accumulates else 2  # with only one, LLVM spills
        for_products += bool(self.dot and self.dot.saturates)  # the ones that widen its pairs
        return self.rows * self.vectors + min(self.rows, self.vectors) + 1 + for_products

    def panels(self, filters: int) -> int:
        return ceil_div(filters, self.panel)


def tiles(machine: Machine, dot: DotProduct | None = None) -> Iterator[Tile]:
    """Those that fit in the registers."""
    every = (Tile(rows, vectors, machine.lanes, dot) for vectors in range(1, 9) for rows in range(1, _MAX_ROWS + 1))
    return (tile for tile in every if tile.registers <= machine.registers)


def panel_range(begin: Index, end: Index, filters: int, tile: Tile) -> Iterator[tuple[Index, int]]:
    """Each panel from `begin` to `end`, with its count of filters. A ragged last one gets code of its own."""
    whole, rest = divmod(filters, tile.panel)
    if whole:
        yield from ((panel, tile.panel) for panel in tir.loop(begin, tir.smaller(end, whole)))
    if rest:
        yield from ((whole, rest) for _ in tir.when(tir.both(begin <= whole, whole < end)))


def in_panels(values: np.ndarray, groups: int, tile: Tile) -> np.ndarray:
    """[filters, ...] as [groups, panels, ..., filters of a panel], filled up with zeros."""
    grouped = values.reshape(groups, -1, *values.shape[1:])
    if missing := -grouped.shape[1] % tile.panel:
        grouped = np.pad(grouped, [(0, 0), (0, missing), *[(0, 0)] * (values.ndim - 1)])
    return np.moveaxis(grouped.reshape(groups, -1, tile.panel, *values.shape[1:]), 2, -1)


@dataclass(frozen=True)
class Prefetcher:
    """Memory that will be needed next. Each iteration of the innermost loop prefetches a few cache lines of it."""

    start: Pointer
    step: Index  # floats for each iteration
    lines: int

    @classmethod
    def over(cls, start: Pointer, size: int, depth: int, tiles: Index, typical_tiles: int) -> Prefetcher:
        """Spreads `size` floats evenly over so many tiles, each a reduction of `depth` steps."""
        iterations = ceil_div(depth, UNROLL)
        step = tir.let(tir.ceil_quotient(size, tiles * iterations))
        return cls(start, step, min(ceil_div(size, typical_tiles * iterations * LINE), _MAX_PREFETCHES))

    def after(self, steps: Index) -> Prefetcher:
        return replace(self, start=self.start + tir.let(tir.quotient(steps, UNROLL) * self.step))

    def emit(self) -> None:
        for line in range(self.lines):
            prefetch(self.start + line * LINE)


class Accumulators:
    """A tile's partial sums, by (row, first filter of a vector). LLVM keeps them in registers."""

    def __init__(self, tile: Tile, filters: int) -> None:
        self.tile, self.columns = tile, range(0, filters, tile.lanes)
        places = itertools.product(range(tile.rows), self.columns)
        self._vectors = {place: Pointer.filled(0, tile.lanes, "int32" if tile.dot else "float32") for place in places}

    def load(self, source: Pointer, row_stride: int) -> None:
        for (row, column), total in self._vectors.items():
            total.store((source + row * row_stride + column).load(self.tile.lanes))

    def store(self, destination: Pointer, row_stride: int) -> None:
        for row, column in self._vectors:
            (destination + row * row_stride + column).store(self[row, column])

    def add_integer_products(
        self, rows: Sequence[Pointer], weights: Pointer, words: int, prefetcher: Prefetcher | None
    ) -> None:
        """The whole reduction over rows and columns as quantising.py packs them."""
        if self.tile.dot and self.tile.dot.offset:
            for (_, column), total in self._vectors.items():
                start = (weights + (words + 1) * self.tile.panel + column).load(self.tile.lanes)
                total.store(tirx.reinterpret(tir.vector_type("int32", self.tile.lanes), start))
        self.add_products(rows, 1, weights, words, prefetcher)

    def scaled(self, row: int, column: int, row_scales: Pointer, column_scales: Pointer) -> Value:
        """An integer sum, as the floats that it stands for."""
        lanes = self.tile.lanes
        # The product of the two scales alone could underflow.
        by_column = tir.cast(self[row, column], "float32") * (column_scales + column).load(lanes)
        return by_column * (row_scales + row).load(lanes, stride=0)

    def store_scaled(self, destination: Pointer, row_stride: int, row_scales: Pointer, column_scales: Pointer) -> None:
        for row, column in self._vectors:
            (destination + row * row_stride + column).store(self.scaled(row, column, row_scales, column_scales))

    def __getitem__(self, place: tuple[int, int]) -> Value:
        return self._vectors[place].load(self.tile.lanes)

    def add_products(
        self, rows: Sequence[Pointer], stride: Index, weights: Pointer, depth: int, prefetcher: Prefetcher | None
    ) -> None:
        """Add `depth` steps, whose inputs lie `stride` apart in each row."""
        for start, count in tir.spans(depth, UNROLL):
            if prefetcher:
                prefetcher.after(start).emit()
            for step in (start + number for number in range(count)):
                self.add_step([row + step * stride for row in rows], weights + step * self.tile.panel)

    def add_step(self, rows: Sequence[Pointer], weights: Pointer, shifts: Sequence[Index] = (0,)) -> None:
        """One outer product for each shift of the rows. Operands are loaded at their first use, to spare registers."""
        lanes = self.tile.lanes
        input_at = cache(lambda row, step: tir.let((rows[row] + shifts[step]).load(lanes, stride=0)))
        weight_at = cache(lambda column, step: (weights + step * self.tile.panel + column).load(lanes))
        by_row = len(self.columns) <= len(rows)
        for row, column in sorted(self._vectors, key=lambda place: place if by_row else place[::-1]):
            for step in range(len(shifts)):
                weight, value, total = weight_at(column, step), input_at(row, step), self[row, column]
                dot = self.tile.dot
                self._vectors[row, column].store(dot.add(total, value, weight) if dot else weight * value + total)
