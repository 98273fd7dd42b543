"""What can be proved about an extent at every size, given only that each symbol is at least 1."""

import math
from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from convchain.ir.dims import Dim, Expr, Quotient, substitute, symbol, symbols_in

_LONGEST_PERIOD = 1 << 16
_LARGEST_SIZE = 1 << 40


def bounds(dim: Dim) -> tuple[float, float]:
    """The least and the most that `dim` can be. Each is infinite where nothing can be proved."""
    if isinstance(dim, int):
        return dim, dim
    names = symbols_in([dim])
    at_one = substitute(dim, dict.fromkeys(names, 1))
    if _only_grows(dim):
        return at_one, math.inf
    if _only_grows(-dim):
        return -math.inf, at_one
    if len(names) == 1 and (period := _period(dim)) <= _LONGEST_PERIOD:
        (name,) = names
        # If each period adds a constant (0 for a remainder), the first period holds the extreme.
        if isinstance(growth := substitute(dim, {name: symbol(name) + period}) - dim, int):
            values = substitute(dim, {name: np.arange(1, period + 1, dtype=object)})
            return -math.inf if growth < 0 else values.min(), math.inf if growth > 0 else values.max()
    return -math.inf, math.inf


def as_positives(equalities: Iterable[tuple[Dim, Dim]]) -> list[Dim]:
    """Extents that are all at least 1 exactly where the pairs are equal."""
    return [1 + gap for a, b in equalities for gap in (a - b, b - a)]


def unproved(positive: Iterable[Dim]) -> list[Dim]:
    """Of extents that must be at least 1, those that need a check. Lower bounds on one symbol are merged."""
    least: dict[str, int] = {}
    others = []
    for dim in dict.fromkeys(positive):
        if bounds(dim)[0] >= 1:
            continue
        name, *more = symbols_in([dim]) or [""]
        if name and not more and _only_grows(dim):
            least[name] = max(least.get(name, 1), _least_size(dim, name))
        else:
            others.append(dim)
    return [*(symbol(name) - (size - 1) for name, size in least.items()), *others]


def _least_size(dim: Dim, name: str) -> int:
    return bisect_left(range(_LARGEST_SIZE), 1, key=lambda size: substitute(dim, {name: size}))


def _only_grows(dim: Dim) -> bool:
    """Symbols and quotients are never negative and never fall, so the same holds for their products."""
    return isinstance(dim, int) or all(factor > 0 for product, factor in dim.terms if product)


def _period(dim: Expr) -> int:
    quotients = (atom for product, _ in dim.terms for atom in product if isinstance(atom, Quotient))
    return math.lcm(*(atom.divisor * _period(atom.numerator) for atom in quotients))
