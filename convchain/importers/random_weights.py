"""Seeded stand-ins for trained weights."""

import math

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.rewrites.driver import map_nodes, with_inputs
from convchain.ir.samples import sample_inputs

_RANGES = {"bias": (-0.1, 0.1), "mean": (-0.1, 0.1), "scale": (0.8, 1.2), "variance": (0.8, 1.2)}


class RandomWeights:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def take(self, role: str, *shape: int) -> np.ndarray:
        """`role` is kernel (with filters first), bias, mean, scale or variance."""
        bound = math.sqrt(3 / math.prod(shape[1:]))
        low, high = (-bound, bound) if role == "kernel" else _RANGES[role]
        values = self._rng.random(shape, np.float32)
        values *= high - low
        values += low
        return values


def calibrated(graph: Graph, metadata: Metadata) -> Graph:
    """Rescale each layer so that its outputs are near 1. No formula does that across shortcuts and gates."""
    gains: dict[Node, np.ndarray] = {}

    def normalise(node: Node, value: np.ndarray) -> np.ndarray:
        if not isinstance(node.op, ops.Linear):
            return value
        gain = 1 / (np.sqrt(np.square(value).mean()) or np.float32(1))
        gains[node] = np.full(node.op.filters, gain, node.dtype)
        return value * gain

    def rescale(node: Node, inputs: tuple[Node, ...]) -> Node:
        return node.op.scaled(gains[node])(*inputs) if isinstance(node.op, ops.Linear) else with_inputs(node, inputs)

    # On photos of another range, a Faster R-CNN's boxes would overflow.
    is_rcnn = metadata.preprocessing and metadata.preprocessing.fit == "short_side"
    inputs = sample_inputs(graph, metadata.default_sizes, span=(-128, 127) if is_rcnn else (0, 1))
    reference.run(graph, inputs, normalise)
    return map_nodes(graph, rescale)
