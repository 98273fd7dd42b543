"""The arithmetic of a CPU module's int8 layers, in NumPy. It measures what they cost, and judges the kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convchain.artifact.quantization import Patch
from convchain.emit.tvm.codegen.winograd_transforms import Algorithm, algorithm
from convchain.emit.tvm.cpu import quantising
from convchain.emit.tvm.cpu.dot_products import DotProduct
from convchain.ir import Graph, Node, Window, ops
from convchain.ir.dims import ceil_div, static
from convchain.ir.graph import TensorType
from convchain.ir.rewrites.driver import map_nodes, with_inputs


@dataclass(frozen=True, eq=False)
class Int8Winograd(ops.Linear):
    """A Conv or a Dense, with one scale for the channels at each point of each patch."""

    exact: ops.Conv | ops.Dense = field(kw_only=True)
    patch: Patch = field(kw_only=True)
    dot: DotProduct = field(kw_only=True)

    @classmethod
    def of(cls, op: ops.Conv | ops.Dense, patch: Patch, dot: DotProduct) -> Int8Winograd:
        return cls(op.weight, op.bias, exact=op, patch=patch, dot=dot)

    def infer(self, x: TensorType) -> TensorType:
        return self.exact.infer(x)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        if x.ndim == 2:
            return self.evaluate(x[..., None, None])[..., 0, 0]
        (down, across), (height, width) = self._axes, static(self._window.output_size(x.shape[2:]))
        grid = ceil_div(height, down.outputs), ceil_div(width, across.outputs)
        rows = self._transformed(x, grid)
        norms = np.maximum(np.abs(rows).max(axis=-1, keepdims=True), np.float32(quantising.LEAST_NORM))
        levels = np.rint(rows * (quantising.ROW_NORM[8] / norms).astype("f8")).astype("f4")
        weights, scales = self._columns
        products = levels @ weights.astype("f4") * scales * (norms / quantising.ROW_NORM[8])
        products = products.swapaxes(1, 2).reshape(down.products * across.products, -1)
        y = np.kron(down.a, across.a).astype("f4") @ products
        y = y.reshape(down.outputs, across.outputs, len(x), *grid, -1).transpose(2, 5, 3, 0, 4, 1)
        y = y.reshape(len(x), self.filters, grid[0] * down.outputs, -1)
        return y[..., :height, :width] + self.bias[:, None, None]

    @property
    def _window(self) -> Window:
        return self.exact.window if isinstance(self.exact, ops.Conv) else Window.square(1)

    @property
    def _groups(self) -> int:
        return self.exact.groups if isinstance(self.exact, ops.Conv) else 1

    @property
    def _axes(self) -> list[Algorithm]:
        return list(map(algorithm, self.patch, self._window.kernel, self._window.strides, strict=True))

    @cached_property
    def _columns(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights' integers as [points, groups, channels, filters], and their scales."""
        channels = self.weight.shape[1]
        by_tap = self.weight.reshape(self._groups, -1, channels, self._window.taps).transpose(3, 0, 2, 1)
        g = [axis.g[np.minimum(range(axis.products), axis.weights - 1)] for axis in self._axes]
        at_points = (np.kron(*g).astype("f4") @ by_tap.reshape(len(by_tap), -1)).reshape(-1, *by_tap.shape[1:])
        return quantising.column_levels(at_points, self.dot)

    def _transformed(self, x: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        """[points, groups, patches, channels]."""
        axes, window = self._axes, self._window
        steps = [axis.outputs * stride for axis, stride in zip(axes, window.strides, strict=True)]
        pads = [(before, axis.inputs + after) for axis, (before, after) in zip(axes, window.pads, strict=True)]
        padded = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *pads, (0, 0)])
        cells = sliding_window_view(padded, [axis.inputs for axis in axes], (1, 2))[:, :: steps[0], :: steps[1]]
        cells = np.moveaxis(cells[:, : grid[0], : grid[1]], (4, 5), (0, 1)).reshape(axes[0].inputs * axes[1].inputs, -1)
        at_points = np.kron(axes[0].b, axes[1].b).astype("f4") @ cells
        return at_points.reshape(len(at_points), -1, self._groups, self.weight.shape[1]).swapaxes(1, 2)


def with_int8_winograd(graph: Graph, patches: Mapping[str, Patch], dot: DotProduct) -> Graph:
    """`patches` are by the names of the layers."""

    def convert(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node.op, ops.Conv | ops.Dense) and node.origin.layer in patches:
            return Int8Winograd.of(node.op, patches[node.origin.layer], dot)(*inputs)
        return with_inputs(node, inputs)

    return map_nodes(graph, convert)
