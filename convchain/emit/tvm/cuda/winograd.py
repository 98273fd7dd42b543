"""Winograd's convolution in three kernels: transform patches, multiply at each point, and transform back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Pointer, Value
from convchain.emit.tvm.codegen.winograd_transforms import Algorithm, algorithm, transformed
from convchain.emit.tvm.cuda import conv, costs, tiles
from convchain.emit.tvm.cuda.conv import ConvLayer
from convchain.emit.tvm.cuda.epilogue import VectorEpilogue
from convchain.emit.tvm.cuda.gpu import MIB
from convchain.emit.tvm.cuda.kernel import Context, CudaKernel, Writer, holding, unrolled, zeros
from convchain.emit.tvm.planning.views import View
from convchain.ir import ops
from convchain.ir.dims import Shape, ceil_div, volume
from convchain.ir.window import Window

_TAPS = 3
_MAX_WEIGHT_BYTES = 48 * MIB  # for one layer, once transformed


@dataclass(frozen=True)
class Winograd:
    layer: ConvLayer
    algorithm: Algorithm

    @classmethod
    def options(cls, layer: ConvLayer) -> Iterator[Winograd]:
        """None for half precision, which would round the transformed values too coarsely."""
        window = layer.conv.window
        is_plain = window.unpadded == Window.square(_TAPS) and layer.conv.groups == 1
        for side in (2, 3, 4) if is_plain and layer.x.dtype == "float32" else ():
            option = cls(layer, algorithm(side, _TAPS))
            if layer.conv.weight.nbytes * option.points <= _MAX_WEIGHT_BYTES * window.taps:
                yield option

    @property
    def points(self) -> int:
        return self.algorithm.products**2

    @property
    def patches(self) -> Shape:
        batch, *size = self.layer.pixels
        return batch, *(ceil_div(extent, self.algorithm.outputs) for extent in size)

    def choose(self, context: Context) -> tuple[float, tiles.Tile]:
        """The expected cycles, and the tile of the products."""
        product, gpu = self.product(context), context.gpu
        cycles, tile = costs.choose(product, gpu, tiles.units(product.dtype, gpu), may_split=False)
        return cycles + costs.transforming(product, gpu), tile

    def product(self, context: Context) -> tiles.Product:
        filters, channels = self.layer.conv.weight.shape[:2]
        no_weights = np.broadcast_to(np.float32(0), (self.points * filters, channels))
        return self._products(no_weights).product(context)

    def kernels(self, tile: tiles.Tile) -> list[Writer]:
        weight, g = self.layer.conv.weight, self.algorithm.g
        at_points = np.kron(g, g).astype("float32") @ weight.reshape(-1, _TAPS**2).T
        products = self._products(at_points.reshape(-1, weight.shape[1]))
        sums = products.room_for_sums(1)
        return [
            partial(self._transform_input, out=products.x),
            partial(conv.multiply, layer=products, tile=tile, sums=sums),
            partial(self._transform_output, sums=sums),
        ]

    def _products(self, weights: np.ndarray) -> ConvLayer:
        """Together they are a convolution of size 1 over the patches, with a group for each point."""
        x = View.dense((1, volume(self.patches), self.points * weights.shape[1]), "float32")
        return ConvLayer(
            ops.Conv(weights[:, :, None], np.zeros(len(weights), "float32"), Window.square(1, rank=1), self.points), x
        )

    def _transform_input(self, kernel: CudaKernel, out: View) -> None:
        kernel.method = f" F({self.algorithm.outputs}) in"
        x, target = kernel.tensor(self.layer.x), kernel.tensor(out)
        side, channels = self.algorithm.inputs, self.layer.conv.weight.shape[1]
        for patch, channel in kernel.each([volume(self.patches), channels]):
            batch, *place = tir.unravel(patch, [kernel.dim(extent) for extent in self.patches])
            top, left = (
                tir.let(at * self.algorithm.outputs - before)
                for at, (before, _) in zip(place, self.layer.conv.window.pads, strict=True)
            )
            cells = zeros(side * side)
            for i in unrolled(side):
                for j in unrolled(side):
                    for _ in tir.when(tir.both(tir.within(top + i, x.shape[1]), tir.within(left + j, x.shape[2]))):
                        (cells + i * side + j).store(x.load([batch, top + i, left + j, channel]))
            values = _on_both_axes(self.algorithm.b, cells)
            for point in unrolled(self.points):
                target.store([0, patch, point * channels + channel], (values + point).load())

    def _transform_output(self, kernel: CudaKernel, sums: View) -> None:
        kernel.method = f" F({self.algorithm.outputs}) out"
        source, biases = kernel.tensor(sums), kernel.constant(self.layer.conv.bias)
        epilogue = VectorEpilogue(kernel, [view.channels_last() for view in kernel.step.results], 1)
        side, (_, height, width) = self.algorithm.outputs, map(kernel.dim, self.layer.pixels)
        for patch, channel in kernel.each([volume(self.patches), self.layer.conv.filters]):
            batch, down, across = tir.unravel(patch, [kernel.dim(extent) for extent in self.patches])
            products, bias = Pointer.local(self.points), (biases + channel).load()
            for point in unrolled(self.points):
                (products + point).store(source.load([0, patch, point, channel]))
            values = _on_both_axes(self.algorithm.a, products)
            for i in unrolled(side):
                row, columns = tir.let(down * side + i), [tir.let(across * side + j) for j in range(side)]
                for _ in tir.when(row < height):
                    begun = [epilogue.begin([batch, row, tir.smaller(at, width - 1), channel]) for at in columns]
                    for j, finish in enumerate(begun):
                        for _ in tir.when(columns[j] < width):
                            finish(holding((values + i * side + j).load() + bias))


def _on_both_axes(matrix: np.ndarray, square: Pointer) -> Pointer:
    """`matrix @ square @ matrix.T`. Each pass transforms the rows, and transposes."""
    new, old = matrix.shape
    for lines in (old, new):
        result = Pointer.local(new * lines)
        for line in unrolled(lines):
            values: Sequence[Value] = [(square + line * old + at).load() for at in range(old)]
            for at, value in enumerate(transformed(matrix, values)):
                (result + at * lines + line).store(value)
        square = result
    return square
