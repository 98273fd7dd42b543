"""Brings each iteration's rows and weights into shared memory, while earlier ones are being multiplied."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import mul

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Condition, Index, Pointer, Tensor, Value
from convchain.emit.tvm.cuda import instructions
from convchain.emit.tvm.cuda.depthwise import cells_under
from convchain.emit.tvm.cuda.gpu import WARP
from convchain.emit.tvm.cuda.kernel import CudaKernel, at_byte, clear, holding, unrolled
from convchain.emit.tvm.cuda.multipliers import chunk_offset
from convchain.emit.tvm.cuda.tiles import Product, Tile
from convchain.emit.tvm.planning.prepare import is_depthwise
from convchain.ir import Node, ops
from convchain.ir.rewrites.driver import Uses
from convchain.ir.window import Window

# A row's padding mask has a bit for each tap along each padded axis, and then this one, which is always set.
_PAST_THE_END = 30


def pad_first(node: Node, uses: Uses) -> Node | None:
    """A window too large for a padding mask gets an input with the padding in it."""
    conv = node.op
    if not isinstance(conv, ops.Conv) or is_depthwise(conv) or sum(_mask_widths(conv.window)) <= _PAST_THE_END:
        return None
    padded = ops.Pad(((0, 0), (0, 0), *conv.window.pads), 0)(*node.inputs)
    return replace(conv, window=conv.window.unpadded)(padded)


def _mask_widths(window: Window) -> list[int]:
    return [taps if any(pads) else 0 for taps, pads in zip(window.kernel, window.pads, strict=True)]


class _Fetcher:
    """Each thread moves `count` chunks in an iteration: straight to shared memory if it can, or else by registers."""

    def __init__(self, tile: Tile, count: int, dtype: str, is_direct: bool, first: Index, spacing: int) -> None:
        """Its chunks lie `spacing` elements apart in a stage, from `first` on."""
        self.tile, self.count, self._distance = tile, count, spacing
        self._first_byte = tir.let(instructions.in_register(first * tile.item_size))
        self._held = None if is_direct else Pointer.local(count * tile.chunk, dtype)

    def _place(self, stage: Pointer, number: Index) -> Pointer:
        return at_byte(stage, self._first_byte) + number * self._distance

    def finish(self, stage: Pointer) -> None:
        """Stores what is still in registers."""
        if self._held:
            for number in unrolled(self.count):
                for _ in tir.when(self._has(number)):
                    chunk = self._held + number * self.tile.chunk
                    instructions.store(chunk, self._place(stage, number), self.tile.chunk)

    def _has(self, number: Index) -> Condition:
        """Whether this thread has such a chunk, where they cannot be shared out evenly."""
        return True

    def _fetch(self, stage: Pointer, number: Index, at: Index, run: int, source: Pointer, real: Condition) -> None:
        """`run` elements, from `at` on in chunk `number`. Unless `real` they are zeros, and `source` is not read."""
        if not self._held:
            instructions.start_copy(self._place(stage, number), source, real)
            return
        registers = self._held + number * self.tile.chunk + at
        if real is not True:
            clear(registers, run)
        for _ in tir.when(real):
            instructions.load(registers, source, run)


class WeightFetcher(_Fetcher):
    """Packed weights are an image of shared memory, so one running pointer reads them all."""

    def __init__(self, kernel: CudaKernel, tile: Tile, weights: Pointer) -> None:
        # A warp's chunks lie together, so that their distances fit in the instructions.
        count = tile.weight_loads
        warp, lane = tir.unravel(kernel.thread, [tile.threads // WARP, WARP])
        first = tir.let((warp * count * WARP + lane) * tile.chunk)
        is_direct = kernel.gpu.copies_asynchronously
        super().__init__(tile, count, weights.dtype, is_direct, first, WARP * tile.chunk)
        self._first = first
        self._own = instructions.held_pointer(weights + first)

    def start(self, iteration: Index, stage: Pointer, exists: Condition) -> None:
        """`iteration` counts from the first of `weights`."""
        tile = self.tile
        source = instructions.held_pointer(self._own + iteration * tile.weight_lines * tile.depth)
        for number in unrolled(self.count):
            for _ in tir.when(self._has(number)):
                self._fetch(stage, number, 0, tile.chunk, source + number * WARP * tile.chunk, exists)

    def _has(self, number: Index) -> Condition:
        size = self.tile.weight_lines * self.tile.depth
        is_even = self.count * self.tile.threads * self.tile.chunk == size
        return is_even or self._first + number * self._distance < size


class RowFetcher(_Fetcher):
    """A row is what one window sees, tap after tap. A thread fetches the same chunk of several rows.

    It works out each row's address and padding mask once. An iteration adds one offset to all, and tests one mask.
    """

    def __init__(self, kernel: CudaKernel, tile: Tile, product: Product, x: Tensor, window: Window) -> None:
        """`x` is one group's input, channels last."""
        self._spacing = tile.threads // tile.chunks
        self._row, self._chunk = tir.unravel(kernel.thread, [self._spacing, tile.chunks])
        first = tir.let(chunk_offset(tile, self._row, self._chunk))
        is_direct = kernel.gpu.copies_asynchronously and product.run == tile.chunk
        super().__init__(tile, tile.row_loads, product.dtype, is_direct, first, self._spacing * tile.depth)
        self._product, self._x, self._window = product, x, window
        self._channels = product.depth // window.taps
        self._rows: list[tuple[Pointer, Value]] = []

    def aim(self, first_row: Index, last_row: Index, pixels: Sequence[Index]) -> None:
        """`pixels` is the batch and the size of the output. Rows past the last repeat it."""
        for number in range(self.count):
            row = tir.let(tir.smaller(first_row + self._row + number * self._spacing, last_row))
            batch, *place = tir.unravel(row, pixels)
            cells = cells_under(self._window, place, [0] * len(place))
            channel = self._chunk * self.tile.chunk if self._is_within_one_tap else 0
            first_tap = instructions.held_pointer(self._x.at([batch, *cells, channel]))
            self._rows.append((first_tap, self._padding_mask(cells)))

    def start(self, iteration: Index, stage: Pointer, exists: Condition) -> None:
        """`iteration` counts from the start of the whole depth."""
        tile, window, depth, run = self.tile, self._window, self._product.depth, self._product.run
        for part in unrolled(tile.chunk // run):
            # A position counts whole iterations if they lie within one tap, and else single elements.
            if self._is_within_one_tap:
                position, unit, is_inside, at = iteration, tile.depth, exists, part * run
            else:
                position = tir.let(iteration * tile.depth + self._chunk * tile.chunk + part * run)
                unit, is_inside, at = 1, tir.both(exists, depth % tile.depth == 0 or position < depth), 0
            steps = [*window.dilations, unit]
            extents = [*window.kernel, self._channels // unit]
            strides = list(map(mul, steps, self._x.strides[1:], strict=True))
            *tap, _ = tir.unravel(position, extents)
            offset = tir.let(_offset(position, extents, strides) + at * self._x.strides[-1])
            if window.is_padded:
                bits = sum(_bit(self._first_bit(axis)) << tap[axis] for axis in self._padded_axes)
                bits = tir.let(tir.select(is_inside, bits, _bit(_PAST_THE_END)))
            for number, (row, mask) in enumerate(self._rows):
                real = tirx.EQ(mask & bits, 0) if window.is_padded else is_inside
                self._fetch(stage, number, part * run, run, row + offset, real)

    @property
    def _is_within_one_tap(self) -> bool:
        """Whether each iteration is. All threads then add the same offset."""
        return self._channels % self.tile.depth == 0

    @property
    def _padded_axes(self) -> list[int]:
        return [axis for axis, width in enumerate(_mask_widths(self._window)) if width]

    def _first_bit(self, axis: int) -> int:
        return sum(_mask_widths(self._window)[:axis])

    def _padding_mask(self, cells: Sequence[Index]) -> Value:
        """For the window whose first tap lies on `cells`."""
        mask = holding(_bit(_PAST_THE_END))
        for axis in self._padded_axes:
            for step in unrolled(self._window.kernel[axis]):
                is_real = tir.within(cells[axis] + step * self._window.dilations[axis], self._x.shape[1 + axis])
                mask.store(mask.load() | tir.select(is_real, tir.index(0), _bit(self._first_bit(axis) + step)))
        return tir.let(instructions.in_register(mask.load()))


def _offset(position: Index, extents: Sequence[int], strides: Sequence[Index]) -> Index:
    """`dot(unravel(position, extents), strides)` without remainders. Axes that follow on in memory cost nothing."""
    offset = position * strides[-1]
    for axis in reversed(range(len(extents) - 1)):
        position = tir.let(tir.quotient(position, extents[axis + 1]))
        if math.prod(extents[: axis + 1]) > 1:
            offset += position * (strides[axis] - extents[axis + 1] * strides[axis + 1])
    return offset


def _bit(number: Index) -> Value:
    return tir.index(1) << number
