"""Convolutions and matrix products. Weights are attributes, so every target can pack them ahead of time."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from convchain.ir.dims import Dim, shape_text, static
from convchain.ir.graph import Op, ShapeError, TensorType
from convchain.ir.ops.checks import broadcast_equalities, broadcast_shape, common_dtype
from convchain.ir.window import Window


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """A weighted sum plus a bias for each filter. The filters are axis 1 of the output."""

    weight: np.ndarray
    bias: np.ndarray

    @property
    def filters(self) -> int:
        return len(self.weight)

    def scaled(self, scale: np.ndarray) -> Self:
        """The op whose output is this one's, multiplied by one factor per filter."""
        per_filter = scale.reshape(-1, *[1] * (self.weight.ndim - 1))
        return replace(self, weight=self.weight * per_filter, bias=self.bias * scale)

    def _check(self, x: TensorType, channels: int) -> None:
        if not self.weight.dtype == self.bias.dtype == x.dtype:
            raise ShapeError(f"{self.weight.dtype} weights with a {self.bias.dtype} bias cannot take {x}.")
        if self.bias.shape != (self.filters,):
            raise ShapeError(f"{self.filters} filters cannot have a bias of {shape_text(self.bias.shape)}.")
        if x.shape[1] != channels:
            raise ShapeError(f"the weights are for {channels} input channels, but the input is {x}.")


@dataclass(frozen=True, eq=False)
class Dense(Linear):
    """[N, inputs] to [N, filters], with a weight of [filters, inputs]."""

    def infer(self, x: TensorType) -> TensorType:
        if x.rank != 2 or self.weight.ndim != 2:
            raise ShapeError(f"Dense takes matrices, not {x} and {shape_text(self.weight.shape)}.")
        self._check(x, self.weight.shape[1])
        return x.with_extent(1, self.filters)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weight.T + self.bias


@dataclass(frozen=True, eq=False)
class Convolution(Linear):
    """For Conv and ConvTranspose alike, the weight is [filters, channels / groups, *kernel]."""

    window: Window
    groups: int = 1

    def _check_window(self, x: TensorType) -> None:
        self.window.spatial_shape(x)
        if self.weight.shape[2:] != self.window.kernel:
            weights, kernel = shape_text(self.weight.shape), shape_text(self.window.kernel)
            raise ShapeError(f"weights of {weights} do not fit the kernel size {kernel}.")
        if self.groups < 1 or self.filters % self.groups:
            raise ShapeError(f"{self.groups} groups do not divide {self.filters} filters.")
        self._check(x, self.weight.shape[1] * self.groups)

    def _add_bias(self, y: np.ndarray) -> np.ndarray:
        y += self.bias.reshape(-1, *[1] * self.window.rank)
        return y


class Conv(Convolution):
    """Cross-correlation over a zero-padded input."""

    def infer(self, x: TensorType) -> TensorType:
        self._check_window(x)
        return x.with_shape((x.shape[0], self.filters, *self.window.output_size(x.shape[2:])))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        matrices = self.weight.reshape(self.groups, self.filters // self.groups, -1)
        y = np.empty((len(x), self.filters, *static(self.window.output_size(x.shape[2:]))), x.dtype)
        for sample, result in zip(x, y, strict=True):
            patches = np.stack(self.window.tap_views(sample, fill=0), axis=1)
            columns = patches.reshape(self.groups, matrices.shape[2], -1)
            np.matmul(matrices, columns, out=result.reshape(*matrices.shape[:2], -1))
        return self._add_bias(y)


class ConvTranspose(Convolution):
    """Each input cell adds its kernel to the output at `stride` times its position. Pads crop the result."""

    def infer(self, x: TensorType) -> TensorType:
        self._check_window(x)
        return x.with_shape((x.shape[0], self.filters, *self.window.transposed_size(x.shape[2:])))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        batch, _, *size = x.shape
        y = np.zeros((batch, self.filters, *static(self.window.unpadded.transposed_size(tuple(size)))), x.dtype)
        matrices = self.weight.reshape(self.groups, self.filters // self.groups, -1, self.window.taps)
        columns = x.reshape(batch, self.groups, matrices.shape[2], -1)
        for tap, cells in enumerate(self.window.tap_slices(tuple(size))):
            y[:, :, *cells] += (matrices[..., tap].copy() @ columns).reshape(batch, self.filters, *size)
        return self._add_bias(y[:, :, *(slice(before, -after or None) for before, after in self.window.pads)])


def swap_filters_and_channels(weight: np.ndarray, groups: int) -> np.ndarray:
    """To or from [channels, filters / groups, *kernel], as other formats store a ConvTranspose's weight."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:])
    return grouped.swapaxes(1, 2).reshape(-1, grouped.shape[1], *weight.shape[2:])


@dataclass(frozen=True)
class MatMul(Op):
    """Matrix product of the last two axes; the others broadcast."""

    evaluate = staticmethod(np.matmul)

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if min(a.rank, b.rank) < 2:
            raise ShapeError(f"MatMul takes matrices, not {a} and {b}.")
        batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
        return TensorType((*batch, a.shape[-2], b.shape[-1]), common_dtype([a, b]))

    def equalities(self, a: TensorType, b: TensorType) -> Iterable[tuple[Dim, Dim]]:
        return [(a.shape[-1], b.shape[-2]), *broadcast_equalities([a.shape[:-2], b.shape[:-2]])]
