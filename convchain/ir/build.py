"""Shorthands for compositions that importers and rewrites often need."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from convchain.ir import ops
from convchain.ir.dims import Dim, volume
from convchain.ir.graph import Node, constant
from convchain.ir.window import Window


def reshape(x: Node, *shape: Dim) -> Node:
    return ops.Reshape(shape)(x)


def flatten(x: Node) -> Node:
    """[N, everything else]."""
    return reshape(x, x.shape[0], volume(x.shape[1:]))


def transpose(x: Node, *order: int) -> Node:
    return ops.Transpose(order)(x)


def concat(parts: Sequence[Node], axis: int) -> Node:
    return ops.Concat(axis % parts[0].rank)(*parts)


def narrow(x: Node, axis: int, start: Dim, length: Dim, step: int = 1) -> Node:
    return ops.Slice(axis % x.rank, start, length, step)(x)


def reverse(x: Node, axis: int) -> Node:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def take(x: Node, axis: int, indices: ArrayLike) -> Node:
    return ops.Gather(axis % x.rank)(x, constant(indices, "int64"))


def shuffle_channels(x: Node, groups: int) -> Node:
    """ShuffleNet's interleaving of equal groups of channels."""
    grouped = reshape(x, x.shape[0], groups, x.shape[1] // groups, volume(x.shape[2:]))
    return reshape(transpose(grouped, 0, 2, 1, 3), *x.shape)


def pad_axis(x: Node, axis: int, before: int, after: int, value: float = 0.0) -> Node:
    pads = tuple((before, after) if other == axis % x.rank else (0, 0) for other in range(x.rank))
    return ops.Pad(pads, value)(x)


def pad_spatial(x: Node, pads: Iterable[tuple[int, int]], value: float = 0.0) -> Node:
    return ops.Pad(((0, 0), (0, 0), *pads), value)(x)


def filled(value: float, shape: Sequence[Dim], dtype: str = "float32") -> Node:
    return ops.Expand(tuple(shape))(constant(np.full((1,) * len(shape), value), dtype))


def cell_grid(rows: Dim, columns: Dim) -> Node:
    """[rows, columns, 2]: each cell's column and row."""
    shape = (rows, columns, 1)
    return concat([ops.Expand(shape)(along(ops.Range(0, shape[axis])(), axis, 3)) for axis in (1, 0)], 2)


def patches(channels: int, window: Window) -> ops.Conv:
    """The convolution that lays out each window's values as channels."""
    one_tap_each = np.tile(np.eye(window.taps, dtype="f4"), (channels, 1)).reshape(-1, 1, *window.kernel)
    return ops.Conv(one_tap_each, np.zeros(len(one_tap_each), "f4"), window, channels)


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector reshaped so that it broadcasts along one axis."""
    return reshape(vector, *(vector.shape[0] if other == axis % rank else 1 for other in range(rank)))


def per_channel(values: np.ndarray, like: Node) -> Node:
    return constant(values.reshape(1, -1, *[1] * (like.rank - 2)), like.dtype)


def extents(*dims: Dim) -> Node:
    """Extents, symbolic or not, as a vector of floats."""
    return concat([ops.Range(dim, 1)() for dim in dims], 0)


def step(x: Node, threshold: float, above: float, otherwise: float) -> Node:
    return ops.Where()(ops.Greater()(x, threshold), constant(above, x.dtype), constant(otherwise, x.dtype))


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else ops.Cast(dtype)(x)


def ceil(x: Node) -> Node:
    return 0 - ops.Floor()(0 - x)


def floor_divide(x: Node, divisor: int, bits: int = 63) -> Node:
    """`x // divisor` for int64 of up to `bits` bits, and a divisor from 1 to 2**20.

    The IR divides only floats, so each round divides the remainder of the last, and gains 21 exact bits.
    """

    def estimate(rest: Node) -> Node:
        return cast(ops.Floor()((cast(rest, "float32") + 0.5) / divisor), "int64")

    quotient = estimate(x)
    for _ in range((bits - 1) // 21):
        quotient += estimate(x - quotient * divisor)
    return quotient
