"""Tensor extents: integers, or exact expressions in symbols such as `height`.

An expression is a polynomial over symbols and floor divisions, kept in one canonical form, so that
`==` proves two extents equal. Arithmetic gives a plain `int` whenever the symbols cancel.
"""

import ast
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, overload


@dataclass(frozen=True)
class Quotient:
    """`numerator // divisor`. The numerator is never negative, so truncating division agrees."""

    numerator: Expr
    divisor: int

    def __str__(self) -> str:
        text = str(self.numerator)
        return f"({text if text.isidentifier() else f'({text})'}//{self.divisor})"


type Product = tuple[str | Quotient, ...]


@dataclass(frozen=True, repr=False)
class Expr:
    """A sum of products, each with an integer coefficient. The empty product is the constant term."""

    terms: tuple[tuple[Product, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _sum([*self.terms, *_terms(other)]) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _sum((p + q, a * b) for p, a in self.terms for q, b in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: int) -> Dim:
        whole = _sum((product, factor // divisor) for product, factor in self.terms)
        rest = _sum((product, factor % divisor) for product, factor in self.terms)
        return whole if isinstance(rest, int) else whole + _quotient(rest, divisor)

    def __repr__(self) -> str:
        def term_text(product: Product, factor: int) -> str:
            parts = [str(abs(factor))] * (abs(factor) != 1 or not product) + [str(atom) for atom in product]
            return ("- " if factor < 0 else "+ ") + "*".join(parts)

        return " ".join(term_text(*term) for term in self.terms).removeprefix("+ ")


type Dim = int | Expr
type Shape = tuple[Dim, ...]


def symbol(name: str) -> Expr:
    """An extent that is known only at run time. `name` must be an identifier."""
    return Expr((((name,), 1),))


def symbols_in(dims: Iterable[Dim]) -> set[str]:
    atoms = [atom for dim in dims for product, _ in _terms(dim) for atom in product]
    nested = [atom.numerator for atom in atoms if isinstance(atom, Quotient)]
    return {atom for atom in atoms if isinstance(atom, str)} | (symbols_in(nested) if nested else set())


def substitute(dim: Dim, values: Mapping[str, Any]) -> Any:
    """`dim` with its symbols replaced by `values`: integers, or anything that has `+`, `*` and `//`."""
    if isinstance(dim, int):
        return dim

    def term(product: Product, factor: int) -> Any:
        atoms = [
            values[atom] if isinstance(atom, str) else substitute(atom.numerator, values) // atom.divisor
            for atom in product
        ]
        return reduce(operator.mul, atoms if factor == 1 and atoms else [*atoms, factor])

    return reduce(operator.add, (term(*pair) for pair in dim.terms))


def volume(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


def static_volume(dims: Iterable[Dim]) -> int:
    return math.prod(static(dims))


@overload
def ceil_div(dim: int, divisor: int) -> int: ...
@overload
def ceil_div(dim: Dim, divisor: int) -> Dim: ...
def ceil_div(dim: Dim, divisor: int) -> Dim:
    return (dim + (divisor - 1)) // divisor


def exact_quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """`dim / divisor` if that provably leaves no remainder."""

    def leading(value: Dim) -> tuple[Product, int]:
        return max(_terms(value), key=lambda term: (len(term[0]), [str(atom) for atom in term[0][::-1]]))

    if divisor == 0:
        return None
    result: Dim = 0
    divisor_product, divisor_factor = leading(divisor)
    while dim != 0:
        product, factor = leading(dim)
        if factor % divisor_factor or Counter(divisor_product) - Counter(product):
            return None
        remaining = tuple((Counter(product) - Counter(divisor_product)).elements())
        step = _sum([(remaining, factor // divisor_factor)])
        result, dim = result + step, dim - step * divisor
    return result


def is_static(dims: Iterable[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def static(dims: Iterable[Dim]) -> tuple[int, ...]:
    """The same extents, typed as the integers that the caller knows them to be."""
    return tuple(operator.index(dim) for dim in dims)  # type: ignore[arg-type]


def shape_text(shape: Iterable[Dim]) -> str:
    return f"[{', '.join(map(str, shape))}]"


_OPERATORS: dict[type, Callable[[Any, Any], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def parse_dim(text: str) -> Dim:
    """The inverse of `str(dim)`. Raises SyntaxError for anything else."""

    def read(tree: ast.expr) -> Dim:
        match tree:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name):
                return symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(left), read(right))
        raise SyntaxError(f"not an extent: {text}")

    return read(ast.parse(text, mode="eval").body)


def _terms(dim: Dim) -> tuple[tuple[Product, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), dim),)


def _sum(terms: Iterable[tuple[Product, int]]) -> Dim:
    factors: Counter[Product] = Counter()
    for product, factor in terms:
        factors[tuple(sorted(product, key=str))] += factor
    kept = [(product, factor) for product, factor in factors.items() if factor]
    if not any(product for product, _ in kept):
        return factors[()]
    return Expr(tuple(sorted(kept, key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))))


def _quotient(numerator: Expr, divisor: int) -> Dim:
    """Floor division of a numerator whose coefficients all lie in [0, divisor)."""
    common = math.gcd(divisor, *(factor for product, factor in numerator.terms if product))
    if common > 1:
        return _sum((product, factor // common) for product, factor in numerator.terms) // (divisor // common)
    for term in numerator.terms:
        match term:
            case ((Quotient(inner, inner_divisor),), 1):  # (x // a + y) // b == (x + a*y) // (a*b)
                others = _sum(other for other in numerator.terms if other != term)
                return (inner + others * inner_divisor) // (inner_divisor * divisor)
    return Expr((((Quotient(numerator, divisor),), 1),))
