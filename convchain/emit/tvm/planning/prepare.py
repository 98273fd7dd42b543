"""Rewrites that save work on every target, and what their kernels share about depthwise layers."""

from dataclasses import replace

import numpy as np

from convchain.ir import Node, ops
from convchain.ir.rewrites.driver import Uses
from convchain.ir.window import Window


def is_depthwise(conv: ops.Conv) -> bool:
    return conv.groups == conv.filters > 1 and conv.weight.shape[1] == 1


def depthwise_table(conv: ops.Conv) -> np.ndarray:
    """A row of all channels' weights for each tap, and then a row of the biases."""
    return np.vstack([conv.weight.reshape(conv.filters, -1).T, conv.bias])


def trim_pool_padding(node: Node, uses: Uses) -> Node | None:
    """Darknet pads pools at the end, where on even sizes no window reaches."""
    if isinstance(node.op, ops.MaxPool) and node.op.window.is_padded:
        window = replace(node.op.window, pads=tuple((before, 0) for before, _ in node.op.window.pads))
        if window != node.op.window and window.output_size(node.inputs[0].shape[2:]) == node.shape[2:]:
            return ops.MaxPool(window)(*node.inputs)
    return None


def separate_pool(node: Node, uses: Uses) -> Node | None:
    """Splits a large max-pool into a horizontal and a vertical one."""
    match node:
        case Node(ops.MaxPool(Window((rows, columns), strides, dilations, pads)), [x]) if min(rows, columns) > 1:
            if rows * columns > 2 * (rows + columns * strides[0]):
                across = Window((1, columns), (1, strides[1]), (1, dilations[1]), ((0, 0), pads[1]))
                down = Window((rows, 1), (strides[0], 1), (dilations[0], 1), (pads[0], (0, 0)))
                return ops.MaxPool(down)(ops.MaxPool(across)(x))
    return None


def average_first(node: Node, uses: Uses) -> Node | None:
    """A 1x1 convolution commutes with a mean over pixels, and has fewer pixels after it.

    Both then belong to the mean's layer, so that a trace shows that layer's true result.
    """
    match node:
        case Node(mean, [Node(ops.Conv(window=window) as conv, [x]) as inner]) if uses[inner] == 1:
            is_pool = isinstance(mean, ops.AvgPool) and not mean.window.is_padded and max(mean.window.strides) > 1
            is_global = isinstance(mean, ops.ReduceMean) and min(mean.axes) >= 2
            if (is_pool or is_global) and window == Window.square(1, rank=window.rank):
                return conv(mean(x))
    return None


def merge_groups(node: Node, uses: Uses, lanes: int) -> Node | None:
    """Joins groups that are too small to fill a vector, into ones with block-diagonal weights."""
    conv = node.op
    if not isinstance(conv, ops.Conv) or is_depthwise(conv):
        return None
    filters, (_, channels, *kernel) = conv.filters // conv.groups, conv.weight.shape
    joined = max(n for n in range(1, max(lanes // filters, 1) + 1) if conv.groups % n == 0)
    if joined == 1:
        return None
    weight = np.zeros((conv.groups // joined, joined, filters, joined, channels, *kernel), conv.weight.dtype)
    for member in range(joined):
        weight[:, member, :, member] = conv.weight.reshape(-1, joined, filters, channels, *kernel)[:, member]
    weight = weight.reshape(conv.filters, joined * channels, *kernel)
    return replace(conv, weight=weight, groups=conv.groups // joined)(*node.inputs)
