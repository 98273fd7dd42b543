"""Turns both operands of a matrix product into int16, with a scale for each row and each column.

Each is scaled to a fixed Euclidean length. By the Cauchy-Schwarz inequality no sum can then leave 32 bits, whatever
the input. A 32-bit word holds two channels that lie one vector apart, so that packing moves no lane.
"""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Pointer, Value
from convchain.ir.dims import ceil_div

ROW_LENGTH = 32700  # a little below the largest int16, since float32 measures the length only roughly
LEAST_SQUARE = 1e-30  # is added to a row's squared length, so that a row of zeros has a scale too
_LARGEST = np.iinfo(np.int16).max
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in its low bits


def words(channels: int, lanes: int) -> int:
    """How many hold a row. Zeros fill the last vector."""
    return ceil_div(channels, 2 * lanes) * lanes


def quantise_columns(weights: np.ndarray, lanes: int) -> np.ndarray:
    """From [..., channels, filters] to [..., words + 1, filters] of float32: the packed bits, and then the scales."""
    *outer, channels, filters = weights.shape
    rounding = math.sqrt(channels) / 2  # the most that it adds to a length
    length = np.iinfo(np.int32).max / (_LARGEST + rounding) - rounding - 1
    lengths = np.sqrt(np.einsum("...cf,...cf->...f", weights, weights, dtype="f8"))
    scales = np.maximum(lengths / length, np.abs(weights).max(axis=-2) / (_LARGEST - 1)).astype("f4")[..., None, :]

    count = words(channels, lanes)
    integers = np.zeros((*outer, 2 * count, filters), np.int16)
    integers[..., :channels, :] = np.rint(weights / np.where(scales > 0, scales, 1))
    pairs = np.moveaxis(integers.reshape(*outer, -1, 2, lanes, filters), -3, -1)
    return np.concatenate([np.ascontiguousarray(pairs).view("f4").reshape(*outer, count, filters), scales], axis=-2)


def quantise_rows(rows: Sequence[Pointer], targets: Sequence[Pointer], count: int, lanes: int) -> list[Value]:
    """Packs `2 * count` floats of each row into `count` words, and gives the scales. Rows together hide latency."""
    squares = [Pointer.filled(LEAST_SQUARE / lanes, lanes) for _ in rows]
    for at in tir.loop(0, 2 * count, lanes):
        for row, total in zip(rows, squares, strict=True):
            values = (row + at).load(lanes)
            total.store(values * values + total.load(lanes))
    lengths = tir.let(tirx.sqrt(_sums_of_lanes([total.load(lanes) for total in squares])))
    factors = tir.let(tir.opaque(tir.splat(float(ROW_LENGTH), lanes)) / lengths)
    scales = tir.let(lengths * (1 / ROW_LENGTH))

    own_factors = [tir.let(tir.lanes(factors, [number] * lanes)) for number in range(len(rows))]
    for at in tir.loop(0, count, lanes):
        for row, target, factor in zip(rows, targets, own_factors, strict=True):
            low, high = (_rounded((row + 2 * at + half * lanes).load(lanes) * factor) for half in range(2))
            (target + at).store(tirx.reinterpret(factor.ty, (low & 0xFFFF) | (high << 16)))
    return [tir.lanes(scales, [number]) for number in range(len(rows))]


def _rounded(values: Value) -> Value:
    """In the low 16 bits of each lane."""
    return tirx.reinterpret(tir.vector_type("int32", tir.lanes_of(values)), values + _ROUNDER)


def _sums_of_lanes(vectors: list[Value]) -> Value:
    """One vector with the sum of each of these, which are at most as many as their lanes."""
    lanes = tir.lanes_of(vectors[0])
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        halves = ([tirx.Shuffle(pair, list(range(odd, 2 * lanes, 2))) for odd in range(2)] for pair in pairs)
        vectors = [tir.let(even + odd) for even, odd in halves]
    return vectors[0]
