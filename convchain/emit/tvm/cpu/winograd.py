"""Winograd convolution in two dimensions. Transforms, products and epilogue share one pass, in cache.

The output is cut into patches. For a block of patches a thread transforms the input, then for each panel of
filters it runs one matrix product for each point of a patch, and transforms the results back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.codegen.winograd_transforms import Algorithm, transformed
from convchain.emit.tvm.cpu.blocks import Block, Blocking, Blocks
from convchain.emit.tvm.cpu.fusion import pool_size
from convchain.emit.tvm.cpu.gemm import Lookahead, Sums, in_panels
from convchain.emit.tvm.cpu.kernel import CpuKernel, prefetch
from convchain.emit.tvm.cpu.machine import LINE
from convchain.ir import ops


@dataclass(frozen=True)
class Winograd:
    down: Algorithm
    across: Algorithm
    blocking: Blocking  # a row of its tile is a patch
    # Transformed weights are several times as large. Deep layers keep the plain ones, and transform
    # `chunk` channels of a panel at a time. None: they are stored transformed.
    chunk: int | None = None
    # Whether threads that share a block transform its inputs together, or each for itself.
    shares_inputs: bool = False

    def __str__(self) -> str:
        chunks = f", chunks of {self.chunk}" if self.chunk else ""
        phases = ", in two phases" if self.shares_inputs else ""
        return f"Winograd {self.down.outputs}x{self.across.outputs}, {self.blocking}{chunks}{phases}"


def convolve(kernel: CpuKernel, conv: ops.Conv, how: Winograd) -> None:
    layer = _Layer(kernel, conv, how)
    tile, is_shared = how.blocking.tile, how.shares_inputs
    blocks = Blocks(kernel, how.blocking, tir.ceil_quotient(layer.patches, tile.rows), conv.groups)
    for _ in kernel.phase() if is_shared else ():
        for number, row, chunk in kernel.shared_grid([blocks.count, how.blocking.block * tile.rows, layer.chunks]):
            block = blocks[number]
            for _ in tir.when(row < block.count * tile.rows):
                layer.transform_input(block, row, chunk)
    for _ in kernel.phase():
        for block, panels in blocks.shared_out(layer.filters):
            for row, chunk in () if is_shared else tir.grid([block.count * tile.rows, layer.chunks]):
                layer.transform_input(block, row, chunk)
            for panel, count in panels:
                layer.compute_panel(block, panel, count)


class _Layer:
    def __init__(self, kernel: CpuKernel, conv: ops.Conv, how: Winograd) -> None:
        self.conv, self.how, self.tile, self.lanes = conv, how, how.blocking.tile, kernel.machine.lanes
        self.down, self.across, self.pool = how.down, how.across, pool_size(kernel.step.group)
        self.filters, self.channels = conv.filters // conv.groups, conv.weight.shape[1]
        self.depth = how.chunk or self.channels
        self.chunks = self.channels // self.depth

        self.x = kernel.tensor(kernel.step.main_inputs[0].channels_last())
        self.epilogue = kernel.epilogue([view.channels_last() for view in kernel.step.results])
        is_large = kernel.typical(math.prod(kernel.step.out.shape)) > 2 * kernel.machine.l2
        results = zip([self.epilogue.out, *self.epilogue.operands], kernel.step.results, strict=True)
        self.streamed = [tensor for tensor, view in results if is_large and view.strides[-1]]  # fetched a patch ahead
        self.zeros = kernel.constant(np.zeros(self.channels, np.float32))
        self.biases = kernel.constant(np.pad(conv.bias, (0, self.lanes)))
        self.weights = kernel.constant(self._packed_weights())

        batch, _, *size = kernel.step.out.shape
        self.patch_size = self.down.outputs // self.pool[0], self.across.outputs // self.pool[1]
        grid = [batch, *((extent + side - 1) // side for extent, side in zip(size, self.patch_size, strict=True))]
        self.grid, self.patches = [*map(kernel.dim, grid)], kernel.dim(math.prod(grid))

        rows, panel = how.blocking.block * self.tile.rows, self.tile.panel
        points = self.down.products, self.across.products
        shape, strides = _spread([1, self.chunks, *points], [rows, self.depth])
        if not how.shares_inputs:
            self.inputs = Tensor(kernel.scratch(strides[0]), shape, [0, *strides[1:]])
        else:
            blocks = (math.prod(grid) + rows - 1) // rows * conv.groups
            self.inputs = Tensor(kernel.shared_scratch(blocks * strides[0]), shape, strides)
        self.products = _scratch(kernel, points, [rows, panel])
        widest = max(self.across.inputs, self.across.products)
        self.halfway = _scratch(kernel, [self.down.products, widest], [max(self.depth, panel)])
        if how.chunk:
            self.line_weights = _scratch(kernel, [self.across.weights], [self.depth, panel])

    def _packed_weights(self) -> np.ndarray:
        """For each panel: [channels, taps down, taps across, filters], or transformed with the channels third."""
        weights = in_panels(self.conv.weight, self.conv.groups, self.tile)
        if self.how.chunk:
            return weights
        both_axes = np.kron(self.down.g, self.across.g).astype(np.float32)
        return both_axes @ np.moveaxis(weights, 2, 4).reshape(*weights.shape[:2], both_axes.shape[1], -1)

    def _patch(self, block: Block, row: Index) -> list[Index]:
        """Rows past the last patch repeat it, so that the products never meet stale memory."""
        return tir.unravel(tir.let(tir.smaller(block.first * self.tile.rows + row, self.patches - 1)), self.grid)

    def transform_input(self, block: Block, row: Index, chunk: Index) -> None:
        sample, *position = self._patch(block, row)
        window, (_, height, width, _) = self.conv.window, self.x.shape
        top, left = (
            tir.let(at * (axis.outputs * stride) - pads[0])
            for at, axis, stride, pads in zip(
                position, (self.down, self.across), window.strides, window.pads, strict=True
            )
        )
        corner = self.x.at([sample, top, left, block.group * self.channels + chunk * self.depth])
        for j in tir.loop(self.across.inputs):
            column = [
                (corner + i * self.x.strides[1] + j * self.x.strides[2]).where(
                    tir.both(tir.within(top + i, height), tir.within(left + j, width)), self.zeros
                )
                for i in range(self.down.inputs)
            ]
            for c, count in tir.spans(self.depth, self.lanes):
                values = [(cell + c).load(count) for cell in column]
                for i, value in enumerate(transformed(self.down.b, values)):
                    self.halfway.store([i, j, c], value)
        for i in tir.loop(self.down.products):
            for c, count in tir.spans(self.depth, self.lanes):
                values = [self.halfway.load([i, j, c], count) for j in range(self.across.inputs)]
                for j, value in enumerate(transformed(self.across.b, values)):
                    self.inputs.store([block.number, chunk, i, j, row, c], value)

    def compute_panel(self, block: Block, panel: Index, count: int) -> None:
        tile = self.tile
        number = tir.let(block.group * tile.panels(self.filters) + panel)
        for chunk in tir.loop(self.chunks):
            self._multiply(block, number, count, chunk)
        for row in tir.loop(tir.smaller(block.count * tile.rows, self.patches - block.first * tile.rows)):
            self._transform_output(block, row, block.group * self.filters + panel * tile.panel, count)

    def _multiply(self, block: Block, panel: Index, count: int, chunk: Index) -> None:
        tile, slab, points = self.tile, self.depth * self.tile.panel, self.down.products * self.across.products
        size = slab * (self.conv.window.taps if self.how.chunk else self.down.weights * self.across.weights)
        stored = self.weights + tir.let((panel * self.chunks + chunk) * size)
        # Plain weights are fetched a chunk ahead, and transformed ones a point ahead.
        distance, sums_meanwhile = (size, points) if self.how.chunk else (slab, 1)
        tiles, typical_tiles = block.count * sums_meanwhile, self.how.blocking.block * sums_meanwhile

        for i in tir.loop(self.down.products):
            if self.how.chunk:
                self._transform_weights(stored, i, count)
                line = self.line_weights.pointer, self.line_weights.strides[0]
            else:
                line = stored + tir.smaller(i, self.down.weights - 1) * (self.across.weights * slab), slab
            for j in tir.loop(self.across.products):
                weights = line[0] + tir.let(tir.smaller(j, self.across.weights - 1) * line[1])
                current, done = (
                    (stored, (i * self.across.products + j) * block.count) if self.how.chunk else (weights, 0)
                )
                ahead = Lookahead.over(current + distance, distance, self.depth, tiles, typical_tiles)
                for number in tir.loop(block.count):
                    first = number * tile.rows
                    products, sums = self.products.at([i, j, first, 0]), Sums(tile, count)
                    for _ in tir.when(chunk > 0):
                        sums.load(products, tile.panel)
                    rows = [self.inputs.at([block.number, chunk, i, j, first + row, 0]) for row in range(tile.rows)]
                    fetched = ahead.after((done + number) * self.depth)
                    sums.add_products(rows, 1, weights, self.depth, fetched)
                    sums.store(products, tile.panel)

    def _transform_weights(self, stored: Pointer, wanted: Index, count: int) -> None:
        """One line of points, which is little enough to stay in the first-level cache."""
        (rows, columns), panel = self.conv.window.kernel, self.tile.panel
        plain = Tensor(stored, [self.depth, rows, columns, panel], [rows * columns * panel, columns * panel, panel, 1])
        for i in range(self.down.weights):
            for _ in tir.when(wanted == i):
                for c, vector in tir.grid([self.depth, -(-count // self.lanes)]):
                    f = vector * self.lanes
                    taps = [[plain.load([c, row, j, f], self.lanes) for row in range(rows)] for j in range(columns)]
                    halfway = [next(transformed(self.down.g[i : i + 1], column)) for column in taps]
                    for j, value in enumerate(transformed(self.across.g, halfway)):
                        self.line_weights.store([j, c, f], value)

    def _transform_output(self, block: Block, row: Index, first_filter: Index, count: int) -> None:
        sample, *position = self._patch(block, row)
        top, left = (tir.let(at * size) for at, size in zip(position, self.patch_size, strict=True))
        _, height, width, _ = self.epilogue.out.shape
        for j in tir.loop(self.across.products):
            for f in range(0, count, self.lanes):
                values = [self.products.load([i, j, row, f], self.lanes) for i in range(self.down.products)]
                for i, value in enumerate(transformed(self.down.a, values)):
                    self.halfway.store([i, j, f], value)

        always_whole = isinstance(width, int) and width % self.patch_size[1] == 0
        for i in tir.loop(tir.smaller(self.patch_size[0], height - top)):
            for f, lanes in tir.spans(count, self.lanes):
                bias = (self.biases + first_filter + f).load(lanes)
                for j, value in enumerate(self._output_line(i, f, lanes)):
                    for tensor in self.streamed:
                        prefetch(tensor.at([sample, top + i, left + j + self.patch_size[1], first_filter + f]))
                    for _ in tir.when(always_whole or j == 0 or left + j < width):
                        self.epilogue.finish(
                            [sample, top + i, left + j, first_filter + f], lanes, tir.let(value + bias)
                        )

    def _output_line(self, i: Index, f: Index, lanes: int) -> list[Value]:
        lines = []
        for offset in range(self.pool[0]):
            values = [self.halfway.load([i * self.pool[0] + offset, j, f], lanes) for j in range(self.across.products)]
            lines.append(list(transformed(self.across.a, values)))
        pools = (
            [value for line in lines for value in line[start : start + self.pool[1]]]
            for start in range(0, self.across.outputs, self.pool[1])
        )
        return [tir.largest(pool) for pool in pools]


def _scratch(kernel: CpuKernel, outer: Sequence[int], inner: Sequence[int]) -> Tensor:
    shape, strides = _spread(outer, inner)
    return Tensor(kernel.scratch(shape[0] * strides[0]), shape, strides)


def _spread(outer: Sequence[int], inner: Sequence[int]) -> tuple[list[int], list[int]]:
    """Each inner array takes an odd number of cache lines, so that walking the outer axes meets every cache set."""
    slab = (-(-math.prod(inner) // LINE) | 1) * LINE
    strides = [math.prod(outer[axis + 1 :]) * slab for axis in range(len(outer))]
    strides += [math.prod(inner[axis + 1 :]) for axis in range(len(inner))]
    return [*outer, *inner], strides
