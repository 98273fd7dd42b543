"""The two ways in which a warp multiplies its part of a tile: with scalar instructions, or on tensor cores.

Rows lie in shared memory as they come, depth last. Weights are packed ahead of time in the order of their use.
"""

from abc import ABC, abstractmethod

import numpy as np

from convchain.emit.tvm import tir
from convchain.emit.tvm.cuda import instructions
from convchain.emit.tvm.cuda.gpu import WARP
from convchain.emit.tvm.cuda.kernel import unrolled, zeros
from convchain.emit.tvm.cuda.tiles import Tile
from convchain.emit.tvm.tir import Index, Pointer

_CHUNKS_ACROSS_BANKS = 8


def chunk_offset(tile: Tile, row: Index, chunk: Index, further_rows: Index = 0) -> Index:
    """Where a chunk lies. Each row swaps its own about, so that one chunk of 8 rows in line covers all banks.

    `row` and `further_rows` add up, and must have no bit in common: the compiler then sees what is constant.
    """

    def swaps(row: Index) -> Index:
        return tir.index(tir.quotient(row, _CHUNKS_ACROSS_BANKS // tile.chunks)) & (tile.chunks - 1)

    return (row * tile.chunks + (swaps(row) ^ (swaps(further_rows) ^ chunk))) * tile.chunk + further_rows * tile.depth


def sum_offset(tile: Tile, row: Index, column: Index) -> Index:
    """Where a sum lies. Each row swaps its runs of 8 about, so that the rows written together use different banks."""
    row = tir.index(row)
    return row * tile.columns + (((row & 1) * 16 + (row & 2) * 4) ^ column)


class Multiplier(ABC):
    """Holds one thread's sums."""

    def __init__(self, tile: Tile, thread: Index) -> None:
        self.tile = tile
        self.slice, down, across, self.lane = tir.unravel(thread, [*tile.warps, WARP])
        self.first_row, self.first_column = tir.let(down * tile.warp_rows), tir.let(across * tile.warp_columns)
        self.sums = zeros(tile.warp_rows * tile.warp_columns // WARP)

    @staticmethod
    @abstractmethod
    def packed(weights: np.ndarray) -> np.ndarray:
        """From [..., depth, columns] of each turn."""

    @abstractmethod
    def multiply(self, rows: Pointer, weights: Pointer) -> None:
        """Add this warp's slice of one turn."""

    @abstractmethod
    def store(self, sums: Pointer) -> None:
        """Into [slices, rows, columns]."""

    def _place(self, row: Index, column: Index, further_rows: Index) -> Index:
        """`further_rows` is a multiple of 4."""
        rows_before = self.slice * self.tile.rows + self.first_row + further_rows
        return rows_before * self.tile.columns + sum_offset(self.tile, row, self.first_column + column)


class ScalarMultiplier(Multiplier):
    """Lanes lie 4 down and 8 across. Each takes every fourth row, and 4 columns of every 32."""

    def __init__(self, tile: Tile, thread: Index) -> None:
        super().__init__(tile, thread)
        # Interleaved so that lanes read in pairs, for which shared memory serves half a warp at once.
        high, across, low = tir.unravel(self.lane, [2, 8, 2])
        self.row, self.column = tir.let(2 * high + low), tir.let(4 * across)
        self.rows, self.runs = tile.warp_rows // 4, tile.warp_columns // 32

    @staticmethod
    def packed(weights: np.ndarray) -> np.ndarray:
        return weights

    def multiply(self, rows: Pointer, weights: Pointer) -> None:
        tile = self.tile
        for step in unrolled(tile.chunks // tile.slices):
            chunk = tir.let(step * tile.slices + self.slice)
            a = Pointer.local(self.rows * tile.chunk, rows.dtype)
            for i in unrolled(self.rows):
                place = self.first_row * tile.depth + chunk_offset(tile, self.row, chunk, 4 * i)
                instructions.load(a + i * tile.chunk, rows + place, tile.chunk)
            for k in unrolled(tile.chunk):
                b = Pointer.local(4 * self.runs, weights.dtype)
                line = weights + (chunk * tile.chunk + k) * tile.columns + self.first_column + self.column
                for run in unrolled(self.runs):
                    instructions.load(b + 4 * run, line + 32 * run, 4)
                for i in unrolled(self.rows):
                    factor = (a + i * tile.chunk + k).load()
                    for j in unrolled(4 * self.runs):
                        total = self.sums + 4 * self.runs * i + j
                        total.store(factor * (b + j).load() + total.load())

    def store(self, sums: Pointer) -> None:
        for i in unrolled(self.rows):
            for run in unrolled(self.runs):
                place = sums + self._place(self.row, self.column + 32 * run, 4 * i)
                instructions.store(self.sums + 4 * (self.runs * i + run), place, 4)


class TensorMultiplier(Multiplier):
    """Works in steps of 16 rows, 16 columns and 16 of depth, which are two `mma` instructions.

    Lane 4g + t holds the sums of rows g and g + 8, in columns 2t and 2t + 1 of each 8. Of the weights it holds
    column g of each 8, at depths 2t and 2t + 1 of each 8.
    """

    def __init__(self, tile: Tile, thread: Index) -> None:
        super().__init__(tile, thread)
        self.down, self.across = tile.warp_rows // 16, tile.warp_columns // 16

    @staticmethod
    def packed(weights: np.ndarray) -> np.ndarray:
        """So that a lane's 8 weights of a step are one vector."""
        depth, columns = weights.shape[-2:]
        split = weights.reshape(-1, depth // 16, 2, 4, 2, columns // 16, 2, 8)
        turn, step, deeper, t, odd, across, right, g = range(split.ndim)
        return split.transpose(turn, step, across, g, t, right, deeper, odd)

    def multiply(self, rows: Pointer, weights: Pointer) -> None:
        tile = self.tile
        deeper, row = tir.unravel(self.lane, [2, 16])
        for turn in unrolled(tile.depth // 16 // tile.slices):
            step = tir.let(turn * tile.slices + self.slice)
            a, b = Pointer.local(4 * self.down, "uint32"), Pointer.local(8 * self.across, "float16")
            corner = rows + self.first_row * tile.depth + tir.let(chunk_offset(tile, row, 2 * step + deeper))
            for i in unrolled(self.down):
                instructions.load_matrices(a + 4 * i, corner + 16 * i * tile.depth)
            for j in unrolled(self.across):
                place = 16 * (step * tile.columns + self.first_column + 16 * j) + 8 * self.lane
                instructions.load(b + 8 * j, weights + place, 8)
            for i in unrolled(self.down):
                for j in unrolled(2 * self.across):
                    instructions.multiply_matrices(self.sums + 4 * (2 * self.across * i + j), a + 4 * i, b + 4 * j)

    def store(self, sums: Pointer) -> None:
        g, t = tir.unravel(self.lane, [8, 4])
        for i in unrolled(self.down):
            for j in unrolled(2 * self.across):
                for lower in unrolled(2):
                    place = sums + self._place(g, 8 * j + 2 * t, 16 * i + 8 * lower)
                    instructions.store(self.sums + 4 * (2 * self.across * i + j) + 2 * lower, place, 2)
