"""Judges each layer on the artifact's own inputs to it, so that rounding does not add up and a small fault shows."""

from collections import Counter, defaultdict

import numpy as np

from convchain.ir import Graph, Node, reference
from convchain.ir.layers import backbone, layer_results
from convchain.ir.signature import Arrays, Trace
from convchain.verification.divergence import closest
from convchain.verification.results import Coverage, Mismatch, off_by


def check_layers(graph: Graph, inputs: Arrays, trace: Trace | None, tolerance: float) -> Coverage:
    """Raises Mismatch. Layers that the artifact has fused are judged together, by the last one's result."""
    by_layer: dict[str, Trace] = defaultdict(list)
    for layer, tensor in trace or ():
        by_layer[layer].append((layer, tensor))
    # Where one of a layer's results is fused away, another could be mistaken for it.
    counts, early = Counter(node.origin.layer for node in layer_results(graph)), backbone(graph)
    results = {node for node in layer_results(graph) if len(by_layer[node.origin.layer]) == counts[node.origin.layer]}
    judged: set[Node] = set()
    sensitive: set[Node] = set()  # those after a step, which rounding may flip, and before the next traced result

    def replaced(node: Node, value: np.ndarray) -> np.ndarray:
        if node.op.discontinuous or not sensitive.isdisjoint(node.inputs):
            sensitive.add(node)
        if not (node in results and (match := closest(value, by_layer[node.origin.layer]))):
            return value
        if node not in sensitive and (node in early or not early.isdisjoint(node.inputs)):
            if not match.error <= tolerance:
                finding = f"{node.origin}, on the artifact's own inputs to it, {off_by(match.error, tolerance)}"
                raise Mismatch(finding, [node], inputs, "Rounding does not explain that.")
            judged.add(node)
        sensitive.discard(node)
        return match.value.astype(value.dtype)

    reference.run(graph, inputs, replaced)
    if judged:
        return Coverage([f"each layer on its own inputs, to {tolerance:.0e}"])
    return Coverage(unchecked=["each layer on its own inputs, since the artifact's layers cannot be compared"])
