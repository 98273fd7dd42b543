"""Turns both operands of a matrix product into integers, with a scale for each row of inputs and column of weights.

In int16, each is scaled to a fixed Euclidean length. By the Cauchy-Schwarz inequality no sum can then leave 32 bits,
whatever the input. In int8, each is scaled by its largest magnitude, and a limit on the channels bounds the sums.
A 32-bit word holds channels that lie one vector apart, so that packing moves no lane.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Pointer, Value
from convchain.emit.tvm.cpu.dot_products import DotProduct
from convchain.ir.dims import ceil_div

# What a row's norm becomes, by the bits. float32 measures a length only roughly, so int16 stays below its largest.
ROW_NORM = {16: 32700, 8: 127}
# The least that a row's squared length or largest magnitude counts as, so that a row of zeros has a scale too.
LEAST_NORM = 1e-30
MOST_INT8_CHANNELS = np.iinfo(np.int32).max // (255 * 127)
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in its low bits
_BYTE_ROUNDER = 2.0**23 + 128  # the same plus 128, and with zeros in the 16 bits above that byte


def words(channels: int, dot: DotProduct) -> int:
    """How many hold a row."""
    whole, rest = divmod(channels, dot.terms * dot.lanes)
    return whole * dot.lanes + (_width(rest, dot) if rest else 0)


def _width(channels: int, dot: DotProduct) -> int:
    """Of the vector of words for so many. A row's last may be narrower than the processor's, and zeros fill it."""
    return 1 << (ceil_div(channels, dot.terms) - 1).bit_length()


def column_words(channels: int, dot: DotProduct) -> int:
    """How many hold a column of weights: its integers, its scale, and with an offset the start of its sum."""
    return words(channels, dot) + 1 + bool(dot.offset)


def column_levels(weights: np.ndarray, dot: DotProduct) -> tuple[np.ndarray, np.ndarray]:
    """Of [..., channels, filters]: the integers, and each filter's scale."""
    channels, largest = weights.shape[-2], 2 ** (dot.bits - 1) - 1
    scales = np.abs(weights).max(axis=-2) / largest
    if dot.bits == 16:
        rounding = math.sqrt(channels) / 2  # the most that it adds to a length
        length = np.iinfo(np.int32).max / (largest + rounding) - rounding - 1
        scales = np.maximum(scales, np.sqrt(np.einsum("...cf,...cf->...f", weights, weights, dtype="f8")) / length)
    if dot.saturates:  # a pair's sum may round up to 128, and 255 times that still fits
        by_term = _in_words(weights, dot)
        pairs = by_term[..., ::2, :] + by_term[..., 1::2, :]
        scales = np.maximum(scales, np.abs(pairs).max(axis=(-3, -2)) / largest)
    scales = np.maximum(scales.astype("f4"), np.finfo("f4").tiny)[..., None, :]
    return np.rint(weights / scales).astype(f"int{dot.bits}"), scales


def quantise_columns(weights: np.ndarray, dot: DotProduct) -> np.ndarray:
    """From [..., channels, filters] to [..., `column_words`, filters], whose bits pass for float32."""
    levels, scales = column_levels(weights, dot)
    parts = [np.ascontiguousarray(_in_words(levels, dot).swapaxes(-1, -2)).view("f4")[..., 0], scales]
    if dot.offset:
        parts.append((-dot.offset * levels.sum(axis=-2, keepdims=True, dtype="i4")).view("f4"))
    return np.concatenate(parts, axis=-2)


def _in_words(values: np.ndarray, dot: DotProduct) -> np.ndarray:
    """From [..., channels, filters] to [..., words, terms, filters]."""
    channels = values.shape[-2]
    runs = np.split(np.arange(dot.terms * words(channels, dot)), range(0, channels, dot.terms * dot.lanes)[1:])
    order = np.concatenate([run.reshape(dot.terms, -1).T for run in runs])
    taken = values.take(order, axis=-2, mode="clip")
    taken[..., order >= channels, :] = 0
    return taken


