"""Exact arithmetic on what exporters compute from Shape, for extents that are known only at run time.

An integer is a `Dim`, and a float is a `Ratio` of two. Float32 is taken to hold an extent exactly, as it does to 2^24.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from convchain.importers.onnx.assumptions import NeedsFixedShape, assumed, require
from convchain.ir import Node, build, constant, ops
from convchain.ir.bounds import bounds
from convchain.ir.dims import Dim, Expr, ceil_div, exact_quotient, substitute, symbol, symbols_in
from convchain.ir.graph import ancestors

# Where float32 rounds on the way to an extent, each size up to this one is tried, and larger ones are refused.
LARGEST_TRIED = 1 << 14


@dataclass(frozen=True)
class Ratio:
    top: Dim
    bottom: Dim = 1
    # The source's own float32 computation, if it rounds an intermediate result and so can differ from the ratio.
    in_float32: Node | None = field(default=None, compare=False)

    def __add__(self, other: Ratio) -> Ratio:
        return _reduced(self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + Ratio(-other.top, other.bottom)

    def __mul__(self, other: Ratio) -> Ratio:
        return _reduced(self.top * other.top, self.bottom * other.bottom)

    def __truediv__(self, other: Ratio) -> Ratio:
        return self * Ratio(other.bottom, other.top)

    @property
    def is_exact(self) -> bool:
        """Whether float32 holds it without rounding."""
        return self.in_float32 is None and isinstance(self.bottom, int) and self.bottom.bit_count() == 1

    def simplified(self) -> Ratio | float:
        """A plain float, if no symbol is left."""
        return self.top / self.bottom if isinstance(self.top, int) and isinstance(self.bottom, int) else self

    def node(self) -> Node:
        """The value at run time, as a vector of one float."""
        return self.in_float32 or build.extents(self.top) / build.extents(self.bottom)

    def floor(self) -> Dim:
        return self._confirmed(self.top // self._divisor(), np.floor)

    def ceil(self) -> Dim:
        return self._confirmed(ceil_div(self.top, self._divisor()), np.ceil)

    def truncated(self) -> Dim:
        if self._divisor() == 1 or assumed(self.top):
            return self.floor()
        if assumed(-self.top):
            return self.ceil()
        raise NeedsFixedShape(f"the sign of {self.top}")

    def _divisor(self) -> int:
        if not isinstance(self.bottom, int):
            raise NeedsFixedShape("a divisor")
        return self.bottom

    def _confirmed(self, whole: Dim, rounded: np.ufunc) -> Dim:
        """`whole`, after checking that the source's float32 computation gives it at every size that is allowed."""
        if self.in_float32 is None:
            return whole
        nodes = ancestors([self.in_float32])
        names = symbols_in(x.op.start for x in nodes if isinstance(x.op, ops.Range))
        sizes = dict.fromkeys(names, np.arange(1, LARGEST_TRIED + 1))
        values: dict[Node, Any] = {}
        for x in nodes:
            if isinstance(x.op, ops.Range):
                values[x] = np.array(substitute(x.op.start, sizes), np.float32, ndmin=1)
            else:
                values[x] = x.op.evaluate(*(values[y] for y in x.inputs))
        if len(names) > 1 or (rounded(values[self.in_float32]) != substitute(whole, sizes)).any():
            raise NeedsFixedShape("how float32 rounds its size")
        for name in names:
            require(LARGEST_TRIED - symbol(name))
        return whole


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


def _fraction(number: float) -> Ratio:
    """The simple fraction that a float32 stands for, such as 7/10."""
    is_usable = abs(number) <= LARGEST_TRIED and float(np.float32(number)) == number
    fraction = Fraction(number if is_usable else 0).limit_denominator(LARGEST_TRIED)
    if not math.isclose(fraction, number, rel_tol=1e-6):
        raise NeedsFixedShape(f"how arithmetic with {number:g} rounds")
    return Ratio(fraction.numerator, fraction.denominator, None if fraction == number else constant([number]))


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Dim | Ratio]:
    def apply(a: Any, b: Any) -> Dim | Ratio:
        left, right = ratio(a), ratio(b)
        result = function(left, right)
        if isinstance(a, int | Expr) and isinstance(b, int | Expr):
            return result.truncated()
        if left.is_exact and right.is_exact:  # one rounding cannot carry a value past a whole number
            return result
        return replace(result, in_float32=function(left.node(), right.node()))

    return apply


_difference, _quotient = _arithmetic(operator.sub), _arithmetic(operator.truediv)


def scaled(extent: Dim, scale: float) -> Dim:
    """`extent * scale` in float32, rounded down."""
    return ratio(_arithmetic(operator.mul)(extent, scale)).floor()


def _gap(a: Any, b: Any) -> tuple[float, float]:
    """Bounds on `a - b`, up to a positive factor."""
    difference = ratio(_difference(a, b))
    if difference.in_float32 or not isinstance(difference.bottom, int):
        raise NeedsFixedShape("a comparison")
    return bounds(difference.top)


def _ordered(a: Any, b: Any) -> tuple[Any, Any]:
    least, most = _gap(a, b)
    if least < 0 < most:
        raise NeedsFixedShape("a comparison")
    return (a, b) if most <= 0 else (b, a)


def _equal(a: Any, b: Any) -> bool:
    least, most = _gap(a, b)
    if least == most or not least <= 0 <= most:
        return least == 0
    # Exporters compare extents with -1, which stands for "as it is".
    if isinstance(a, Expr) and isinstance(b, int) and b < 0 and assumed(a):
        return False
    raise NeedsFixedShape("a comparison")


def _greater(a: Any, b: Any) -> bool:
    least, most = _gap(a, b)
    if least <= 0 < most:
        raise NeedsFixedShape("a comparison")
    return least > 0


def _remainder(a: Dim, b: Dim) -> Dim:
    """With the sign of `b`."""
    return a - (Ratio(a) / Ratio(b)).floor() * b


# What each operator makes of single elements.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": _arithmetic(operator.add),
    "Sub": _difference,
    "Mul": _arithmetic(operator.mul),
    "Div": _quotient,
    "Mod": _remainder,
    "Neg": lambda a: _difference(0, a),
    "Reciprocal": lambda a: _quotient(1.0, a),
    "Floor": lambda a: Ratio(ratio(a).floor()),
    "Ceil": lambda a: Ratio(ratio(a).ceil()),
    "Min": lambda a, b: _ordered(a, b)[0],
    "Max": lambda a, b: _ordered(a, b)[1],
    "Equal": _equal,
    "Greater": _greater,
    "Less": lambda a, b: _greater(b, a),
    "GreaterOrEqual": lambda a, b: not _greater(b, a),
    "LessOrEqual": lambda a, b: not _greater(a, b),
    "Where": lambda condition, a, b: a if condition else b,
}
