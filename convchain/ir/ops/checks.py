"""Checks that several shape rules share."""

from collections.abc import Iterator, Sequence

from convchain.ir.dims import Dim, Shape
from convchain.ir.graph import ShapeError, TensorType


def check_axis(axis: int, x: TensorType) -> None:
    if not 0 <= axis < x.rank:
        raise ShapeError(f"{x} has no axis {axis}.")


def common_dtype(types: Sequence[TensorType]) -> str:
    if len({x.dtype for x in types}) != 1:
        raise ShapeError(f"the operands {' and '.join(map(str, types))} must have one data type.")
    return types[0].dtype


def simplest(extents: Sequence[Dim]) -> Dim:
    """Of extents that must be equal, a number if there is one, else the shortest expression."""
    return min(extents, key=lambda dim: (not isinstance(dim, int), len(str(dim))))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """NumPy's rule, except that a symbolic extent never broadcasts."""
    return tuple(simplest(extents or [1]) for extents in _unstretched(shapes))


def broadcast_equalities(shapes: Sequence[Shape]) -> Iterator[tuple[Dim, Dim]]:
    return ((extents[0], other) for extents in _unstretched(shapes) for other in extents[1:])


def _unstretched(shapes: Sequence[Shape]) -> list[list[Dim]]:
    rank = max(map(len, shapes))
    return [[s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1] for axis in range(-rank, 0)]
