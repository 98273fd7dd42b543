"""Transcendental functions of float32 in plain arithmetic, since LLVM would call libm once for each lane."""

import math
from collections.abc import Sequence

from tvm import tirx

from convchain.emit.tvm.codegen.tir import Value, cast, lanes_of, let, select, splat, vector_type

# Least-squares fit of exp on [-log(2) / 2, log(2) / 2], lowest power first. The relative error is 4e-7.
_EXP = (1, 1, 0.49999748855, 0.16666577003, 0.04183382650, 0.00836317557)
# Minimax fit of 2^x on [-1/2, 1/2] as (x^2 + even + odd x) / (x^2 + even - odd x). The relative error is 4e-7.
_EXP2_EVEN, _EXP2_ODD = 25.0391075154, 8.6778391262
# Abramowitz and Stegun's formula 7.1.26, with an absolute error of 1.5e-7.
_ERF_SCALE, _ERF = 0.3275911, (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# log(2) in two parts, of which the first has so few bits that its multiples are exact.
_LOG2_HEAD = 355 / 512
_LOG2_TAIL = math.log(2) - _LOG2_HEAD
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# Adding this rounds to a whole number, and leaves that number's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS
_SMALLEST_NORMAL = 2.0**-126


def like(number: float, x: Value) -> Value:
    return splat(float(number), lanes_of(x))


def at_least(x: Value, low: float) -> Value:
    """The operands' order keeps NaN."""
    return let(tirx.Max(like(low, x), x))


def at_most(x: Value, high: float) -> Value:
    return let(tirx.Min(like(high, x), x))


def exp(x: Value) -> Value:
    """Results below the smallest normal number are 0, since arithmetic on smaller ones is slow."""
    rest, scale = _exp_parts(at_most(at_least(x, -87.5), 89), halved=True)
    return let(select(x < -86.0, like(0, x), rest * 2.0 * scale))


def sigmoid(x: Value) -> Value:
    """It needs a division anyway, so exp(-x) is a ratio, which takes fewer operations than a polynomial."""
    x, to_base_2 = at_most(at_least(x, -80), 80), -math.log2(math.e)
    rounded = let(x * to_base_2 + _ROUNDER)
    rest = let(x * to_base_2 + let(_ROUNDER - rounded))
    even = let(rest * rest + _EXP2_EVEN)
    above, below = (let(rest * slope + even) for slope in (_EXP2_ODD, -_EXP2_ODD))
    return let(below / (above * _power_of_two(rounded) + below))


def mish(x: Value) -> Value:
    power = _bounded_exp(x, -80, 20)
    ratio = let(power * (power + 2.0))
    return let(x * let(ratio / (ratio + 2.0)))


def tanh(x: Value) -> Value:
    power = _bounded_exp(let(x * 2.0), -40, 40)
    near_zero = x * _polynomial(let(x * x), (1, -1 / 3, 2 / 15, -17 / 315))  # where power - 1 would cancel
    return let(select(tirx.abs(x) < 0.2, near_zero, (power - 1.0) / (power + 1.0)))


def softplus(x: Value) -> Value:
    small = _bounded_exp(let(-tirx.abs(x)), -80, 0)
    return let(at_least(x, 0) + _log_of_ratio(let(small / (small + 2.0)), terms=7))


def erf(x: Value) -> Value:
    t = let(1.0 / (tirx.abs(x) * _ERF_SCALE + 1.0))
    magnitude = let(1.0 - _polynomial(t, _ERF) * _bounded_exp(let(-x * x), -80, 0))
    near_zero = x * (2 / math.sqrt(math.pi)) * _polynomial(let(x * x), (1, -1 / 3, 1 / 10, -1 / 42, 1 / 216))
    return let(select(tirx.abs(x) < 0.4, near_zero, select(x < 0.0, -magnitude, magnitude)))


def log(x: Value) -> Value:
    tiny = let(x < _SMALLEST_NORMAL)
    bits = _as(select(tiny, x * 2.0**_MANTISSA_BITS, x), "int32")
    exponent = let((bits - _as(like(math.sqrt(0.5), x), "int32")) >> _MANTISSA_BITS)
    mantissa = _as(bits - exponent * (1 << _MANTISSA_BITS), "float32")  # from sqrt(1/2) to sqrt(2)
    doublings = cast(exponent, "float32") - select(tiny, like(_MANTISSA_BITS, x), like(0, x))
    result = doublings * math.log(2) + _log_of_ratio(let((mantissa - 1.0) / (mantissa + 1.0)), terms=5)
    undefined = select(x < 0.0, like(math.nan, x), select(x < math.inf, like(-math.inf, x), x))
    return let(select(tirx.all(x > 0.0, x < math.inf), result, undefined))


def power(x: Value, exponent: float) -> Value:
    """Multiples of a quarter, such as the 0.75 of LRN, need only roots and products."""
    quarters = abs(exponent) * 4
    if quarters != round(quarters) or quarters > 32:
        return let(tirx.power(x, like(exponent, x)))
    whole, fraction = divmod(round(quarters), 4)
    factors = [x] * whole
    if fraction:
        root = let(tirx.sqrt(x))
        factors += [root] * (fraction // 2) + [tirx.sqrt(root)] * (fraction % 2)
    product = math.prod(factors, start=like(1, x))
    return let(product if exponent > 0 else 1.0 / product)


def _bounded_exp(x: Value, low: float, high: float) -> Value:
    """exp of `x` clamped to the bounds, for functions that saturate beyond them."""
    rest, scale = _exp_parts(at_most(at_least(x, low), high))
    return let(rest * scale)


def _exp_parts(x: Value, halved: bool = False) -> tuple[Value, Value]:
    """Two factors of exp(x), or of half of it: one near 1, and a power of two."""
    rounder = _ROUNDER - halved
    rounded = let(x * math.log2(math.e) + rounder)
    doublings = let(rounded - rounder)
    rest = let(doublings * -_LOG2_TAIL + let(doublings * -_LOG2_HEAD + x))
    return _polynomial(rest, _EXP), _power_of_two(rounded)


def _power_of_two(rounded: Value) -> Value:
    """`rounded` is the exponent plus _ROUNDER."""
    return _as(_as(rounded, "int32") << _MANTISSA_BITS, "float32")


def _log_of_ratio(s: Value, terms: int) -> Value:
    """log((1 + s) / (1 - s)), by its power series."""
    return s * _polynomial(let(s * s), [2 / (2 * term + 1) for term in range(terms)])


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + like(coefficient, x)
    return let(total)


def _as(x: Value, dtype: str) -> Value:
    return let(tirx.reinterpret(vector_type(dtype, lanes_of(x)), x))
