"""Exact arithmetic on what exporters compute from Shape, for extents that are known only at run time.

An integer is a `Dim`, and a float is a `Ratio` of two.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir.dims import Dim, Expr, exact_quotient, substitute, symbols_in

LARGEST_EXTENT = 1 << 14  # up to which a float32 scale is checked to act as its fraction does
_PROBES = 64


class NeedsFixedShape(ConvchainError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} depends on a dynamic extent. Fix it with --batch and --size, or --input-shape.")


@dataclass(frozen=True)
class Ratio:
    top: Dim
    bottom: Dim = 1

    def __add__(self, other: Ratio) -> Ratio:
        return _reduced(self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + Ratio(-other.top, other.bottom)

    def __mul__(self, other: Ratio) -> Ratio:
        return _reduced(self.top * other.top, self.bottom * other.bottom)

    def __truediv__(self, other: Ratio) -> Ratio:
        return self * Ratio(other.bottom, other.top)

    def settled(self) -> Ratio | float:
        """A plain float, if no symbol is left."""
        return self.top / self.bottom if isinstance(self.top, int) and isinstance(self.bottom, int) else self

    def floor(self) -> Dim:
        if not isinstance(self.bottom, int):
            raise NeedsFixedShape("a divisor")
        return self.top // self.bottom

    def truncated(self) -> Dim:
        if self.bottom == 1:
            return self.top
        return -Ratio(-self.top, self.bottom).floor() if is_negative(self.top) else self.floor()


def _reduced(top: Dim, bottom: Dim) -> Ratio:
    if bottom == 0:
        raise ZeroDivisionError("division by zero")
    if (whole := exact_quotient(top, bottom)) is not None:
        return Ratio(whole)
    for numerator in range(1, 17) if isinstance(bottom, Expr) else ():  # such as 3*H / (2*H)
        if isinstance(denominator := exact_quotient(bottom * numerator, top), int):
            return _reduced(numerator, denominator)
    return Ratio(-top, -bottom) if isinstance(bottom, int) and bottom < 0 else Ratio(top, bottom)


def ratio(value: Dim | Ratio | float) -> Ratio:
    if isinstance(value, float):
        return _fraction(value)
    return value if isinstance(value, Ratio) else Ratio(value)


@cache
def _fraction(scale: float) -> Ratio:
    """The simple fraction that scales every extent to the same whole number as `scale` does in float32."""
    fraction = Fraction(scale).limit_denominator(LARGEST_EXTENT)
    sizes = np.arange(1, LARGEST_EXTENT + 1)
    rounded = np.floor(sizes.astype(np.float32) * np.float32(scale))
    if abs(scale) > LARGEST_EXTENT or (rounded != sizes * fraction.numerator // fraction.denominator).any():
        raise NeedsFixedShape(f"how a product with {scale:g} rounds")
    return Ratio(fraction.numerator, fraction.denominator)


def is_negative(dim: Dim) -> bool:
    """For sizes that a network can take. Where a tiny input flips the sign, the graph's size rules refuse it."""
    if isinstance(dim, int):
        return dim < 0
    rng, names = random.Random(0), sorted(symbols_in([dim]))
    signs = {substitute(dim, {name: rng.randrange(256, 4096) for name in names}) < 0 for _ in range(_PROBES)}
    if len(signs) > 1:
        raise NeedsFixedShape(f"the sign of {dim}")
    return signs.pop()


def bounds(dim: Dim, what: str) -> tuple[int, int]:
    """The least and the most that `dim` can be. It must repeat as its one symbol grows, as a remainder does."""
    names = symbols_in([dim])
    sizes = np.arange(1, LARGEST_EXTENT + 1)
    first, second = np.broadcast_to(substitute(dim, dict.fromkeys(names, sizes)), sizes.shape).reshape(2, -1)
    if len(names) > 1 or (first.min(), first.max()) != (second.min(), second.max()):
        raise NeedsFixedShape(what)
    return int(first.min()), int(first.max())


def _ordered(a: Any, b: Any) -> tuple[Any, Any]:
    difference = ratio(a) - ratio(b)
    least, most = bounds(difference.top, "a comparison")
    if least < 0 < most or not isinstance(difference.bottom, int):
        raise NeedsFixedShape("a comparison")
    return (a, b) if most <= 0 else (b, a)


def _arithmetic(function: Callable[[Ratio, Ratio], Ratio]) -> Callable[[Any, Any], Dim | Ratio]:
    def apply(a: Any, b: Any) -> Dim | Ratio:
        result = function(ratio(a), ratio(b))
        return result.truncated() if isinstance(a, int | Expr) and isinstance(b, int | Expr) else result

    return apply


def _equal(a: Any, b: Any) -> bool:
    """Exporters compare extents with -1, which stands for "as it is"."""
    difference = (ratio(a) - ratio(b)).top
    if isinstance(difference, int):
        return difference == 0
    if isinstance(b, int) and b < 0 and not is_negative(ratio(a).top):
        return False
    raise NeedsFixedShape("a comparison")


def _remainder(a: Any, b: Any) -> Dim:
    return a - Ratio(a, b).floor() * b


# What each operator makes of single elements.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": _arithmetic(operator.add),
    "Sub": _arithmetic(operator.sub),
    "Mul": _arithmetic(operator.mul),
    "Div": _arithmetic(operator.truediv),
    "Mod": _remainder,
    "Neg": lambda a: _arithmetic(operator.sub)(0, a),
    "Reciprocal": lambda a: Ratio(1) / ratio(a),
    "Floor": lambda a: Ratio(ratio(a).floor()),
    "Ceil": lambda a: Ratio(-(Ratio(0) - ratio(a)).floor()),
    "Min": lambda a, b: _ordered(a, b)[0],
    "Max": lambda a, b: _ordered(a, b)[1],
    "Equal": _equal,
    "Where": lambda condition, a, b: a if condition else b,
}
