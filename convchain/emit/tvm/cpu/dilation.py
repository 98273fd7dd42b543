"""Turns a dilated convolution into a plain one, which Winograd's method can then take."""

from dataclasses import replace

from convchain.ir import Node, Window, ops
from convchain.ir.build import narrow, pad_spatial, reshape, transpose
from convchain.ir.dims import Dim, ceil_div
from convchain.ir.rewrites.decompose import decomposed
from convchain.ir.rewrites.driver import Uses

_FEWEST_CHANNELS = 64  # with fewer, the two copies cost more than is saved
_SMALLEST_SIDE = 4  # of the plain convolution's map
_LARGEST_BLIND_DILATION = 6  # where the size is dynamic


def space_to_batch(node: Node, uses: Uses) -> Node | None:
    """The pixels that lie a dilation apart form a map of their own, and these maps a batch."""
    conv = node.op
    if not isinstance(conv, ops.Conv) or not _is_worth_it(conv, node.shape[2:]):
        return None
    (x,), (down, across) = node.inputs, conv.window.dilations
    batch, channels, height, width = x.shape
    rows, columns = ceil_div(height, down), ceil_div(width, across)
    if (rows * down, columns * across) != (height, width):
        padded = pad_spatial(x, [(0, down - 1), (0, across - 1)])
        x = narrow(narrow(decomposed(padded.op, x), 2, 0, rows * down), 3, 0, columns * across)
    maps = transpose(reshape(x, batch, channels, rows, down, columns, across), 0, 3, 5, 1, 2, 4)
    pads = tuple((a // d, b // d) for (a, b), d in zip(conv.window.pads, (down, across), strict=True))
    plain = replace(conv, window=Window(conv.window.kernel, (1, 1), (1, 1), pads))
    y = plain(reshape(maps, batch * down * across, channels, rows, columns))

    _, filters, rows, columns = y.shape
    y = transpose(reshape(y, batch, down, across, filters, rows, columns), 0, 3, 4, 1, 5, 2)
    y = reshape(y, batch, filters, rows * down, columns * across)
    return narrow(narrow(y, 2, 0, node.shape[2]), 3, 0, node.shape[3])


def _is_worth_it(conv: ops.Conv, size: tuple[Dim, ...]) -> bool:
    window = conv.window
    if window.strides != (1, 1) or max(window.dilations) == 1 or min(window.kernel) < 3:
        return False
    if min(conv.weight.shape[1], conv.filters // conv.groups) < _FEWEST_CHANNELS:
        return False
    return all(
        before % step == after % step == 0
        and (extent >= _SMALLEST_SIDE * step if isinstance(extent, int) else step <= _LARGEST_BLIND_DILATION)
        for extent, step, (before, after) in zip(size, window.dilations, window.pads, strict=True)
    )
