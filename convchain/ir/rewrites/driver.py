"""Applies rules to a graph until none fires."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from convchain.ir.bounds import unproved
from convchain.ir.dims import Dim, is_static
from convchain.ir.graph import Graph, Input, Node, at

type Uses = Mapping[Node, int]
# Returns a replacement for the node, or None to decline. `Uses` counts the readers of earlier nodes.
type Rule = Callable[[Node, Uses], Node | None]

_MAX_PASSES = 32


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Applies `rules` to a fixed point. The size rules stay, even where a replacement could take more sizes."""
    positive = graph.size_rules.positive
    for _ in range(_MAX_PASSES):
        rewritten = _one_pass(graph, rules)
        if rewritten.outputs == graph.outputs:
            return requiring(graph, positive)
        graph = rewritten
    raise RuntimeError(f"these rules keep undoing each other: {[rule.__name__ for rule in rules]}")


def map_nodes(graph: Graph, transform: Callable[[Node, tuple[Node, ...]], Node]) -> Graph:
    """Rebuild the graph once. `transform` gets each old node with its new inputs."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        with at(node.origin):
            new[node] = transform(node, tuple(new[x] for x in node.inputs))
    inputs = {name: new[node] for name, node in graph.inputs.items()}
    return Graph(inputs, {name: new[node] for name, node in graph.outputs.items()})


def requiring(graph: Graph, positive: Iterable[Dim]) -> Graph:
    """The graph with a size rule that each of `positive` is at least 1."""
    present = set(graph.size_rules.positive)
    if not (missing := unproved(dim for dim in positive if dim not in present)):
        return graph

    def transform(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Input):
            return replace(node.op, assumed=(*node.op.assumed, *missing))()
        return with_inputs(node, inputs)

    return map_nodes(graph, transform)


def with_inputs(node: Node, inputs: tuple[Node, ...]) -> Node:
    return node if inputs == node.inputs else Node(node.op, inputs, node.origin)


def _one_pass(graph: Graph, rules: Sequence[Rule]) -> Graph:
    uses: Counter[Node] = Counter()

    def transform(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = with_inputs(old, inputs)
        for rule in rules:
            replacement = _applied(rule, node, uses)
            if is_static(node.shape) and replacement.type != node.type:
                raise RuntimeError(f"{rule.__name__} turned {node} into {replacement}")
            node = replacement
        uses[node] += graph.uses(old) - (node in inputs)
        return node

    return map_nodes(graph, transform)


def _applied(rule: Rule, node: Node, uses: Uses) -> Node:
    try:
        with np.errstate(over="raise"):
            return rule(node, uses) or node
    except FloatingPointError:  # merged constants would overflow, where the separate steps may not
        return node
