"""Finds the first layer at which an artifact departs from the reference.

Other converters name, fuse and split layers as they like, so their tensors are matched by shape and value alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convchain.auditing.artifact import Tensors, views_like
from convchain.comparison import overall_errors
from convchain.ir import Graph, Node, Origin, reference
from convchain.ir.graph import ancestors
from convchain.ir.layers import graph_layers, results_of
from convchain.ir.signature import Arrays

_GLANCE = 512  # values by which candidates are ranked
_FINALISTS = 3


@dataclass(frozen=True)
class Divergence:
    origin: Origin
    closest: str  # the artifact's tensor that comes closest to the layer's result
    error: float
    hidden: Sequence[str]  # layers just before it that have no counterpart, and so may hold the fault


def first_divergence(
    graph: Graph, inputs: Arrays, tensors: Tensors, wrong_outputs: Sequence[str], tolerance: float, by_name: bool
) -> Divergence | None:
    """The earliest layer without a match from which a path of such layers leads to a wrong output.

    A layer that was only fused away is thus cleared by the match of the one after it.
    `by_name` says that the tensors have the names of their layers, and that a layer without one was fused.
    """
    by_size: dict[int, Tensors] = defaultdict(list)
    for name, tensor in tensors:
        by_size[tensor.size].append((name, tensor))
    results = [node for layer in graph_layers(graph) for node in results_of(layer, graph) if node.inputs]
    closest: dict[Node, tuple[float, str] | None] = dict.fromkeys(results)

    def compare(node: Node, value: np.ndarray) -> np.ndarray:
        if node in closest:
            candidates = [pair for pair in by_size[value.size] if not by_name or pair[0] == node.origin.layer]
            closest[node] = _closest(value, candidates)
        return value

    reference.run(graph, inputs, compare)
    suspects = {graph.outputs[name] for name in wrong_outputs}
    for node in reversed(graph.nodes):
        if (found := closest.get(node)) and found[0] <= tolerance:
            suspects.discard(node)
        elif node in suspects:
            suspects.update(node.inputs)
    for node in results:
        if node in suspects and (found := closest[node]):
            before = (x.origin.layer for x in ancestors([node]) if x in suspects and x in closest)
            hidden = [layer for layer in dict.fromkeys(before) if layer != node.origin.layer]
            return Divergence(node.origin, found[1], found[0], hidden)
    return None


def _closest(value: np.ndarray, candidates: Tensors) -> tuple[float, str] | None:
    def error(view: np.ndarray, want: np.ndarray) -> float:
        return float(overall_errors(view.astype("f4"), want.astype("f4")).max())

    places = np.random.default_rng(0).integers(value.size, size=_GLANCE)
    views = [(view, name) for name, tensor in candidates for view in views_like(tensor, value.shape)]
    views.sort(key=lambda pair: error(pair[0].flat[places], value.flat[places]))
    return min(((error(view, value), name) for view, name in views[:_FINALISTS]), default=None)
