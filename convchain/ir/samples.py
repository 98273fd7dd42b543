"""Seeded inputs that exercise a network."""

from collections.abc import Mapping

import numpy as np

from convchain.ir.dims import substitute
from convchain.ir.graph import Graph, TensorType
from convchain.ir.signature import Arrays

_PATCH_SIDES = (1, 4, 16, 64)


def sample_inputs(graph: Graph, sizes: Mapping[str, int], seed: int = 0) -> Arrays:
    """Values from 0 to 1 for each input, with `sizes` in place of the symbols."""
    return sample_arrays({name: node.type for name, node in graph.inputs.items()}, sizes, seed)


def sample_arrays(types: Mapping[str, TensorType], sizes: Mapping[str, int], seed: int = 0) -> Arrays:
    rng = np.random.default_rng(seed)
    return {
        name: _patchwork(rng, tuple(substitute(dim, sizes) for dim in x.shape)).astype(x.dtype)
        for name, x in types.items()
    }


def _patchwork(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Noise with structure at several scales. White noise would average out in the first layers."""
    if len(shape) < 4:
        return rng.random(shape, np.float32)
    *outer, height, width = shape
    total = np.zeros(shape, np.float32)
    for side in _PATCH_SIDES:
        coarse = rng.random((*outer, -(-height // side), -(-width // side)), np.float32)
        total += coarse[..., np.arange(height)[:, None] // side, np.arange(width) // side]
    return np.abs((total * np.float32(4 / len(_PATCH_SIDES)) - 0.5) % 2 - 1)
