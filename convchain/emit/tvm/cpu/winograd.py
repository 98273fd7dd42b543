"""Winograd convolution in two dimensions. Transforms, products and epilogue share one pass, in cache.

The output is cut into patches. For a block of patches a thread transforms the input, then for each panel of
filters it runs one matrix product for each point of a patch, and transforms the results back.
Only the products may be in integers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.codegen.winograd_transforms import Algorithm, transformed
from convchain.emit.tvm.cpu import quantising
from convchain.emit.tvm.cpu.blocks import Block, Blocking, Blocks
from convchain.emit.tvm.cpu.dot_products import DotProduct
from convchain.emit.tvm.cpu.fusion import pool_size
from convchain.emit.tvm.cpu.gemm import Accumulators, Prefetcher, in_panels
from convchain.emit.tvm.cpu.kernel import CpuKernel, prefetch
from convchain.emit.tvm.cpu.machine import LINE
from convchain.ir import ops
from convchain.ir.dims import ceil_div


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


def write(kernel: CpuKernel, conv: ops.Conv, method: Winograd) -> None:
    writer = _WinogradWriter(kernel, conv, method)
    tile, is_shared = method.blocking.tile, method.shares_inputs
    blocks = Blocks(kernel, method.blocking, tir.ceil_quotient(writer.patches, tile.rows), conv.groups)
    for _ in kernel.phase() if is_shared else ():
        for number, row, chunk in kernel.thread_grid([blocks.count, method.blocking.block * tile.rows, writer.chunks]):
            block = blocks[number]
            for _ in tir.when(row < block.count * tile.rows):
                writer.transform_input(block, row, chunk)
    for _ in kernel.phase():
        for block, panels in blocks.of_thread(writer.filters, whole=not is_shared):
            for row, chunk in () if is_shared else tir.grid([block.count * tile.rows, writer.chunks]):
                writer.transform_input(block, row, chunk)
            for panel, count in panels:
                writer.compute_panel(block, panel, count)


class _WinogradWriter:
    def __init__(self, kernel: CpuKernel, conv: ops.Conv, method: Winograd) -> None:
        self.conv, self.method, self.tile, self.lanes = conv, method, method.blocking.tile, kernel.machine.lanes
        self.down, self.across, self.pool = method.down, method.across, pool_size(kernel.step.group)
        self.filters, self.channels = conv.filters // conv.groups, conv.weight.shape[1]
        self.depth = method.chunk or self.channels
        self.chunks = self.channels // self.depth
        self.steps = quantising.words(self.depth, dot) if (dot := self.tile.dot) else self.depth  # of one product

        self.x = kernel.tensor(kernel.step.main_inputs[0].channels_last())
        self.epilogue = kernel.epilogue([view.channels_last() for view in kernel.step.results])
        is_large = kernel.typical(math.prod(kernel.step.out.shape)) > 2 * kernel.machine.l2
        results = zip([self.epilogue.out, *self.epilogue.operands], kernel.step.results, strict=True)
        self.prefetched = [tensor for tensor, view in results if is_large and view.strides[-1]]  # a patch ahead
        self.zeros = kernel.constant(np.zeros(self.channels, np.float32))
        self.biases = kernel.constant(np.pad(conv.bias, (0, self.lanes)))
        self.weights = kernel.constant(self._packed_weights())

        batch, _, *size = kernel.step.out.shape
        self.patch_size = self.down.outputs // self.pool[0], self.across.outputs // self.pool[1]
        grid = [batch, *(ceil_div(extent, side) for extent, side in zip(size, self.patch_size, strict=True))]
        self.grid, self.patches = [*map(kernel.dim, grid)], kernel.dim(math.prod(grid))

        rows, panel = method.blocking.block * self.tile.rows, self.tile.panel
        points = self.down.products, self.across.products
        self.scale_row = rows  # integer rows are followed by their scales
        scale_rows = ceil_div(rows, self.steps) if self.tile.dot else 0
        shape, strides = _staggered([1, self.chunks, *points], [rows + scale_rows, self.steps])
        if not method.shares_inputs:
            self.inputs = Tensor(kernel.scratch(strides[0]), shape, [0, *strides[1:]])
        else:
            blocks = ceil_div(math.prod(grid), rows) * conv.groups
            self.inputs = Tensor(kernel.shared_scratch(blocks * strides[0]), shape, strides)
        self.products = _scratch(kernel, points, [rows, panel])
        widest = max(self.across.inputs, self.across.products)
        self.half_transformed = _scratch(kernel, [self.down.products, widest], [max(self.depth, panel)])
        if dot:
            self.unquantised = _scratch(kernel, [self.across.products], [self.depth])
        if method.chunk:
            self.line_weights = _scratch(kernel, [self.across.weights], [self.depth, panel])

    def _packed_weights(self) -> np.ndarray:
        """For each panel: [channels, taps down, taps across, filters], or transformed with the channels third."""
        weights = in_panels(self.conv.weight, self.conv.groups, self.tile)
        if self.method.chunk:
            return weights
        both_axes = np.kron(self.down.g, self.across.g).astype(np.float32)
        at_points = both_axes @ np.moveaxis(weights, 2, 4).reshape(*weights.shape[:2], both_axes.shape[1], -1)
        if not self.tile.dot:
            return at_points
        groups_and_panels = at_points.reshape(-1, len(both_axes), self.channels, self.tile.panel)
        return np.stack([quantising.quantise_columns(panel, self.tile.dot) for panel in groups_and_panels])

    def _patch(self, block: Block, row: Index) -> list[Index]:
        """Rows past the last patch repeat it, so that the products never read uninitialised memory."""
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
                    self.half_transformed.store([i, j, c], value)
        for i in tir.loop(self.down.products):
            for c, count in tir.spans(self.depth, self.lanes):
                values = [self.half_transformed.load([i, j, c], count) for j in range(self.across.inputs)]
                for j, value in enumerate(transformed(self.across.b, values)):
                    if self.tile.dot:
                        self.unquantised.store([j, c], value)
                    else:
                        self.inputs.store([block.number, chunk, i, j, row, c], value)
            if self.tile.dot:
                self._quantise_line(block, i, row, self.tile.dot)

    def _quantise_line(self, block: Block, i: Index, row: Index, dot: DotProduct) -> None:
        points = range(self.across.products)
        sources = [self.unquantised.at([j, 0]) for j in points]
        targets = [self.inputs.at([block.number, 0, i, j, row, 0]) for j in points]
        for j, scale in enumerate(quantising.quantise_rows(sources, targets, self.depth, dot)):
            self.inputs.store([block.number, 0, i, j, self.scale_row, row], scale)

    def compute_panel(self, block: Block, panel: Index, count: int) -> None:
        tile = self.tile
        number = tir.let(block.group * tile.panels(self.filters) + panel)
        for chunk in tir.loop(self.chunks):
            self._multiply(block, number, count, chunk)
        for row in tir.loop(tir.smaller(block.count * tile.rows, self.patches - block.first * tile.rows)):
            self._transform_output(block, row, block.group * self.filters + panel * tile.panel, count)

    def _multiply(self, block: Block, panel: Index, count: int, chunk: Index) -> None:
        tile, points = self.tile, self.down.products * self.across.products
        slab = (quantising.column_words(self.depth, tile.dot) if tile.dot else self.depth) * tile.panel
        size = slab * (self.conv.window.taps if self.method.chunk else self.down.weights * self.across.weights)
        stored = self.weights + tir.let((panel * self.chunks + chunk) * size)
        # Plain weights are prefetched a chunk ahead, and transformed ones a point ahead.
        distance, products_meanwhile = (size, points) if self.method.chunk else (slab, 1)
        tiles, typical_tiles = block.count * products_meanwhile, self.method.blocking.block * products_meanwhile

        for i in tir.loop(self.down.products):
            if self.method.chunk:
                self._transform_weights(stored, i, count)
                line = self.line_weights.pointer, self.line_weights.strides[0]
            else:
                line = stored + tir.smaller(i, self.down.weights - 1) * (self.across.weights * slab), slab
            for j in tir.loop(self.across.products):
                weights = line[0] + tir.let(tir.smaller(j, self.across.weights - 1) * line[1])
                current, done = (
                    (stored, (i * self.across.products + j) * block.count) if self.method.chunk else (weights, 0)
                )
                prefetcher = Prefetcher.over(current + distance, distance, self.steps, tiles, typical_tiles)
                for number in tir.loop(block.count):
                    first = number * tile.rows
                    products, acc = self.products.at([i, j, first, 0]), Accumulators(tile, count)
                    for _ in tir.when(chunk > 0):
                        acc.load(products, tile.panel)
                    rows = [self.inputs.at([block.number, chunk, i, j, first + row, 0]) for row in range(tile.rows)]
                    ahead = prefetcher.after((done + number) * self.steps)
                    if tile.dot:
                        acc.add_integer_products(rows, weights, self.steps, ahead)
                        row_scales = self.inputs.at([block.number, 0, i, j, self.scale_row, first])
                        acc.store_scaled(products, tile.panel, row_scales, weights + self.steps * tile.panel)
                    else:
                        acc.add_products(rows, 1, weights, self.steps, ahead)
                        acc.store(products, tile.panel)

    def _transform_weights(self, stored: Pointer, wanted: Index, count: int) -> None:
        """Transforms one line of points, which is small enough to stay in the first-level cache."""
        (rows, columns), panel = self.conv.window.kernel, self.tile.panel
        plain = Tensor(stored, [self.depth, rows, columns, panel], [rows * columns * panel, columns * panel, panel, 1])
        for i in range(self.down.weights):
            for _ in tir.when(wanted == i):
                for c, vector in tir.grid([self.depth, ceil_div(count, self.lanes)]):
                    f = vector * self.lanes
                    taps = [[plain.load([c, row, j, f], self.lanes) for row in range(rows)] for j in range(columns)]
                    half_transformed = [next(transformed(self.down.g[i : i + 1], column)) for column in taps]
                    for j, value in enumerate(transformed(self.across.g, half_transformed)):
                        self.line_weights.store([j, c, f], value)

    def _transform_output(self, block: Block, row: Index, first_filter: Index, count: int) -> None:
        sample, *position = self._patch(block, row)
        top, left = (tir.let(at * size) for at, size in zip(position, self.patch_size, strict=True))
        _, height, width, _ = self.epilogue.out.shape
        for j in tir.loop(self.across.products):
            for f in range(0, count, self.lanes):
                values = [self.products.load([i, j, row, f], self.lanes) for i in range(self.down.products)]
                for i, value in enumerate(transformed(self.down.a, values)):
                    self.half_transformed.store([i, j, f], value)

        has_no_remainder = isinstance(width, int) and width % self.patch_size[1] == 0
        for i in tir.loop(tir.smaller(self.patch_size[0], height - top)):
            for f, lanes in tir.spans(count, self.lanes):
                bias = (self.biases + first_filter + f).load(lanes)
                for j, value in enumerate(self._output_line(i, f, lanes)):
                    for tensor in self.prefetched:
                        prefetch(tensor.at([sample, top + i, left + j + self.patch_size[1], first_filter + f]))
                    for _ in tir.when(has_no_remainder or j == 0 or left + j < width):
                        self.epilogue.finish(
                            [sample, top + i, left + j, first_filter + f], lanes, tir.let(value + bias)
                        )

    def _output_line(self, i: Index, f: Index, lanes: int) -> list[Value]:
        lines = []
        for offset in range(self.pool[0]):
            row = i * self.pool[0] + offset
            values = [self.half_transformed.load([row, j, f], lanes) for j in range(self.across.products)]
            lines.append(list(transformed(self.across.a, values)))
        pools = (
            [value for line in lines for value in line[start : start + self.pool[1]]]
            for start in range(0, self.across.outputs, self.pool[1])
        )
        return [tir.largest(pool) for pool in pools]


def _scratch(kernel: CpuKernel, outer: Sequence[int], inner: Sequence[int]) -> Tensor:
    shape, strides = _staggered(outer, inner)
    return Tensor(kernel.scratch(shape[0] * strides[0]), shape, strides)


def _staggered(outer: Sequence[int], inner: Sequence[int]) -> tuple[list[int], list[int]]:
    """Shape and strides in which each inner array takes an odd number of cache lines, to avoid conflict misses."""
    slab = (ceil_div(math.prod(inner), LINE) | 1) * LINE
    strides = [math.prod(outer[axis + 1 :]) * slab for axis in range(len(outer))]
    strides += [math.prod(inner[axis + 1 :]) for axis in range(len(inner))]
    return [*outer, *inner], strides
