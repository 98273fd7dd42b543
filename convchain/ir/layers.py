"""Nodes gathered back into the source model's layers."""

from collections.abc import Sequence

from convchain.ir import ops
from convchain.ir.graph import Graph, Node, Origin, ancestors


def graph_layers(graph: Graph) -> list[list[Node]]:
    """The nodes of each origin, without constants. The layers come in the order of their lines, if they have any."""
    groups: dict[Origin | Node, list[Node]] = {}
    for node in graph.nodes:
        if not isinstance(node.op, ops.Constant):
            key = node if isinstance(node.op, ops.Input) or not node.origin.layer else node.origin
            groups[key] = groups.pop(key, [])  # a layer is done only with its last node
            groups[key].append(node)
    return sorted(groups.values(), key=_place)


def results_of(layer: Sequence[Node], graph: Graph) -> list[Node]:
    """The layer's nodes that other layers read, or that are outputs."""
    own = set(layer)
    return [node for node in layer if node in graph.output_nodes or not own.issuperset(graph.readers[node])]


def layer_results(graph: Graph) -> list[Node]:
    """Those of all layers but the inputs, in the layers' order."""
    return [node for layer in graph_layers(graph) for node in results_of(layer, graph) if node.inputs]


def backbone(graph: Graph) -> set[Node]:
    """The layers with weights, and all that they are computed from."""
    return set(ancestors(node for node in graph.nodes if isinstance(node.op, ops.Linear)))


def _place(layer: Sequence[Node]) -> float:
    return 0 if isinstance(layer[0].op, ops.Input) else layer[0].origin.line or float("inf")
