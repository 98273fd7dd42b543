"""Convolution as a matrix product whose rows are gathered from the input as they are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from convchain.emit.tvm import tir
from convchain.emit.tvm.cuda import instructions
from convchain.emit.tvm.cuda.epilogue import VectorEpilogue
from convchain.emit.tvm.cuda.fetching import RowFetcher, WeightFetcher
from convchain.emit.tvm.cuda.kernel import Context, CudaKernel, Vectors, Writer, rolled, unrolled
from convchain.emit.tvm.cuda.multipliers import Multiplier, ScalarMultiplier, TensorMultiplier, sum_offset
from convchain.emit.tvm.cuda.tiles import Product, Tile
from convchain.emit.tvm.tir import Index, Pointer, Tensor
from convchain.emit.tvm.views import View, merged
from convchain.ir import ops
from convchain.ir.dims import Shape, ceil_div, static, substitute, volume

RUN = 4  # sums that a thread finishes together
_ROWS_TOGETHER = 4  # for which it loads operands before it stores any result


@dataclass(frozen=True)
class Layer:
    conv: ops.Conv
    x: View  # channels last

    @property
    def pixels(self) -> Shape:
        return self.x.shape[0], *self.conv.window.output_size(self.x.shape[1:-1])

    def product(self, context: Context) -> Product:
        conv, channels = self.conv, self.conv.weight.shape[1]
        rows = substitute(volume(self.pixels), context.typical_sizes)
        run = math.gcd(context.widest(self.x), channels)
        return Product(conv.groups, rows, conv.filters // conv.groups, channels * conv.window.taps, self.x.dtype, run)

    def room_for_sums(self, splits: int) -> View:
        """[splits, rows, groups, columns], with whole runs of columns."""
        columns = ceil_div(self.conv.filters // self.conv.groups, RUN) * RUN
        return View.dense((splits, volume(self.pixels), self.conv.groups, columns), "float32")


def kernels(layer: Layer, tile: Tile) -> list[Writer]:
    if tile.splits == 1:
        return [partial(multiply, layer=layer, tile=tile)]
    sums = layer.room_for_sums(tile.splits)
    return [partial(multiply, layer=layer, tile=tile, sums=sums), partial(_add_splits, conv=layer.conv, sums=sums)]


def multiply(kernel: CudaKernel, layer: Layer, tile: Tile, sums: View | None = None) -> None:
    """Finishes the step, or with `sums` leaves them there for another kernel."""
    block = _Block(kernel, layer, tile)
    if sums:
        target = Vectors(kernel, sums, RUN)
        block.finish(lambda *place: partial(target.write, [block.split, *place]))
    else:
        block.finish(_Results(kernel, layer.conv).begin)


class _Block:
    def __init__(self, kernel: CudaKernel, layer: Layer, tile: Tile) -> None:
        self.kernel, self.tile, self.product = kernel, tile, layer.product(kernel.context)
        product, rows = self.product, volume(layer.pixels)
        down, (across,) = ceil_div(rows, tile.rows), static([ceil_div(product.columns, tile.columns)])
        kernel.blocks, kernel.threads = product.groups * tile.splits * down * across, tile.threads
        kernel.resident_blocks, kernel.method = tile.resident, f" {tile}"

        # Blocks that run together share the larger operand, so that it is read from memory only once.
        if product.columns * layer.conv.window.taps > product.rows:
            extents = [product.groups, tile.splits, across, kernel.dim(down)]
            self.group, self.split, column, row = tir.unravel(kernel.block, extents)
        else:
            extents = [product.groups, kernel.dim(down), tile.splits, across]
            self.group, row, self.split, column = tir.unravel(kernel.block, extents)
        self.first_row, self.first_column = tir.let(row * tile.rows), tir.let(column * tile.columns)
        self.last_row = kernel.dim(rows - 1)

        kind = TensorMultiplier if tile.on_tensor_cores else ScalarMultiplier
        self.all_turns = math.ceil(product.depth / tile.depth)
        panel = self.all_turns * tile.depth * tile.columns
        weights = kernel.constant(_packed(layer.conv, tile, kind)) + (self.group * across + column) * panel
        x = kernel.tensor(layer.x)
        x = Tensor(x.pointer + self.group * layer.conv.weight.shape[1] * x.strides[-1], x.shape, x.strides)
        pixels = [kernel.dim(extent) for extent in layer.pixels]
        self.rows = RowFetcher(kernel, tile, product, x, layer.conv.window, pixels)
        self.rows.aim(self.first_row, self.last_row)
        self.weights = WeightFetcher(kernel, tile, weights)
        self._multiply(kind(tile, kernel.thread))

    def _multiply(self, multiplier: Multiplier) -> None:
        """Leaves the sums in shared memory, from where threads can take them in the order that suits the output."""
        tile, is_asynchronous = self.tile, self.kernel.gpu.copies_asynchronously
        most = tile.turns(self.product.depth)
        first = tir.let(self.split * most)
        turns = most if most * tile.splits == self.all_turns else tir.let(tir.smaller(most, self.all_turns - first))
        stage_size, ahead = (tile.rows + tile.columns) * tile.depth, tile.stages - 1
        memory = self.kernel.shared(min(tile.stages, most) * stage_size, self.product.dtype)

        def stage(turn: Index) -> tuple[Pointer, Pointer]:
            rows = memory + tir.let(tir.unravel(turn, [most, tile.stages])[1] * stage_size)
            return rows, rows + tile.rows * tile.depth

        def fetch(turn: Index, meanwhile: Callable[[], None]) -> None:
            rows, weights = stage(turn)
            for _ in tir.when(turn < turns):
                self.rows.start(tir.let(first + turn), rows)
                self.weights.start(tir.let(first + turn), weights)
            if is_asynchronous:
                instructions.close_batch_of_copies()  # even an empty one, to keep the count
            meanwhile()
            for _ in tir.when(turn < turns):
                self.rows.finish(rows)
                self.weights.finish(weights)

        for turn in rolled(ahead):
            fetch(turn, lambda: None)
        for turn in rolled(turns):
            if is_asynchronous:
                instructions.await_copies(ahead - 1)
            instructions.barrier()  # this turn has arrived, and all are done with the stage of the one before
            fetch(turn + ahead, partial(multiplier.multiply, *stage(turn)))
        instructions.barrier()
        self.sums = self.kernel.shared(tile.slices * tile.rows * tile.columns, "float32", reuse=True)
        multiplier.store(self.sums)
        instructions.barrier()

    def finish(self, begin: Callable[[Index, Index, Index], Callable[[Pointer], None]]) -> None:
        """`begin` takes a row, a group and a column, and gives what to call with the run of sums there."""
        tile, spacing = self.tile, self.tile.threads * RUN // self.tile.columns
        own_row, run = tir.unravel(self.kernel.thread, [spacing, tile.columns // RUN])
        column = tir.let(self.first_column + run * RUN)
        together = min(_ROWS_TOGETHER, tile.rows // spacing)
        for _ in tir.when(column < self.product.columns):
            for turn in rolled(tile.rows // spacing // together):
                rows = [tir.let(own_row + (turn * together + number) * spacing) for number in range(together)]
                places = [tir.let(tir.smaller(self.first_row + row, self.last_row)) for row in rows]
                for row, finish in zip(rows, [begin(place, self.group, column) for place in places], strict=True):
                    for _ in tir.when(self.first_row + row <= self.last_row):
                        first = self.sums + sum_offset(tile, row, run * RUN)
                        finish(_total(first, tile.slices, tile.rows * tile.columns))


class _Results:
    """Adds the bias to a run of sums, and hands it to the epilogue."""

    def __init__(self, kernel: CudaKernel, conv: ops.Conv) -> None:
        views = merged([view.channels_last() for view in kernel.step.results], conv.window.rank + 1)
        self._pixels = [kernel.dim(extent) for extent in views[0].shape[:-1]]
        self._epilogue = VectorEpilogue(kernel, [_by_group(view, conv) for view in views], RUN)
        self._bias = Vectors.of_table(kernel, conv.bias.astype("float32").reshape(conv.groups, -1), RUN)

    def begin(self, row: Index, group: Index, column: Index) -> Callable[[Pointer], None]:
        finish = self._epilogue.begin([*tir.unravel(row, self._pixels), group, column])
        bias = self._bias.read([group, column])
        return lambda sums: finish(_added(sums, bias))


def _add_splits(kernel: CudaKernel, conv: ops.Conv, sums: View) -> None:
    """In a fixed order, so that results are the same on every run."""
    kernel.method = " sums"
    source, results = kernel.tensor(sums), _Results(kernel, conv)
    (splits,), (*others, columns) = static(sums.shape[:1]), sums.shape[1:]
    for row, group, run in kernel.each([*others, columns // RUN]):
        finish = results.begin(row, group, run * RUN)
        finish(_total(source.at([0, row, group, run * RUN]), splits, source.strides[0]))


def _total(first: Pointer, count: int, spacing: Index) -> Pointer:
    total, term = Pointer.local(RUN), Pointer.local(RUN)
    instructions.load(total, first, RUN)
    for number in unrolled(count - 1):
        instructions.load(term, first + (number + 1) * spacing, RUN)
        _added(total, term)
    return total


def _added(total: Pointer, term: Pointer) -> Pointer:
    for lane in unrolled(RUN):
        (total + lane).store((total + lane).load() + (term + lane).load())
    return total


def _by_group(view: View, conv: ops.Conv) -> View:
    columns, step = conv.filters // conv.groups, view.strides[-1]
    shape, strides = (*view.shape[:-1], conv.groups, columns), (*view.strides[:-1], columns * step, step)
    return View(view.buffer, shape, strides, view.offset)


def _packed(conv: ops.Conv, tile: Tile, kind: type[Multiplier]) -> np.ndarray:
    """By group, column of tiles and turn, with zeros to fill the last of each."""
    matrices = np.moveaxis(conv.weight, 1, -1).reshape(conv.groups, conv.filters // conv.groups, -1)
    _, columns, depth = matrices.shape
    if columns % tile.columns or depth % tile.depth:
        matrices = np.pad(matrices, [(0, 0), (0, -columns % tile.columns), (0, -depth % tile.depth)])
    turns = matrices.reshape(-1, tile.columns, matrices.shape[2] // tile.depth, tile.depth)
    return kind.packed(turns.transpose(0, 2, 3, 1))
