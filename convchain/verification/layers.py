"""Judges each layer on the artifact's own inputs to it, so that rounding does not add up and a small fault shows."""

import math
from collections import Counter, defaultdict

import numpy as np

from convchain.ir import Graph, Node, reference
from convchain.ir.layers import backbone, layer_results
from convchain.ir.signature import Arrays, Trace
from convchain.verification.divergence import Match, closest
from convchain.verification.results import Coverage, Mismatch, off_by


class LayerCheck:
    """Layers that the artifact has fused are judged together, by the last one's result."""

    def __init__(self, graph: Graph, tolerance: float, rms_tolerance: float = math.inf) -> None:
        """The first limit is for a layer's largest error, and the second for its root mean square."""
        self._graph, self._tolerance, self._rms_tolerance = graph, tolerance, rms_tolerance
        self._has_judged = False

    @property
    def coverage(self) -> Coverage:
        if self._has_judged:
            return Coverage([f"each layer on its own inputs, to {min(self._tolerance, self._rms_tolerance):.0e}"])
        return Coverage(unchecked=["each layer on its own inputs, since the artifact's layers cannot be compared"])

    def run(self, inputs: Arrays, trace: Trace | None) -> dict[Node, np.ndarray]:
        """The last results before the head that the artifact shows. Raises Mismatch."""
        graph, by_layer = self._graph, defaultdict[str, Trace](list)
        for layer, tensor in trace or ():
            by_layer[layer].append((layer, tensor))
        # Where one of a layer's results is fused away, another could be mistaken for it.
        counts, early = Counter(node.origin.layer for node in layer_results(graph)), backbone(graph)
        results = {x for x in layer_results(graph) if len(by_layer[x.origin.layer]) == counts[x.origin.layer]}
        shown: dict[Node, np.ndarray] = {}
        sensitive: set[Node] = set()  # those after a step, which rounding may flip, and before the next traced result

        def replaced(node: Node, value: np.ndarray) -> np.ndarray:
            if node.op.discontinuous or not sensitive.isdisjoint(node.inputs):
                sensitive.add(node)
            if not (node in results and (match := closest(value, by_layer[node.origin.layer]))):
                return value
            if node not in sensitive and (node in early or not early.isdisjoint(node.inputs)):
                self._judge(node, value, match, inputs)
            sensitive.discard(node)
            if node in early:
                shown[node] = match.value
            return match.value.astype(value.dtype)

        reference.run(graph, inputs, replaced)
        reached = set(graph.output_nodes)
        for node in reversed(graph.nodes):
            if node in reached and node not in shown:
                reached.update(node.inputs)
        return {node: value for node, value in shown.items() if node in reached}

    def _judge(self, node: Node, value: np.ndarray, match: Match, inputs: Arrays) -> None:
        self._has_judged = True
        for error, limit in (match.error, self._tolerance), (_rms_error(match.value, value), self._rms_tolerance):
            if not error <= limit:
                finding = f"{node.origin}, on the artifact's own inputs to it, {off_by(error, limit)}"
                raise Mismatch(finding, [node], inputs, "Rounding does not explain that.")


def _rms_error(got: np.ndarray, want: np.ndarray) -> float:
    """As a share of the values' own. Those that are not finite are left to the largest error."""
    finite = np.isfinite(got) & np.isfinite(want)
    with np.errstate(all="ignore"):
        error, scale = (np.square(x, dtype="f8").sum(where=finite) for x in (got.astype("f4") - want, want))
    return math.sqrt(error / scale) if scale else 0
