"""Ways to plant a fault that verification must find."""

from dataclasses import replace

import numpy as np

from convchain.ir import Node, ops
from convchain.ir.rewrites.driver import map_nodes, with_inputs


def with_fault(graph, fault, layers=()):
    """The graph with `fault(op)` in place of each op, or of those in `layers`."""

    def faulty(node, inputs):
        op = fault(node.op) if not layers or node.origin.layer in layers else node.op
        return with_inputs(node, inputs) if op is node.op else Node(op, inputs, node.origin)

    return map_nodes(graph, faulty)


def altered(model, *layers):
    """The model with one filter of each of these convolutions negated."""

    def wrong_sign(op):
        if not isinstance(op, ops.Conv):
            return op
        weight = op.weight.copy()
        weight[1] *= -1
        return replace(op, weight=weight)

    return replace(model, graph=with_fault(model.graph, wrong_sign, layers), raw=None)


def write_retrained(source, target):
    """Copies Darknet weights, with the last few moved a little."""
    weights = np.fromfile(source, "<f4")
    weights[-40:] += 0.1
    weights.tofile(target)
