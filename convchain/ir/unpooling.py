"""Where a max pooling found its maxima, and putting values back there, composed of ops that every target has.

A mask holds, as a float, the number of a cell within its plane.
"""

import math

import numpy as np

from convchain.ir import ops
from convchain.ir.build import along, extents, narrow, pad_spatial
from convchain.ir.dims import Dim, Shape, ceil_div, volume
from convchain.ir.graph import LARGEST_FLOAT, Node, ShapeError, constant
from convchain.ir.window import Window

# A mask takes a few ops for each cell of the window.
MAX_MASKED_WINDOW = 1024


def max_mask(x: Node, window: Window, by_columns: bool = False) -> Node:
    """Each window's first maximum. With `by_columns`, cells are numbered along the first axis first."""
    if window.taps > MAX_MASKED_WINDOW:
        raise ShapeError(
            f"a pooling with a mask is limited to windows of {MAX_MASKED_WINDOW} cells, not {window.taps}."
        )
    size, padded = x.shape[2:], pad_spatial(x, window.pads, -LARGEST_FLOAT)
    counts, pitches = window.output_size(size), _pitches(size, by_columns)
    best, offset = constant(-LARGEST_FLOAT), constant(0)
    for tap in np.ndindex(window.kernel):
        seen, cell = padded, np.multiply(tap, window.dilations).tolist()
        for axis, start in enumerate(cell):
            seen = narrow(seen, axis + 2, start, counts[axis], window.strides[axis])
        distance = sum(start * pitch for start, pitch in zip(cell, pitches, strict=True))
        offset, best = ops.Where()(ops.Greater()(seen, best), extents(distance), offset), ops.Max()(seen, best)
    axes = zip(counts, window.strides, window.pads, strict=True)
    corners = _cell_numbers([ops.Range(0, count)() * stride - before for count, stride, (before, _) in axes], pitches)
    return ops.Where()(ops.Greater()(best, -LARGEST_FLOAT), offset + corners, -1)


def unpooled(values: Node, mask: Node, window: Window, size: Shape) -> Node:
    """A scatter as a gather: each cell takes the value of the last window over it whose mask names that cell."""
    covering = [ceil_div(span, stride) for span, stride in zip(window.spans, window.strides, strict=True)]
    if math.prod(covering) > MAX_MASKED_WINDOW:
        raise ShapeError(
            f"unpooling is limited to {MAX_MASKED_WINDOW} windows over one cell, not {math.prod(covering)}."
        )
    cells = _cell_numbers([ops.Range(0, extent)() for extent in size], _pitches(size))
    spread = [
        pad_spatial(ops.Upsample(window.strides)(x), [(span, span) for span in window.spans], -1)
        for x in (values, mask)
    ]
    y = constant(0)
    for windows_back in reversed(list(np.ndindex(*covering))):
        shifted = spread
        for axis, back in enumerate(windows_back):
            start = window.spans[axis] + window.pads[axis][0] - back * window.strides[axis]
            shifted = [narrow(x, axis + 2, start, size[axis]) for x in shifted]
        y = ops.Where()(ops.Equal()(shifted[1], cells), shifted[0], y)
    return y


def _pitches(size: Shape, by_columns: bool = False) -> list[Dim]:
    return [volume(size[:axis] if by_columns else size[axis + 1 :]) for axis in range(len(size))]


def _cell_numbers(places: list[Node], pitches: list[Dim]) -> Node:
    rank = len(places) + 2
    first, *others = (along(x, axis + 2, rank) * extents(pitches[axis]) for axis, x in enumerate(places))
    return sum(others, first)
