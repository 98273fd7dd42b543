"""Nodes gathered back into the source model's layers."""

from collections.abc import Sequence

from convchain.ir import ops
from convchain.ir.graph import Graph, Node, Origin, ancestors, descendants


def graph_layers(graph: Graph) -> list[list[Node]]:
    """The nodes of each origin, without constants. The layers come in the order of their lines, if they have any."""
    groups: dict[Origin | Node, list[Node]] = {}
    for node in graph.nodes:
        if not isinstance(node.op, ops.Constant):
            key = node if isinstance(node.op, ops.Input) or not node.origin.layer else node.origin
            groups[key] = groups.pop(key, [])  # orders the layers by their last nodes
            groups[key].append(node)
    return sorted(groups.values(), key=_place)


def results_of(layer: Sequence[Node], graph: Graph) -> list[Node]:
    """The layer's nodes that other layers read, or that are outputs."""
    own = set(layer)
    return [node for node in layer if node in graph.output_nodes or not own.issuperset(graph.readers[node])]


def layer_results(graph: Graph) -> list[Node]:
    """The results of all layers but the inputs, and the tensors that enter NMS, in the layers' order."""
    layers = graph_layers(graph)
    wanted = {node for layer in layers for node in results_of(layer, graph)}.union(before_nms(graph))
    return [node for layer in layers for node in layer if node in wanted and node.inputs]


def backbone(graph: Graph) -> set[Node]:
    """The layers with weights, and all that they are computed from, but for the choice of regions to pool."""
    weighted = [node for node in graph.nodes if isinstance(node.op, ops.Linear)]
    return set(ancestors(weighted, _without_regions))


def proposed_regions(graph: Graph) -> list[Node]:
    """The lists of regions that the network pools over, and has itself chosen with an NMS."""
    chosen = descendants(graph, [node for node in graph.nodes if isinstance(node.op, ops.Nms)])
    lists = dict.fromkeys(node.inputs[1] for node in graph.nodes if isinstance(node.op, ops.RoiPool))
    return [rois for rois in lists if rois in chosen]


def second_stage(graph: Graph) -> set[Node]:
    """The poolings over proposed regions, and all that is computed from them."""
    readers = [node for rois in proposed_regions(graph) for node in graph.readers[rois]]
    return descendants(graph, [node for node in readers if isinstance(node.op, ops.RoiPool)])


def before_thresholds(graph: Graph) -> set[Node]:
    """The nodes that feed a sign or a threshold inside the backbone, as in an XNOR net."""
    return set(ancestors([node for node in backbone(graph) if node.op.discontinuous], _without_regions))


def head_layers(graph: Graph) -> set[str]:
    """The last layers with weights, and all that follow them."""
    early = backbone(graph)
    return {x.origin.layer for node in graph.nodes if node not in early for x in (node, *node.inputs)}


def head_inputs(graph: Graph) -> list[Node]:
    """The backbone's results that the layers after the last weights read."""
    early = backbone(graph)
    computed = descendants(graph, graph.inputs.values()) & early
    return [node for node in graph.nodes if node.inputs and node in computed and set(graph.readers[node]) - early]


def before_nms(graph: Graph) -> list[Node]:
    """The boxes and scores that enter a detector's thresholds, sorting and NMS, which discard most of them."""
    if not any(isinstance(node.op, ops.Nms) for node in graph.nodes):
        return []
    early = backbone(graph)
    choosing = descendants(graph, [node for node in graph.nodes if node.op.discontinuous and node not in early])
    from_data = descendants(graph, graph.inputs.values()) - choosing
    return [node for node in graph.nodes if node in from_data and not choosing.isdisjoint(graph.readers[node])]


def _without_regions(node: Node) -> Sequence[Node]:
    return node.inputs[:1] if isinstance(node.op, ops.RoiPool) else node.inputs


def _place(layer: Sequence[Node]) -> float:
    return 0 if isinstance(layer[0].op, ops.Input) else layer[0].origin.line or float("inf")
