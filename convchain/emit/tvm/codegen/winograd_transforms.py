"""Winograd's fast filtering along one axis: `outputs = A @ ((G @ taps) * (B @ inputs))`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from convchain.emit.tvm.codegen import tir

# Rounding errors double with each further point. At this many they are about 4e-6 of the outputs' scale.
MAX_POINTS = 8
# The points are tangents of evenly spaced angles. Raising them to this power gives the best condition number.
_POINT_POWER = 0.85


@dataclass(frozen=True, eq=False)
class Algorithm:
    a: np.ndarray  # [outputs, products]
    g: np.ndarray  # [weights, taps]; products beyond its rows use the last weight again
    b: np.ndarray  # [products, inputs]

    @property
    def outputs(self) -> int:
        return len(self.a)

    @property
    def products(self) -> int:
        return len(self.b)

    @property
    def weights(self) -> int:
        return len(self.g)

    @property
    def inputs(self) -> int:
        return self.b.shape[1]


@cache
def algorithm(outputs: int, taps: int, stride: int = 1) -> Algorithm:
    """With a stride of 2 the even and the odd taps are each a filter of stride 1, and their outputs add up."""
    inputs = (outputs - 1) * stride + taps
    parts = []
    for phase in range(min(stride, taps)):
        own_taps = np.eye(taps)[phase::stride]
        a, g, b = _toom_cook(outputs, len(own_taps))
        parts.append((a, g @ own_taps, b @ np.eye(inputs)[phase::stride][: b.shape[1]]))
    a, g, b = (
        np.concatenate(matrices, axis) for matrices, axis in zip(zip(*parts, strict=True), (1, 0, 0), strict=True)
    )
    while len(g) > 1 and (g[-1] == g[-2]).all():
        g = g[:-1]
    return Algorithm(a, g, b)


def _toom_cook(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Evaluate at 0, at pairs of opposite points and perhaps at infinity; multiply; interpolate."""
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    if outputs == 1:
        return np.ones((1, taps)), np.eye(taps), np.eye(taps)
    count = outputs + taps - 1
    magnitudes = np.tan(np.arange(1, (count + 1) // 2) * np.pi / count) ** _POINT_POWER
    points = [0, *(sign * point for point in magnitudes.round(12) for sign in (1, -1))]

    def powers(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])[:count]

    return powers(outputs).T, powers(taps), np.linalg.inv(powers(count)).T.round(12)


def transformed(matrix: np.ndarray, values: Sequence[Any]) -> Iterator[Any]:
    """`matrix @ values`, row by row. Opposite points give rows or columns that differ only in signs,
    and sharing their sums and differences halves the work."""
    matrix, values = matrix.copy(), list(values)
    for left in range(matrix.shape[1] - 1):
        pair = matrix[:, left : left + 2]
        if np.count_nonzero(pair[:, 0]) > 2 and _mirrored(*pair.T):
            a, b = values[left : left + 2]
            values[left : left + 2] = tir.let(a + b), tir.let(a - b)
            pair[:] = pair @ [[0.5, 0.5], [0.5, -0.5]]

    row = 0
    while row < len(matrix):
        if row + 1 < len(matrix) and _mirrored(matrix[row], matrix[row + 1]):
            even, odd = (matrix[row] + matrix[row + 1]) / 2, (matrix[row] - matrix[row + 1]) / 2
            scale = odd[np.flatnonzero(odd)[0]]
            shared, signed = _combination(even, values), _combination(odd / scale, values)
            yield from (tir.let(signed * float(sign * scale) + shared) for sign in (1, -1))
            row += 2
        else:
            yield _combination(matrix[row], values)
            row += 1


def _mirrored(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(np.abs(a), np.abs(b), atol=0) and not np.allclose(a, b) and not np.allclose(a, -b)


def _combination(coefficients: np.ndarray, values: Sequence[Any]) -> Any:
    """A linear combination. It starts from a term whose coefficient is 1, so that each other is a multiply-add."""
    terms = sorted(
        ((c, x) for c, x in zip(coefficients, values, strict=True) if abs(c) > 1e-9), key=lambda t: t[0] != 1
    )
    total = None
    for coefficient, value in terms:
        product = value if coefficient == 1 else value * float(coefficient)
        total = product if total is None else product + total
    return tir.let(total)
