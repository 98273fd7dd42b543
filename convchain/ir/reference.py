"""Runs a graph in NumPy. This defines what a graph means; every artifact is checked against it."""

from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from convchain.ir.graph import Graph, Node
from convchain.ir.signature import Arrays, checked_inputs

# Sees each computed tensor, and returns the one to carry on with.
type Observer = Callable[[Node, np.ndarray], np.ndarray]


def checked(graph: Graph, inputs: Mapping[str, ArrayLike]) -> tuple[Arrays, dict[str, int]]:
    """The inputs as arrays of the graph's types, and the values that they give its symbols."""
    return checked_inputs(inputs, {name: node.type for name, node in graph.inputs.items()}, graph.size_rules)


def run(graph: Graph, inputs: Mapping[str, ArrayLike], observe: Observer | None = None) -> Arrays:
    arrays, sizes = checked(graph, inputs)
    values = {node: arrays[name] for name, node in graph.inputs.items()}
    unread = Counter({node: graph.uses(node) for node in graph.nodes})
    for node in graph.nodes:
        if node in values:
            continue
        with np.errstate(all="ignore"):  # overflow to infinity is part of what exp and sigmoid mean
            op = node.op.bound(sizes) if sizes else node.op
            value = np.asarray(op.evaluate(*(values[x] for x in node.inputs)), node.dtype)
        values[node] = observe(node, value) if observe else value
        for x in set(node.inputs):
            unread[x] -= 1
            if not unread[x]:
                del values[x]
    return {name: np.array(values[node], order="C") for name, node in graph.outputs.items()}
