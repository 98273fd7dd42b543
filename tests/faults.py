"""Ways to plant a fault that verification must find."""

from dataclasses import replace
from pathlib import Path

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


# Edits to the shapes detector that change what a user gets, but no tensor: file, old text, new text, and setting.
SETTING_EDITS = [
    ("shapes.names", "circle\nsquare", "square\ncircle", r"names\[0\]"),
    ("shapes.cfg", "[net]", "[net]\nletter_box=1", r"preprocessing\.fit"),
    ("shapes.cfg", "[yolo]", "[yolo]\nnms_kind=diounms", r"nms\.distance_power"),
]


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