def quantise_rows(rows: Sequence[Pointer], targets: Sequence[Pointer], channels: int, dot: DotProduct) -> list[Value]:
    """Packs each row of floats into words, and gives the scales. As many rows as lanes go together, to hide latency."""
    lanes, wanted, scales = dot.lanes, float(ROW_NORM[dot.bits]), list[Value]()
    for first in range(0, len(rows), lanes):
        sources = rows[first : first + lanes]
        norms = tir.let((_lengths if dot.bits == 16 else _magnitudes)(sources, channels, lanes))
        factors, steps = tir.let(tir.opaque(tir.splat(wanted, lanes)) / norms), tir.let(norms * (1 / wanted))
        own_factors = [tir.let(tir.lanes(factors, [number] * lanes)) for number in range(len(sources))]
        for at, count in tir.spans(channels, dot.terms * lanes):
            width = _width(count, dot)
            for row, target, whole_factor in zip(sources, targets[first:], own_factors, strict=False):
                factor = tir.lanes(whole_factor, range(width))
                terms = [_load(row + at + n, count - n, width) * factor for n in range(0, dot.terms * width, width)]
                (target + tir.quotient(at, dot.terms)).store(tirx.reinterpret(factor.ty, _packed(terms, dot)))
        scales += [tir.lanes(steps, [number]) for number in range(len(sources))]
    return scales


def _load(start: Pointer, count: int, lanes: int) -> Value:
    """One vector, with zeros after the first `count` floats."""
    if count >= lanes:
        return start.load(lanes)
    if count <= 0:
        return tir.opaque(tir.splat(0.0, lanes))
    return tir.let(tirx.Shuffle([start.load(count), tir.splat(0.0, lanes - count)], list(range(lanes))))


def _lengths(rows: Sequence[Pointer], channels: int, lanes: int) -> Value:
    """One vector with that of each row."""
    squares = [Pointer.filled(LEAST_NORM / lanes, lanes) for _ in rows]
    for at, count in tir.spans(channels, lanes):
        for row, total in zip(rows, squares, strict=True):
            values = _load(row + at, count, lanes)
            total.store(values * values + total.load(lanes))
    return tirx.sqrt(_across_lanes([total.load(lanes) for total in squares], operator.add))


def _magnitudes(rows: Sequence[Pointer], channels: int, lanes: int) -> Value:
    """One vector with the largest of each row. They are compared as integers, among which a NaN is the largest."""
    least = int(np.float32(LEAST_NORM).view("i4"))
    peaks = [Pointer.filled(least, lanes, "int32") for _ in rows]
    for at, count in tir.spans(channels, lanes):
        for row, peak in zip(rows, peaks, strict=True):
            peak.store(tirx.Max(peak.load(lanes), _bits(_load(row + at, count, lanes)) & 0x7FFFFFFF))
    largest = _across_lanes([peak.load(lanes) for peak in peaks], tirx.Max)
    return tirx.reinterpret(tir.vector_type("float32", lanes), largest)


def _packed(terms: Sequence[Value], dot: DotProduct) -> Value:
    """Their nearest integers, side by side in each lane."""
    first, *others = (_bits(term + (_ROUNDER if dot.bits == 16 else _BYTE_ROUNDER)) for term in terms)
    shifted = (term << dot.bits * place for place, term in enumerate(others, 1))
    word = reduce(operator.or_, shifted, first & (1 << dot.bits) - 1)
    return word ^ -0x7F7F7F80 if dot.bits == 8 and not dot.offset else word  # 0x80808080 takes out the 128


def _bits(values: Value) -> Value:
    return tirx.reinterpret(tir.vector_type("int32", tir.lanes_of(values)), values)


def _across_lanes(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """One vector with the reduction of each of these, which are at most as many as their lanes."""
    lanes = tir.lanes_of(vectors[0])
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        halves = ([tirx.Shuffle(pair, list(range(odd, 2 * lanes, 2))) for odd in range(2)] for pair in pairs)
        vectors = [tir.let(combine(even, odd)) for even, odd in halves]
    return vectors[0]
