"""Seeded inputs that exercise a network."""

from collections.abc import Callable, Mapping

import numpy as np

from convchain.ir import ops
from convchain.ir.dims import ceil_div, substitute
from convchain.ir.graph import Graph, Node, TensorType
from convchain.ir.images import IMAGE_INFO, image_info, is_image_info
from convchain.ir.signature import Arrays

_PATCH_SIDES = (1, 4, 16, 64)
_USUAL_STRIDE = 16  # of the map on which regions are proposed
# Integers of 32 or 64 bits are pixels, counts or extents. They start at 1, since they may be divisors.
_WIDE_INTEGERS = (1, 255)
_KEEPING_INDICES = (ops.Cast, ops.Min, ops.Max, ops.Clip, ops.Reshape, ops.Transpose, ops.Slice, ops.Concat)

# Turns noise from 0 to 1 into other shades, where 0 is black and 1 is white.
type Tone = Callable[[np.ndarray], np.ndarray]


def sample_inputs(
    graph: Graph, sizes: Mapping[str, int], seed: int = 0, tone: Tone = np.asarray, span: tuple[int, int] = (0, 1)
) -> Arrays:
    """Values for each input, with `sizes` in place of the symbols.

    Floats cover `span`, integers the range of their pixels, and indices the rows that they pick from.
    """
    noise = sample_arrays({name: TensorType(node.shape) for name, node in graph.inputs.items()}, sizes, seed)
    last_indices, inputs = _last_indices(graph, sizes), {}
    pools = {_before_reshaping(node.inputs[1]): node for node in graph.nodes if isinstance(node.op, ops.RoiPool)}
    for name, node in graph.inputs.items():
        dtype = np.dtype(node.dtype)
        if is_image_info(name, node.shape):
            values = noise[name]
        elif node in pools:
            values = _regions(noise[name], pools[node], sizes)
        elif dtype.kind == "b":
            values = noise[name] > 0.5
        elif node in last_indices:
            last = last_indices[node] if dtype.kind == "f" else min(last_indices[node], np.iinfo(dtype).max)
            values = last - _whole(noise[name], 0, last)
        elif dtype.kind == "f":
            values = tone(noise[name]) * (span[1] - span[0]) + span[0]
        else:
            limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize <= 2 else _WIDE_INTEGERS
            values = _whole(tone(noise[name]), *limits)
        inputs[name] = np.asarray(values, dtype)
    return inputs


def sample_arrays(types: Mapping[str, TensorType], sizes: Mapping[str, int], seed: int = 0) -> Arrays:
    """Floats from 0 to 1. Integers are 0, which is a valid index whatever the graph. `im_info` suits the image."""
    rng = np.random.default_rng(seed)
    arrays = {
        name: _multiscale_noise(rng, tuple(substitute(dim, sizes) for dim in x.shape)).astype(x.dtype)
        for name, x in types.items()
    }
    image = next((x for name, x in arrays.items() if x.ndim == 4 and name != IMAGE_INFO), None)
    if image is not None and IMAGE_INFO in types and is_image_info(IMAGE_INFO, types[IMAGE_INFO].shape):
        stride = 1 if image.shape[1] <= 4 else _USUAL_STRIDE
        info = image_info(types[IMAGE_INFO].shape, image.shape[2] * stride, image.shape[3] * stride)
        arrays[IMAGE_INFO] = info.astype(types[IMAGE_INFO].dtype)
    return arrays


def _before_reshaping(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, ops.Reshape) else node


def _regions(noise: np.ndarray, pool: Node, sizes: Mapping[str, int]) -> np.ndarray:
    """Boxes all over the maps that `pool` reads."""
    assert isinstance(pool.op, ops.RoiPool)
    batch, _, height, width = (substitute(dim, sizes) for dim in pool.inputs[0].shape)
    rows = noise.reshape(-1, 5)
    corners = np.sort(rows[:, 1:].reshape(-1, 2, 2), 1) * (width, height) / pool.op.scale
    return np.column_stack([_whole(rows[:, 0], 0, batch - 1), corners.reshape(-1, 4)]).reshape(noise.shape)


def _whole(shades: np.ndarray, low: int, high: int) -> np.ndarray:
    return np.floor(np.asarray(shades, "f8") * (high - low + 1) + low).clip(low, high)


def _last_indices(graph: Graph, sizes: Mapping[str, int]) -> dict[Node, int]:
    """For each tensor whose values are used as indices, the largest that is valid."""
    last: dict[Node, int] = {}

    def limit(node: Node, value: int) -> None:
        last[node] = min(value, last.get(node, value))

    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Gather | ops.GatherElements):
            table, indices = node.inputs
            limit(indices, substitute(table.shape[node.op.axis], sizes) - 1)
        match node:  # the lengths of padded sequences
            case Node(ops.Recurrence(marks="is_valid"), [x, *_, Node(ops.Cast(), [Node(ops.Greater(), [lengths, _])])]):
                limit(lengths, substitute(x.shape[0], sizes))
        keeps_indices = isinstance(node.op, _KEEPING_INDICES) or "int" in node.dtype
        if node in last and keeps_indices and not isinstance(node.op, ops.TopK):
            for x in node.inputs:
                limit(x, last[node])
            match node:  # the clamp of one coordinate among several
                case Node(ops.Where(), [Node(ops.Greater(), [x, bound]), Node(ops.Constant(value)) as same, _]):
                    if bound is same and value.size == 1 and value.item() >= 0:
                        limit(x, value.item())
    return last


def _multiscale_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Noise with structure at several scales. White noise would average out in the first layers."""
    if len(shape) < 4:
        return rng.random(shape, np.float32)
    *outer, height, width = shape
    total = np.zeros(shape, np.float32)
    for side in _PATCH_SIDES:
        coarse = rng.random((*outer, ceil_div(height, side), ceil_div(width, side)), np.float32)
        total += coarse[..., np.arange(height)[:, None] // side, np.arange(width) // side]
    return np.abs((total * np.float32(4 / len(_PATCH_SIDES)) - 0.5) % 2 - 1)
