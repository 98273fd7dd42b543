"""Interpolation as gathers and weights. With fixed shapes, all but the gathers and the sum folds to constants."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce, singledispatch
from typing import NamedTuple

from convchain.ir import ops
from convchain.ir.bounds import bounds
from convchain.ir.build import along, cast, ceil, extents, narrow, reshape, step
from convchain.ir.dims import Dim, volume
from convchain.ir.graph import Node, Op, constant
from convchain.ir.ops.resampling import Coordinates, Mode, Rounding

# A position this close to halfway is a tie that float32 missed. onnxruntime allows the same.
_TIE = 1e-6


class Tap(NamedTuple):
    """For each result, one cell that it is made from. Cells are whole floats, and may lie outside the map."""

    cell: Node
    weight: Node


def positions(coordinates: Coordinates, old: Dim, new: Dim, scale: float | None) -> Node:
    """Where each of the `new` cells lies among the `old` ones, by the rules of the Resize op."""
    cells = ops.Range(0, new)()
    if coordinates == "align_corners":
        return cells * extents(old - 1) / ops.Max()(extents(new - 1), 1)
    factor = extents(new) / extents(old) if scale is None else constant(scale)
    if coordinates == "asymmetric":
        return cells / factor
    centred = (cells + 0.5) / factor - 0.5
    return centred if coordinates == "half_pixel" else centred * ops.Min()(extents(new - 1), 1)


def unless_copied(position: Node, changes: Sequence[Dim]) -> Node:
    """`position`, or the identity at sizes where all `changes` are 0, since Resize then copies its input."""
    if any(not least <= 0 <= most for least, most in map(bounds, changes)):
        return position
    change = _total(ops.Abs()(extents(dim)) for dim in changes)
    return ops.Where()(ops.Greater()(change, 0), position, ops.Range(0, position.shape[0])())


def nearest_tap(position: Node, rounding: Rounding) -> Tap:
    cell = ceil(position) if rounding == "ceil" else ops.Floor()(position)
    if rounding.startswith("round"):
        cell += step(position - cell, 0.5 + (_TIE if rounding == "round_prefer_floor" else -_TIE), 1, 0)
    return Tap(cell, constant([1]))


def blended_taps(position: Node, mode: Mode, cubic_a: float = -0.75, width: float = 1.0) -> list[Tap]:
    """The taps of a linear or cubic filter. A `width` above 1 stretches it, and its weights then sum to more."""
    left = ops.Floor()(position)
    fraction = position - left
    if mode == "linear" and width == 1:
        return [Tap(left, 1 - fraction), Tap(left + 1, fraction)]

    def weight(offset: int) -> Node:
        d = ops.Abs()(fraction - offset) / width
        if mode == "linear":
            return ops.Max()(1 - d, 0)
        near, far = ((cubic_a + 2) * d - (cubic_a + 3)) * d * d + 1, ops.Min()(d, 2)
        return ops.Where()(ops.Greater()(d, 1), (((far - 5) * far + 8) * far - 4) * cubic_a, near)

    reach = math.ceil(width * (1 if mode == "linear" else 2))
    return [Tap(left + offset, weight(offset)) for offset in range(1 - reach, reach + 1)]


def is_inside(position: Node, extent: Dim) -> Node:
    """1 from the first cell to the last, else 0."""
    return cast(ops.Equal()(position, _clamped(position, extent)), "float32")


def resampled(x: Node, axis: int, taps: Sequence[Tap]) -> Node:
    """Along one axis, the weighted sum of `taps`, which are vectors."""
    return _total(
        ops.Gather(axis)(x, cast(_clamped(cell, x.shape[axis]), "int64")) * along(cast(weight, x.dtype), axis, x.rank)
        for cell, weight in taps
    )


@singledispatch
def decomposed(op: Op, *inputs: Node) -> Node:
    raise NotImplementedError(f"{type(op).__name__} is no resampling")


@decomposed.register
def _resize(op: ops.Resize, x: Node) -> Node:
    changes = [new - old for old, new in zip(x.shape[2:], op.size, strict=True)]
    # The last axis goes first: its gather is the slowest, and most resizes enlarge the map.
    for axis in reversed(range(2, x.rank)):
        old, new, scale = x.shape[axis], op.size[axis - 2], op.scales[axis - 2] if op.scales else None
        if old != new or scale not in (None, 1):
            place = positions(op.coordinates, old, new, scale)
            place = unless_copied(place, changes) if scale else place
            nearest = op.mode == "nearest"
            taps = [nearest_tap(place, op.rounding)] if nearest else blended_taps(place, op.mode, op.cubic_a)
            x = resampled(x, axis, taps)
    return x


@decomposed.register
def _grid_sample(op: ops.GridSample, x: Node, grid: Node) -> Node:
    batch, channels, *size = x.shape
    count = volume(grid.shape[1:-1])
    taps_by_axis = []
    for axis, extent in enumerate(size):
        unit = reshape(cast(narrow(grid, -1, len(size) - 1 - axis, 1), "float32"), batch, 1, count) + 1
        place = unit / 2 * extents(extent - 1) if op.align_corners else (unit * extents(extent) - 1) / 2
        taps = [Tap(ops.Round()(place), constant(1))] if op.mode == "nearest" else blended_taps(place, op.mode)
        stride = ops.Range(volume(size[axis + 1 :]), 1, "int64")()
        padded = (_padded(op, tap, extent) for tap in taps)
        taps_by_axis.append([(cast(cell, "int64") * stride, weight) for cell, weight in padded])

    flat = reshape(x, batch, channels, volume(size))
    terms = []
    for corner in itertools.product(*taps_by_axis):
        offsets, weights = zip(*corner, strict=True)
        values = ops.GatherElements(2)(flat, ops.Expand((batch, channels, count))(_total(offsets)))
        terms.append(values * cast(reduce(operator.mul, weights), x.dtype))
    return reshape(_total(terms), batch, channels, *grid.shape[1:-1])


def _padded(op: ops.GridSample, tap: Tap, extent: Dim) -> Tap:
    """The same tap with its cell inside the map."""
    cell, weight = tap
    if op.padding == "reflection":
        period = ops.Max()(extents(2 * extent - 2), 1) if op.align_corners else extents(2 * extent)
        wrapped = cell - ops.Floor()(cell / period) * period
        cell = ops.Min()(wrapped, period - (0 if op.align_corners else 1) - wrapped)
    return Tap(_clamped(cell, extent), weight * is_inside(cell, extent) if op.padding == "zeros" else weight)


def _clamped(cell: Node, extent: Dim) -> Node:
    # Unlike Max, this also turns NaN into a cell that is safe to read.
    return ops.Min()(ops.Where()(ops.Greater()(cell, 0), cell, 0), extents(extent - 1))


def _total(terms: Iterable[Node]) -> Node:
    """Summed as a balanced tree, since compilers would recurse deeply over a chain."""
    parts = list(terms)
    half = len(parts) // 2
    return _total(parts[:half]) + _total(parts[half:]) if half else parts[0]
