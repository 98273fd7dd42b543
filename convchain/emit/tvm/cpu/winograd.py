"""Winograd convolution in two dimensions. Transforms, products and epilogue share one pass, in cache.

The output is cut into patches. For a block of patches a thread transforms the input, then for each panel of
filters it runs one matrix product for each point of a patch, and transforms the results back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convchain.emit.tvm import tir
from convchain.emit.tvm.bilinear import Algorithm, transformed
from convchain.emit.tvm.cpu.blocks import Block, Blocking, blocks
from convchain.emit.tvm.cpu.gemm import UNROLL, Sums, in_panels
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.cpu.machine import LINE
from convchain.emit.tvm.cpu.prepare import pool_size
from convchain.emit.tvm.tir import Index, Pointer, Tensor, Value
from convchain.ir import ops


@dataclass(frozen=True)
class Winograd:
    down: Algorithm
    across: Algorithm
    blocking: Blocking  # a row of its tile is a patch
    # Transformed weights are several times as large. Deep layers keep the plain ones, and transform
    # `chunk` channels of a panel at a time. None: they are stored transformed.
    chunk: int | None = None

    def __str__(self) -> str:
        chunks = f", chunks of {self.chunk}" if self.chunk else ""
        return f"Winograd {self.down.outputs}x{self.across.outputs}, {self.blocking}{chunks}"


def convolve(kernel: CpuKernel, conv: ops.Conv, how: Winograd) -> None:
    layer = _Layer(kernel, conv, how)
    tile = how.blocking.tile
    for block in blocks(kernel, how.blocking, tir.ceil_quotient(layer.patches, tile.rows), conv.groups, layer.filters):
        for row in tir.loop(block.count * tile.rows):
            layer.transform_input(block, row)
        for panel, count in block.panels(layer.filters, tile):
            number = tir.let(block.group * tile.panels(layer.filters) + panel)
            for chunk in tir.loop(layer.chunks):
                layer.multiply(block, number, count, chunk)
            for row in tir.loop(tir.smaller(block.count * tile.rows, layer.patches - block.first * tile.rows)):
                layer.transform_output(block, row, block.group * layer.filters + panel * tile.panel, count)


class _Layer:
    def __init__(self, kernel: CpuKernel, conv: ops.Conv, how: Winograd) -> None:
        self.conv, self.how, self.tile, self.lanes = conv, how, how.blocking.tile, kernel.machine.lanes
        self.down, self.across, self.pool = how.down, how.across, pool_size(conv)
        self.filters, self.channels = conv.filters // conv.groups, conv.weight.shape[1]
        self.depth = how.chunk or self.channels
        self.chunks = self.channels // self.depth

        self.x = kernel.tensor(kernel.step.main_inputs[0].channels_last())
        self.epilogue = kernel.epilogue([view.channels_last() for view in kernel.step.results])
        self.zeros = kernel.constant(np.zeros(self.channels, np.float32))
        self.biases = kernel.constant(np.pad(conv.bias, (0, self.lanes)))
        self.weights = kernel.constant(self._packed_weights())

        batch, height, width, _ = self.epilogue.out.shape
        self.patch_size = self.down.outputs // self.pool[0], self.across.outputs // self.pool[1]
        self.grid = [batch, *map(tir.let, map(tir.ceil_quotient, (height, width), self.patch_size))]
        self.patches = tir.let(math.prod(self.grid))

        rows, panel = how.blocking.block * self.tile.rows, self.tile.panel
        points = self.down.products, self.across.products
        self.inputs = _scratch(kernel, [self.chunks, *points], [rows, self.depth])
        self.products = _scratch(kernel, points, [rows, panel])
        self.halfway = _scratch(
            kernel, [self.down.products, max(self.across.inputs, points[1])], [max(self.depth, panel)]
        )
        if how.chunk:
            self.chunk_weights = _scratch(kernel, [self.down.weights, self.across.weights], [self.depth, panel])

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

    def transform_input(self, block: Block, row: Index) -> None:
        sample, *position = self._patch(block, row)
        window, (_, height, width, _) = self.conv.window, self.x.shape
        top, left = (
            tir.let(at * (axis.outputs * stride) - pads[0])
            for at, axis, stride, pads in zip(
                position, (self.down, self.across), window.strides, window.pads, strict=True
            )
        )
        for chunk in tir.loop(self.chunks):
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
                        self.inputs.store([chunk, i, j, row, c], value)

    def multiply(self, block: Block, panel: Index, count: int, chunk: Index) -> None:
        tile, lanes, slab = self.tile, self.lanes, self.depth * self.tile.panel
        if self.how.chunk:
            stored_size = slab * self.conv.window.taps
            stored = self.weights + tir.let((panel * self.chunks + chunk) * stored_size)
            self._transform_weights(stored, count)
            weights = self.chunk_weights
        else:
            shape, strides = [self.down.weights, self.across.weights], [self.across.weights * slab, slab, tile.panel, 1]
            weights = Tensor(self.weights + tir.let(panel * (math.prod(shape) * slab)), shape, strides)

        turns = self.depth // UNROLL
        for i, j in tir.grid([self.down.products, self.across.products]):
            own_weights = weights.at(
                [tir.smaller(i, self.down.weights - 1), tir.smaller(j, self.across.weights - 1), 0, 0]
            )
            for number in tir.loop(block.count):
                first = number * tile.rows
                products = self.products.at([i, j, first, 0])
                sums = Sums(tile, count, lambda *_: tir.splat(0.0, lanes))
                for _ in tir.when(chunk > 0):
                    sums.set(lambda row, column: (products + row * tile.panel + column).load(lanes))
                rows = [self.inputs.at([chunk, i, j, first + row, 0]) for row in range(tile.rows)]
                if self.how.chunk:
                    done = (i * self.across.products + j) * block.count + number
                    upcoming = stored + tir.let(stored_size + tir.smaller(done * (turns * LINE), stored_size))
                else:
                    upcoming = own_weights + tir.let(slab + tir.smaller(number * (turns * LINE), slab))
                sums.add_products(rows, 1, own_weights, self.depth, [lambda turn: upcoming + turn * LINE])
                for row, column in sums:
                    (products + row * tile.panel + column).store(sums[row, column])

    def _transform_weights(self, stored: Pointer, count: int) -> None:
        (rows, columns), panel = self.conv.window.kernel, self.tile.panel
        plain = Tensor(stored, [self.depth, rows, columns, panel], [rows * columns * panel, columns * panel, panel, 1])
        for c in tir.loop(self.depth):
            for f in tir.loop(0, count, self.lanes):
                taps = [[plain.load([c, i, j, f], self.lanes) for i in range(rows)] for j in range(columns)]
                halfway = zip(*(transformed(self.down.g, column) for column in taps), strict=True)
                for i, row in enumerate(halfway):
                    for j, value in enumerate(transformed(self.across.g, row)):
                        self.chunk_weights.store([i, j, c, f], value)

    def transform_output(self, block: Block, row: Index, first_filter: Index, count: int) -> None:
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
    """Each inner array takes an odd number of cache lines, so that walking the outer axes meets every cache set."""
    slab = (-(-math.prod(inner) // LINE) | 1) * LINE
    strides = [math.prod(outer[axis + 1 :]) * slab for axis in range(len(outer))]
    strides += [math.prod(inner[axis + 1 :]) for axis in range(len(inner))]
    return Tensor(kernel.scratch(math.prod(outer) * slab), [*outer, *inner], strides)
