"""Brings each turn's rows and weights into shared memory, while the turn before is being multiplied."""

from collections.abc import Callable, Sequence

from convchain.emit.tvm import tir
from convchain.emit.tvm.cuda import instructions
from convchain.emit.tvm.cuda.kernel import CudaKernel, pinned, unrolled
from convchain.emit.tvm.cuda.multipliers import chunk_offset
from convchain.emit.tvm.cuda.sliding import cells_under, is_real
from convchain.emit.tvm.cuda.tiles import Product, Tile
from convchain.emit.tvm.tir import Condition, Index, Pointer, Tensor
from convchain.ir.window import Window


class _Fetcher:
    """Each thread moves `count` chunks in a turn: straight to shared memory if it can, or else by way of registers."""

    def __init__(self, tile: Tile, count: int, dtype: str, is_direct: bool, place: Callable[[Index], Index]) -> None:
        self.tile, self.count, self._place = tile, count, place
        self._held = None if is_direct else Pointer.local(count * tile.chunk, dtype)

    def finish(self, stage: Pointer) -> None:
        if self._held:
            for number in unrolled(self.count):
                instructions.store(self._held + number * self.tile.chunk, stage + self._place(number), self.tile.chunk)

    def _fetch(self, stage: Pointer, number: Index, at: Index, run: int, source: Pointer, real: Condition) -> None:
        """`run` elements, from `at` on in chunk `number`. They are zeros unless `real`."""
        if not self._held:
            # The address of padding is never read, but should still be one that may be.
            safe = Pointer(source.buffer, source.dtype, tir.select(real, tir.index(source.offset), tir.index(0)))
            instructions.start_copy(stage + self._place(number), safe, real)
            return
        registers = self._held + number * self.tile.chunk + at
        if real is not True:
            for lane in unrolled(run):
                (registers + lane).store(0)
        for _ in tir.when(real):
            instructions.load(registers, source, run)


class WeightFetcher(_Fetcher):
    """Packed weights are an image of shared memory."""

    def __init__(self, kernel: CudaKernel, tile: Tile, weights: Pointer) -> None:
        def place(number: Index) -> Index:
            return (number * tile.threads + kernel.thread) * tile.chunk

        count = tile.columns * tile.chunks // tile.threads
        super().__init__(tile, count, weights.dtype, kernel.gpu.copies_asynchronously, place)
        self._weights = pinned(weights)

    def start(self, turn: Index, stage: Pointer) -> None:
        source = pinned(self._weights + turn * self.tile.columns * self.tile.depth)
        for number in unrolled(self.count):
            self._fetch(stage, number, 0, self.tile.chunk, source + self._place(number), True)


class RowFetcher(_Fetcher):
    """A row is what one window sees, tap after tap. A thread fetches the same chunk of several rows."""

    def __init__(
        self, kernel: CudaKernel, tile: Tile, product: Product, x: Tensor, window: Window, pixels: Sequence[Index]
    ) -> None:
        """`x` is one group's input, channels last. `pixels` is the batch and the size of the output."""
        self._spacing = tile.threads // tile.chunks
        self._row, self._chunk = tir.unravel(kernel.thread, [self._spacing, tile.chunks])
        first = tir.let(chunk_offset(tile, self._row, self._chunk))
        is_direct = kernel.gpu.copies_asynchronously and product.run == tile.chunk
        count = tile.rows // self._spacing
        super().__init__(tile, count, product.dtype, is_direct, lambda n: first + n * self._spacing * tile.depth)
        self._product, self._x, self._window, self._pixels = product, x, window, pixels
        # For each row, the offset and the cells of its first tap.
        self._offsets, *self._cells = (Pointer.local(count, "int32") for _ in range(1 + window.rank))

    def aim(self, first_row: Index, last_row: Index) -> None:
        """Rows past the last repeat it."""
        for number in unrolled(self.count):
            row = tir.let(tir.smaller(first_row + self._row + number * self._spacing, last_row))
            batch, *place = tir.unravel(row, self._pixels)
            cells = cells_under(self._window, place, [0] * len(place))
            (self._offsets + number).store(tir.index(tir.dot([batch, *cells], self._x.strides[:-1])))
            for registers, cell in zip(self._cells, cells, strict=True):
                (registers + number).store(tir.index(cell))

    def start(self, turn: Index, stage: Pointer) -> None:
        tile, window, x, run = self.tile, self._window, self._x, self._product.run
        channels = self._product.depth // window.taps
        for part in unrolled(tile.chunk // run):
            within = self._chunk * tile.chunk + part * run
            if channels % tile.depth == 0:  # the whole block is then in one tap, and can work that out once
                *tap, block = tir.unravel(turn, [*window.kernel, channels // tile.depth])
                channel = block * tile.depth + within
            else:
                *tap, channel = tir.unravel(tir.let(turn * tile.depth + within), [*window.kernel, channels])
            has_depth = self._product.depth % tile.depth == 0 or turn * tile.depth + within < self._product.depth
            moves = [tir.let(step * dilation) for step, dilation in zip(tap, window.dilations, strict=True)]
            source = pinned(x.at([0, *moves, channel]))
            for number in unrolled(self.count):
                cells = [(first + number).load() + move for first, move in zip(self._cells, moves, strict=True)]
                real = tir.let(tir.both(has_depth, is_real(window, cells, x.shape[1:-1])))
                self._fetch(stage, number, part * run, run, source + (self._offsets + number).load(), real)
