"""The register tile at the heart of every convolution, and the packing of its weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convchain.emit.tvm import tir
from convchain.emit.tvm.cpu.kernel import prefetch
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.tir import Index, Pointer, Value

UNROLL = 4  # steps of the sum in one turn of its loop
_MAX_ROWS = 14  # a row may need an address register


@dataclass(frozen=True)
class Tile:
    """`rows` pixels by `vectors` vectors of filters. That many filters are a panel."""

    rows: int
    vectors: int
    lanes: int

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    def panels(self, filters: int) -> int:
        return -(-filters // self.panel)

    def cycles(self, filters: int) -> float:
        """For one step of the sum over all filters: two multiply-adds and two loads a cycle, four of latency."""

        def one_panel(vectors: int) -> float:
            products, loads = self.rows * vectors, self.rows + vectors
            return max(products / 2, loads / 2, 4.5) + loads / 24 if vectors else 0

        whole, rest = divmod(filters, self.panel)
        return whole * one_panel(self.vectors) + one_panel(-(-rest // self.lanes))


def tiles(machine: Machine) -> Iterator[Tile]:
    """Those whose sums fit in the registers, beside one whole operand and a piece of the other."""
    for vectors in range(1, 9):
        for rows in range(1, _MAX_ROWS + 1):
            if rows * vectors + min(rows, vectors) + 1 <= machine.registers:
                yield Tile(rows, vectors, machine.lanes)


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


class Sums:
    """A tile's running sums, which live in registers."""

    def __init__(self, tile: Tile, filters: int, initial: Callable[[int, int], Value]) -> None:
        """`initial` gives the vector for a row and a first filter."""
        self.tile, self.columns = tile, range(0, filters, tile.lanes)
        self._sums = {(row, column): Pointer.local(tile.lanes) for row in range(tile.rows) for column in self.columns}
        self.set(initial)

    def set(self, value: Callable[[int, int], Value]) -> None:
        for place, total in self._sums.items():
            total.store(value(*place))

    def __getitem__(self, place: tuple[int, int]) -> Value:
        return self._sums[place].load(self.tile.lanes)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._sums)

    def add_products(
        self, rows: Sequence[Pointer], stride: Index, weights: Pointer, depth: int, ahead: Sequence[Callable] = ()
    ) -> None:
        """Add `depth` steps. Each turn of the loop also prefetches what each of `ahead` gives for its number."""
        for start, count in tir.spans(depth, UNROLL):
            for place in ahead:
                prefetch(place(tir.quotient(start, UNROLL)))
            for step in range(count):
                here = [row + (start + step) * stride for row in rows]
                self.add_step(here, weights + (start + step) * self.tile.panel)

    def add_step(self, rows: Sequence[Pointer], weights: Pointer) -> None:
        """Operands are loaded at their first use, in the order that holds the fewest at once."""
        lanes = self.tile.lanes
        inputs: dict[int, Value] = {}
        factors: dict[int, Value] = {}
        by_row = len(self.columns) <= len(rows)
        for row, column in sorted(self._sums, key=lambda place: place if by_row else place[::-1]):
            if column not in factors:
                factors[column] = (weights + column).load(lanes)
            if row not in inputs:
                inputs[row] = tir.let(rows[row].load(lanes, stride=0))
            self._sums[row, column].store(inputs[row] * factors[column] + self[row, column])
