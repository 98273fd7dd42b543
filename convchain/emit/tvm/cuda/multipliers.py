"""How a warp multiplies its part of a tile, and the way to do so with scalar instructions."""

from abc import ABC, abstractmethod

import numpy as np

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer
from convchain.emit.tvm.cuda import instructions
from convchain.emit.tvm.cuda.gpu import WARP
from convchain.emit.tvm.cuda.kernel import unrolled
from convchain.emit.tvm.cuda.tiles import Tile

_CHUNKS_ACROSS_BANKS = 8


def swizzle(tile: Tile, row: Index) -> Index:
    """What a row's chunk numbers are XORed with, so that one chunk of 8 rows in line covers all banks."""
    period = min(tile.chunks, _CHUNKS_ACROSS_BANKS)
    return tir.quotient(row, _CHUNKS_ACROSS_BANKS // period) & (period - 1)


def chunk_offset(tile: Tile, row: Index, chunk: Index, further_rows: Index = 0) -> Index:
    """Where a chunk lies in a stage.

    `row` and `further_rows` add up, and must have no bit in common: the compiler then sees what is constant.
    """
    place = swizzle(tile, tir.index(row)) ^ (swizzle(tile, tir.index(further_rows)) ^ chunk)
    return (row * tile.chunks + place) * tile.chunk + further_rows * tile.depth


class Multiplier(ABC):
    """Holds one thread's accumulators: for each of its `rows`, some `runs` of `run` neighbouring columns."""

    rows: int

    def __init__(self, tile: Tile, thread: Index, run: int) -> None:
        self.tile, self.run = tile, run
        self.slice, across, self.warp_down, self.lane = tir.unravel(thread, [*tile.warps, WARP])
        self.first_column = tir.let(across * tile.warp_columns)
        self.accumulators = Pointer.local(tile.accumulators)

    @property
    def runs(self) -> int:
        return self.tile.accumulators // self.rows // self.run

    @abstractmethod
    def row(self, number: Index) -> Index:
        """Within the tile."""

    @abstractmethod
    def column(self, run: Index) -> Index:
        """Where a run starts within the tile."""

    @abstractmethod
    def accumulator(self, row: Index, run: Index, at: Index) -> Pointer: ...

    @abstractmethod
    def packed(self, weights: np.ndarray) -> np.ndarray:
        """From [iterations, columns, depth] to the images of shared memory."""

    def publish(self) -> None:  # noqa: B027
        """Called once this thread's part of a stage has arrived, before the barrier."""

    def begin(self, rows: Pointer, weights: Pointer) -> None:  # noqa: B027
        """Called straight after the barrier, to give the multiplying units work before anything else is done."""

    @abstractmethod
    def multiply(self, rows: Pointer, weights: Pointer) -> None:
        """After this, the warp no longer reads the stage."""

    def finish(self) -> None:  # noqa: B027
        """After this, the accumulators are whole."""

    def set_run(self, row: Index, run: Index, values: Pointer) -> None:
        for at in unrolled(self.run):
            self.accumulator(row, run, at).store((values + at).load())

    def get_run(self, row: Index, run: Index) -> Pointer:
        values = Pointer.local(self.run)
        for at in unrolled(self.run):
            (values + at).store(self.accumulator(row, run, at).load())
        return values


class ScalarMultiplier(Multiplier):
    """Lanes lie 4 down and 8 across. Each takes every fourth row, and 4 columns of every 32."""

    def __init__(self, tile: Tile, thread: Index, run: int) -> None:
        super().__init__(tile, thread, min(run, 4))
        self.rows = tile.warp_rows // 4
        # Interleaved so that lanes read in pairs, for which shared memory serves half a warp at once.
        high, across, low = tir.unravel(self.lane, [2, 8, 2])
        self._first_row = tir.let(self.warp_down * tile.warp_rows)
        self._row, self._column = tir.let(2 * high + low), tir.let(self.first_column + 4 * across)

    def row(self, number: Index) -> Index:
        return self._first_row + self._row + 4 * number

    def column(self, run: Index) -> Index:
        return self._column + 32 * run

    def accumulator(self, row: Index, run: Index, at: Index) -> Pointer:
        return self.accumulators + 4 * (self.runs * row + run) + at

    def packed(self, weights: np.ndarray) -> np.ndarray:
        return weights.swapaxes(1, 2)

    def multiply(self, rows: Pointer, weights: Pointer) -> None:
        tile = self.tile
        for step in unrolled(tile.chunks // tile.slices):
            chunk = tir.let(step * tile.slices + self.slice)
            a = Pointer.local(self.rows * tile.chunk, rows.dtype)
            for i in unrolled(self.rows):
                place = self._first_row * tile.depth + chunk_offset(tile, self._row, chunk, 4 * i)
                instructions.load(a + i * tile.chunk, rows + place, tile.chunk)
            for k in unrolled(tile.chunk):
                b = Pointer.local(4 * self.runs, weights.dtype)
                line = weights + (chunk * tile.chunk + k) * tile.columns
                for run in unrolled(self.runs):
                    instructions.load(b + 4 * run, line + self.column(run), 4)
                for i in unrolled(self.rows):
                    factor = (a + i * tile.chunk + k).load()
                    for j in unrolled(4 * self.runs):
                        total = self.accumulator(i, 0, j)
                        total.store(factor * (b + j).load() + total.load())
