"""Judges a column that holds each box's best class, by the scores that it was chosen from.

Most boxes of a picture hold nothing, so their scores are all but equal, and rounding picks their classes. Counting
such flips, as for other ties, would excuse as many faults anywhere in the output.
"""

import numpy as np

from convchain.artifact.heads import Head
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.graph import ancestors
from convchain.ir.layers import backbone
from convchain.ir.signature import Arrays

# Runtimes approximate sigmoid to about this, however small its result. The order of smaller scores is chance.
SIGMOID_ERROR = 1e-7
# Logits are right to a tolerance of about this range. An error in a logit is a relative error in a small score.
_LOGIT_RANGE = 25


def class_choices(graph: Graph, head: Head) -> list[Node]:
    """The argmaxes that fill such a column, in the order of their rows."""
    if head.has_nms:
        return []
    early = backbone(graph)
    outputs = [node for name, node in graph.outputs.items() if "class" in head.columns(name)]
    return [node for node in ancestors(outputs) if node.op == ops.TopK(2, 1) and node not in early]


def with_ties_settled(
    graph: Graph, head: Head, inputs: Arrays, outputs: Arrays, expected: Arrays, tolerance: float
) -> Arrays:
    """`outputs`, with the expected class wherever the reference's scores do not tell it from the given one."""
    choices = class_choices(graph, head)
    name = next((name for name in expected if "class" in head.columns(name)), "")
    if not choices or name not in outputs or outputs[name].shape != expected[name].shape:
        return outputs
    settled = outputs[name].copy()
    got, want = (head.split(name, y)["class"] for y in (settled, expected[name]))
    if np.array_equal(got, want):
        return outputs

    before = Graph(graph.inputs, {str(index): node.inputs[0] for index, node in enumerate(choices)})
    scores = np.concatenate(list(reference.run(before, inputs).values()), axis=1)
    is_class = np.isin([got, want], range(scores.shape[2])).all(axis=0)
    given, best = (np.take_along_axis(scores, np.where(is_class, x, 0).astype(int), axis=2) for x in (got, want))
    scale = np.minimum(np.abs(best) * _LOGIT_RANGE, np.abs(best).max())
    np.copyto(got, want, where=is_class & (np.abs(best - given) <= 2 * (tolerance * scale + SIGMOID_ERROR)))
    return {**outputs, name: settled}
