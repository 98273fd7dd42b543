"""Finds the first layer at which an artifact departs from the reference.

Other converters name, fuse and split layers as they like, so their tensors are matched by shape and value alone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from convchain.ir import Graph, Node, Origin, reference
from convchain.ir.graph import ancestors
from convchain.ir.layers import layer_results
from convchain.ir.signature import Arrays, Trace
from convchain.verification.comparison import overall_errors, views_like

_SAMPLED_VALUES = 512  # by which candidates are ranked
_FINALISTS = 3  # the best candidates, which are then compared in full

type Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Match:
    error: float
    name: str
    value: np.ndarray  # in the layout of the tensor that it matches


@dataclass(frozen=True)
class Divergence:
    origin: Origin | None  # None: the artifact keeps no result from the fault on
    closest: str  # the artifact's tensor that comes closest to the layer's result
    error: float
    hidden: Sequence[str]  # layers just before it that have no counterpart, and so may hold the fault


def first_divergence(
    graph: Graph,
    inputs: Arrays,
    trace: Trace,
    suspects: Iterable[Node],
    tolerance: float,
    measure: Measure = overall_errors,
) -> Divergence:
    """The earliest layer without a match from which a path of such layers leads to one of the `suspects`.

    A layer that was only fused away is thus cleared by the match of the one after it.
    """
    results, names = layer_results(graph), {name for name, _ in trace}
    # Where all names are those of our layers, a tensor under another name is no counterpart, though it may look so.
    is_named = names <= {node.origin.layer for node in graph.nodes}
    by_size: dict[int, Trace] = defaultdict(list)
    for name, tensor in trace:
        by_size[tensor.size].append((name, tensor))
    matches: dict[Node, Match | None] = dict.fromkeys(results)

    def compare(node: Node, value: np.ndarray) -> np.ndarray:
        if node in matches:
            found = closest(value, by_size[value.size], measure)
            if is_named and found and found.error > tolerance:
                own = [(name, x) for name, x in by_size[value.size] if name and name == node.origin.layer]
                found = closest(value, own, measure)
            matches[node] = found
        return value

    reference.run(graph, inputs, compare)
    suspects = set(suspects)
    for node in reversed(graph.nodes):
        if (found := matches.get(node)) and found.error <= tolerance:
            suspects.discard(node)
        elif node in suspects:
            suspects.update(node.inputs)

    def layers(nodes: Iterable[Node]) -> list[str]:
        return list(dict.fromkeys(node.origin.layer for node in nodes if node in suspects and node in matches))

    for node in results:
        if node in suspects and (found := matches[node]):
            hidden = [layer for layer in layers(ancestors([node])) if layer != node.origin.layer]
            return Divergence(node.origin, found.name, found.error, hidden)
    return Divergence(None, "", 0, layers(results))


def closest(value: np.ndarray, candidates: Trace, measure: Measure = overall_errors) -> Match | None:
    """The candidate that is most like `value`, if any has its shape."""

    def error(view: np.ndarray, want: np.ndarray) -> float:
        return float(measure(view.astype("f4"), want.astype("f4")).max())

    places = np.random.default_rng(0).integers(value.size, size=_SAMPLED_VALUES)
    views = [(view, name) for name, tensor in candidates for view in views_like(tensor, value.shape)]
    views.sort(key=lambda pair: error(pair[0].flat[places], value.flat[places]))
    finalists = (Match(error(view, value), name, view) for view, name in views[:_FINALISTS])
    return min(finalists, key=lambda match: (match.error, match.name), default=None)
