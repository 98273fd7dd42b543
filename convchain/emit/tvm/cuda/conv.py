"""Convolution as a matrix product whose rows are gathered from the input as they are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor
from convchain.emit.tvm.cuda import instructions, main_loop
from convchain.emit.tvm.cuda.epilogue import VectorEpilogue
from convchain.emit.tvm.cuda.fetching import RowFetcher, WeightFetcher
from convchain.emit.tvm.cuda.kernel import (
    Context,
    CudaKernel,
    Vectors,
    Writer,
    unrolled,
    zeros,
)
from convchain.emit.tvm.cuda.main_loop import FLOATS
from convchain.emit.tvm.cuda.multipliers import Multiplier, ScalarMultiplier
from convchain.emit.tvm.cuda.tensor_cores import MmaMultiplier, Tf32Multiplier, WgmmaMultiplier, WgmmaTf32Multiplier
from convchain.emit.tvm.cuda.tiles import Product, Tile, Unit
from convchain.emit.tvm.planning.views import View, merged
from convchain.ir import ops
from convchain.ir.dims import Shape, ceil_div, static, substitute, volume

_LOADS_TOGETHER = 8  # of the epilogue's operands, before any result is stored
_MULTIPLIERS: dict[Unit, Callable[[Tile, Index, int], Multiplier]] = {
    Unit.FMA: ScalarMultiplier,
    Unit.MMA: MmaMultiplier,
    Unit.TF32: Tf32Multiplier,
    Unit.WGMMA: WgmmaMultiplier,
    Unit.WGMMA_TF32: WgmmaTf32Multiplier,
}

# Takes a row, a group and a column, and gives what to call with the run of sums there.
type _Begin = Callable[[Index, Index, Index], Callable[[Pointer], None]]


@dataclass(frozen=True)
class ConvLayer:
    conv: ops.Conv
    x: View  # channels last

    @property
    def pixels(self) -> Shape:
        return self.x.shape[0], *self.conv.window.output_size(self.x.shape[1:-1])

    def product(self, context: Context) -> Product:
        conv, channels = self.conv, self.conv.weight.shape[1]
        rows = substitute(volume(self.pixels), context.typical_sizes)
        run = math.gcd(context.widest(self.x), channels)
        taps = conv.window.taps
        return Product(conv.groups, rows, conv.filters // conv.groups, channels * taps, self.x.dtype, run, taps)

    def room_for_sums(self, splits: int) -> View:
        """[splits, rows, groups, columns], with whole vectors of columns."""
        columns = ceil_div(self.conv.filters // self.conv.groups, FLOATS) * FLOATS
        return View.dense((splits, volume(self.pixels), self.conv.groups, columns), "float32")


def kernels(layer: ConvLayer, tile: Tile) -> list[Writer]:
    if tile.splits == 1:
        return [partial(multiply, layer=layer, tile=tile)]
    sums = layer.room_for_sums(tile.splits)
    return [partial(multiply, layer=layer, tile=tile, sums=sums), partial(_add_splits, conv=layer.conv, sums=sums)]


def multiply(kernel: CudaKernel, layer: ConvLayer, tile: Tile, sums: View | None = None) -> None:
    """Finishes the step, or with `sums` leaves them there for another kernel."""
    block = _Block(kernel, layer, tile, 2 * FLOATS if (sums or kernel.step.out).dtype == "float16" else FLOATS)
    run = block.multiplier.run
    if sums:
        target = Vectors(kernel, sums, run)
        block.finish(lambda *place: partial(target.write, [block.split, *place]), loads=0)
    else:
        loads = sum(run // kernel.context.widest(view.channels_last(), run) for view in kernel.step.operands)
        block.finish(_results(kernel, layer.conv, run), loads)


class _Block:
    """Works out one tile, and leaves it in its multiplier's accumulators."""

    def __init__(self, kernel: CudaKernel, layer: ConvLayer, tile: Tile, run: int) -> None:
        """`run` results fill a vector."""
        self.kernel, self.tile, self.product = kernel, tile, layer.product(kernel.context)
        product, rows = self.product, volume(layer.pixels)
        down, across = ceil_div(rows, tile.rows), ceil_div(product.columns, tile.columns)
        kernel.blocks, kernel.threads = product.groups * tile.splits * down * across, tile.threads
        kernel.resident_blocks, kernel.method = tile.resident, f" {tile}"

        # Blocks that run together share the larger operand, so that it is read from memory only once.
        if product.columns * product.taps > product.rows:
            extents = [product.groups, tile.splits, across, kernel.dim(down)]
            self.group, self.split, column, row = tir.unravel(kernel.block, extents)
        else:
            extents = [product.groups, kernel.dim(down), tile.splits, across]
            self.group, row, self.split, column = tir.unravel(kernel.block, extents)
        self.first_row, self.first_column = tir.let(row * tile.rows), tir.let(column * tile.columns)
        self.last_row = kernel.dim(rows - 1)

        self.multiplier = _MULTIPLIERS[tile.unit](tile, kernel.thread, run)
        self._start_from(layer.conv.bias)

        first = tir.let(self.split * tile.iterations(product))
        images = self._constant(self.multiplier.packed(_by_iteration(layer.conv, tile)))
        image = (self.group * across + column) * ceil_div(product.depth, tile.depth) + first
        weight_fetcher = WeightFetcher(kernel, tile, images + image * tile.weight_lines * tile.depth)

        x = kernel.tensor(layer.x)
        x = Tensor(x.pointer + self.group * layer.conv.weight.shape[1] * x.strides[-1], x.shape, x.strides)
        row_fetcher = RowFetcher(kernel, tile, product, x, layer.conv.window)
        row_fetcher.aim(self.first_row, self.last_row, [kernel.dim(extent) for extent in layer.pixels])
        main_loop.run(kernel, product, self.multiplier, row_fetcher, weight_fetcher, first)

    def _start_from(self, bias: np.ndarray) -> None:
        """The accumulators of the first split and slice start at the bias, and the others at a row of zeros."""
        multiplier, groups = self.multiplier, self.product.groups
        table = np.zeros((groups + 1, ceil_div(self.product.columns, self.tile.columns) * self.tile.columns), "float32")
        table[:groups, : self.product.columns] = bias.reshape(groups, -1)
        biases = Vectors.of_table(self.kernel, table, multiplier.run)
        line = tir.select(self.split + multiplier.slice < 1, tir.index(self.group), tir.index(groups))
        for run in unrolled(multiplier.runs):
            values = biases.read([line, self.first_column + multiplier.column(run)])
            for row in unrolled(multiplier.rows):
                multiplier.set_run(row, run, values)

    def _constant(self, weights: np.ndarray) -> Pointer:
        """Blocks that start while the kernel before still runs bring the weights into the cache meanwhile."""
        kernel, first = self.kernel, self.kernel.constant(weights)
        if kernel.gpu.overlaps_kernels and weights.nbytes < kernel.gpu.cache / 2:
            sharers = min(self.tile.blocks(self.product), kernel.gpu.multiprocessors)
            share = ceil_div(weights.size, sharers * self.tile.depth) * self.tile.depth
            for _ in tir.when(tir.both(kernel.thread < 1, kernel.block < ceil_div(weights.size, share))):
                start = tir.let(kernel.block * share)
                instructions.prefetch(first + start, tir.smaller(share, weights.size - start) * weights.itemsize)
        return first

    def finish(self, begin: _Begin, loads: int) -> None:
        """Hands each run of sums on, straight from its registers. `begin` issues so many loads."""
        multiplier, columns = self.multiplier, self.product.columns
        count, last_column = multiplier.rows * multiplier.runs, (columns - 1) // multiplier.run * multiplier.run
        together = math.gcd(count, max(_LOADS_TOGETHER // loads, 1)) if loads else 1
        fills_tiles = columns % self.tile.columns == 0

        def begun(number: Index) -> Callable[[], None]:
            own_row, run = tir.unravel(number, [multiplier.rows, multiplier.runs])
            row = tir.let(self.first_row + multiplier.row(own_row))
            column = tir.let(self.first_column + multiplier.column(run))
            # Beyond the edge, operands are loaded from the nearest place inside, and nothing is stored.
            nearest = column if fills_tiles else tir.let(tir.smaller(column, last_column))
            finish = begin(tir.let(tir.smaller(row, self.last_row)), self.group, nearest)

            def end() -> None:
                for _ in tir.when(tir.both(row <= self.last_row, fills_tiles or column <= last_column)):
                    finish(multiplier.get_run(own_row, run))

            return end

        for _ in tir.when(multiplier.slice < 1):
            for batch in unrolled(count // together):
                for end in [begun(batch * together + member) for member in range(together)]:
                    end()


def _results(kernel: CudaKernel, conv: ops.Conv, run: int) -> _Begin:
    """Hands runs of sums to the epilogue."""
    views = merged([view.channels_last() for view in kernel.step.results], conv.window.rank + 1)
    pixels = [kernel.dim(extent) for extent in views[0].shape[:-1]]
    epilogue = VectorEpilogue(kernel, [_by_group(view, conv) for view in views], run)
    return lambda row, group, column: epilogue.begin([*tir.unravel(row, pixels), group, column])


def _add_splits(kernel: CudaKernel, conv: ops.Conv, sums: View) -> None:
    kernel.method = " sums"
    source, begin = kernel.tensor(sums), _results(kernel, conv, FLOATS)
    (splits,), (*others, columns) = static(sums.shape[:1]), sums.shape[1:]
    for row, group, run in kernel.each([*others, columns // FLOATS]):
        finish, total = begin(row, group, run * FLOATS), zeros(FLOATS)
        main_loop.add_vectors(total, source.at([0, row, group, run * FLOATS]), splits, source.strides[0])
        finish(total)


def _by_group(view: View, conv: ops.Conv) -> View:
    columns, step = conv.filters // conv.groups, view.strides[-1]
    shape, strides = (*view.shape[:-1], conv.groups, columns), (*view.strides[:-1], columns * step, step)
    return View(view.buffer, shape, strides, view.offset)


def _by_iteration(conv: ops.Conv, tile: Tile) -> np.ndarray:
    """[iterations, columns, depth] for each group and column of tiles in turn, with zeros to fill the last of each."""
    matrices = np.moveaxis(conv.weight, 1, -1).reshape(conv.groups, conv.filters // conv.groups, -1)
    _, columns, depth = matrices.shape
    if columns % tile.columns or depth % tile.depth:
        matrices = np.pad(matrices, [(0, 0), (0, -columns % tile.columns), (0, -depth % tile.depth)])
    panels = matrices.reshape(-1, tile.columns, matrices.shape[2] // tile.depth, tile.depth)
    return panels.swapaxes(1, 2).reshape(-1, tile.columns, tile.depth)
