"""The ways in which tensor cores multiply a tile.

Rows and weights both lie in shared memory depth last, and swizzled. A k-step takes two chunks of depth. In each
16 by 8 block of results, lane 4g + t holds rows g and g + 8, in columns 2t and 2t + 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer
from convchain.emit.tvm.cuda import matrix_instructions as matrix
from convchain.emit.tvm.cuda.gpu import VECTOR_BYTES
from convchain.emit.tvm.cuda.instructions import in_register, uniform
from convchain.emit.tvm.cuda.kernel import accumulate, at_byte, clear, unrolled, zeros
from convchain.emit.tvm.cuda.multipliers import Multiplier, swizzle
from convchain.emit.tvm.cuda.tiles import Tile

_WARPGROUP = 4  # warps


@dataclass(frozen=True)
class _Fragments:
    """A lane's registers for one k-step: 4 for each 16 rows, and 2 for each 8 columns."""

    rows: Pointer
    weights: Pointer


class _TensorCores(Multiplier):
    """The warps of a column take 16 rows each in turn, as `wgmma` has them."""

    def __init__(self, tile: Tile, thread: Index, run: int) -> None:
        super().__init__(tile, thread, run)
        self.down, self.across = tile.warp_rows // 16, tile.warp_columns // 8
        self.rows = 2 * self.down
        self.row_spacing, self.steps = tile.rows // self.down, tile.chunks // 2 // tile.slices
        self._g, self._t = tir.unravel(self.lane, [8, 4])
        high, low, line = tir.unravel(self.lane, [2, 2, 8])
        self._row_corners = self._corners(16 * self.warp_down + 8 * low + line, deeper=high)
        self._weight_corners = self._corners(self.first_column + 8 * high + line, deeper=low)

    def row(self, number: Index) -> Index:
        block, half = tir.unravel(number, [self.down, 2])
        return block * self.row_spacing + 16 * self.warp_down + 8 * half + self._g

    def column(self, run: Index) -> Index:
        return self.first_column + (4 * run + self._t) * self.run

    def accumulator(self, row: Index, run: Index, at: Index) -> Pointer:
        (block, half), (pair, odd) = tir.unravel(row, [self.down, 2]), tir.unravel(at, [self.run // 2, 2])
        return self.accumulators + 4 * (block * self.across + run * (self.run // 2) + pair) + 2 * half + odd

    def packed(self, weights: np.ndarray) -> np.ndarray:
        """Columns are shuffled so that a lane's pairs add up to runs, which it stores as whole vectors."""
        tile = self.tile
        columns = np.arange(tile.columns).reshape(-1, 4, self.run // 2, 2).swapaxes(1, 2).ravel()
        chunks = [[chunk ^ swizzle(tile, line) for chunk in range(tile.chunks)] for line in range(tile.columns)]
        order = columns[:, None] * tile.chunks + chunks
        return weights.reshape(len(weights), -1, tile.chunk).take(order.ravel(), axis=1)

    def _fragments(self) -> _Fragments:
        return _Fragments(zeros(4 * self.down, "uint32"), zeros(2 * self.across, "uint32"))

    def _load(self, fragments: _Fragments, rows: Pointer, weights: Pointer, step: Index) -> None:
        self._load_rows(fragments.rows, rows, step)
        self._load_weights(fragments.weights, weights, step)

    def _load_rows(self, registers: Pointer, rows: Pointer, step: Index) -> None:
        corner = at_byte(rows, (self._row_corners + step).load())
        for i in unrolled(self.down):
            matrix.load(registers + 4 * i, corner + i * self.row_spacing * self.tile.depth)

    def _load_weights(self, registers: Pointer, weights: Pointer, step: Index) -> None:
        corner = at_byte(weights, (self._weight_corners + step).load())
        for j in unrolled(self.across // 2):
            matrix.load(registers + 4 * j, corner + 16 * j * self.tile.depth)

    def _corners(self, line: Index, deeper: Index) -> Pointer:
        """For each k-step, the offset in bytes of the chunk that this lane names to `ldmatrix`."""
        tile, offsets = self.tile, Pointer.local(self.steps, "int32")
        swapped = tir.let(swizzle(tile, line) * VECTOR_BYTES)
        for step in unrolled(self.steps):
            chunk = 2 * (step * tile.slices + self.slice) + deeper
            (offsets + step).store(in_register((line * tile.chunks + chunk) * VECTOR_BYTES) ^ swapped)
        return offsets

    def _blocks(self, sums: Pointer, fragments: _Fragments) -> Iterator[tuple[Pointer, Pointer, Pointer]]:
        """The operands of each `mma` of a k-step."""
        for i in unrolled(self.down):
            for j in unrolled(self.across):
                yield sums + 4 * (self.across * i + j), fragments.rows + 4 * i, fragments.weights + 2 * j

    def _accumulate(self, fragments: _Fragments) -> None:
        for operands in self._blocks(self.accumulators, fragments):
            matrix.multiply_halves(*operands)


class MmaMultiplier(_TensorCores):
    """Fragments are double-buffered: each k-step is loaded while the one before is multiplied.

    So an iteration's last step is multiplied after the next barrier. Before the first iteration, that step is zeros.
    """

    def __init__(self, tile: Tile, thread: Index, run: int) -> None:
        super().__init__(tile, thread, run)
        self._even, self._odd = self._fragments(), self._fragments()

    def begin(self, rows: Pointer, weights: Pointer) -> None:
        self._load(self._even, rows, weights, 0)
        self._end_iteration()

    def multiply(self, rows: Pointer, weights: Pointer) -> None:
        for pair in unrolled(self.steps // 2):
            for _ in tir.when(pair > 0):
                self._load(self._even, rows, weights, 2 * pair)
                self._accumulate(self._odd)
            self._load(self._odd, rows, weights, 2 * pair + 1)
            self._accumulate(self._even)

    def finish(self) -> None:
        self._end_iteration()

    def _end_iteration(self) -> None:
        self._accumulate(self._odd)


class Tf32Multiplier(MmaMultiplier):
    """Keeps float32's accuracy and range, at the cost of two instructions for each product.

    Each number is split into its TF32 part and a rest. One `mma` multiplies the TF32 parts. Another, in bfloat16,
    multiplies each rest by the other factor. Tensor cores round their sums toward zero, which would add up over a
    long depth, so they sum one iteration only, and ordinary additions keep the total.
    """

    def __init__(self, tile: Tile, thread: Index, run: int) -> None:
        super().__init__(tile, thread, run)
        self._partial = zeros(tile.accumulators)

    def _accumulate(self, fragments: _Fragments) -> None:
        leading, corrections = self._fragments(), self._fragments()
        for at in unrolled(4 * self.down):
            matrix.split_left(leading.rows + at, corrections.rows + at, fragments.rows + at)
        for at in unrolled(2 * self.across):
            matrix.split_right(leading.weights + at, corrections.weights + at, fragments.weights + at)
        for operands in self._blocks(self._partial, corrections):
            matrix.multiply_bfloat16(*operands)
        for operands in self._blocks(self._partial, leading):
            matrix.multiply_tf32(*operands)

    def _end_iteration(self) -> None:
        super()._end_iteration()
        accumulate(self.accumulators, self._partial, self.tile.accumulators)
        clear(self._partial, self.tile.accumulators)


class WgmmaMultiplier(_TensorCores):
    """Only sm_90 has `wgmma`. Compiled for a later GPU, the same kernel uses `mma`."""

    def __init__(self, tile: Tile, thread: Index, run: int) -> None:
        super().__init__(tile, thread, run)
        first_row = tir.quotient(self.warp_down, _WARPGROUP) * _WARPGROUP * 16
        self._first_chunks = [tir.let(uniform(line * tile.chunks)) for line in (first_row, self.first_column)]

    def publish(self) -> None:
        matrix.publish_to_warpgroups()

    def begin(self, rows: Pointer, weights: Pointer) -> None:
        chunks, (own_rows, own_weights) = self.tile.chunks, self._first_chunks
        a, b = tir.let(matrix.descriptor(rows) + own_rows), tir.let(matrix.descriptor(weights) + own_weights)
        matrix.open_warpgroup_batch(self.accumulators, self.tile.accumulators)
        for step in unrolled(self.steps):
            for i in unrolled(self.down):
                sums, block = self.accumulators + 4 * self.across * i, a + i * self.row_spacing * chunks
                matrix.start_warpgroup_product(sums, block + 2 * step, b + 2 * step, "f16", 8 * self.across, chunks)
        matrix.close_warpgroup_batch()

    def multiply(self, rows: Pointer, weights: Pointer) -> None:
        matrix.await_warpgroup(self.accumulators, self.tile.accumulators)
        for _ in tir.when(matrix.lacks_wgmma() > 0):
            for step in unrolled(self.steps):
                self._load(fragments := self._fragments(), rows, weights, step)
                self._accumulate(fragments)


class WgmmaTf32Multiplier(WgmmaMultiplier):
    """Multiplies as Tf32Multiplier does. Rows are split in registers, and weights ahead of time."""

    def __init__(self, tile: Tile, thread: Index, run: int) -> None:
        super().__init__(tile, thread, run)
        self._partial = zeros(tile.accumulators)
        self._leading, self._corrections = (Pointer.local(4 * self.down * self.steps, "uint32") for _ in range(2))

    def packed(self, weights: np.ndarray) -> np.ndarray:
        return np.stack(matrix.split_weights(super().packed(weights)), axis=1)

    def begin(self, rows: Pointer, weights: Pointer) -> None:
        for step in unrolled(self.steps):
            self._load_rows(self._leading + 4 * self.down * step, rows, step)
        for at in unrolled(4 * self.down * self.steps):
            matrix.split_left(self._leading + at, self._corrections + at, self._leading + at)
        for dtype, a, b in self._products(weights):
            first = tir.let(matrix.descriptor(b) + self._first_chunks[1])
            matrix.open_warpgroup_batch(self._partial, self.tile.accumulators)
            for step in range(self.steps):
                for i in unrolled(self.down):
                    operands = self._partial + 4 * self.across * i, a + 4 * (self.down * step + i), first + 2 * step
                    matrix.start_warpgroup_product(
                        *operands, dtype, 8 * self.across, self.tile.chunks, adds=step > 0 or dtype == "tf32"
                    )
        matrix.close_warpgroup_batch()

    def multiply(self, rows: Pointer, weights: Pointer) -> None:
        matrix.await_warpgroup(self._partial, self.tile.accumulators)
        for _ in tir.when(matrix.lacks_wgmma() > 0):
            clear(self._partial, self.tile.accumulators)
            for dtype, a, b in self._products(weights):
                for step in unrolled(self.steps):
                    fragments = _Fragments(a + 4 * self.down * step, Pointer.local(2 * self.across, "uint32"))
                    self._load_weights(fragments.weights, b, step)
                    for operands in self._blocks(self._partial, fragments):
                        (matrix.multiply_tf32 if dtype == "tf32" else matrix.multiply_bfloat16)(*operands)
        accumulate(self.accumulators, self._partial, self.tile.accumulators)

    def _products(self, weights: Pointer) -> list[tuple[str, Pointer, Pointer]]:
        """The corrections come first, while the sums are still small and lose nothing by rounding."""
        corrections = weights + self.tile.columns * self.tile.depth
        return [("bf16", self._corrections, corrections), ("tf32", self._leading, weights)]
