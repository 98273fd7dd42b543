"""Takes a Faster R-CNN apart into the stage that proposes regions, and the one that pools over them.

Among thousands of boxes, rounding reorders some and moves others into the next cell, which changes whole rows of the
later outputs. So proposals are compared in any order, and the second stage is judged on the artifact's own.
"""

from convchain.ir import Graph, Node, ops
from convchain.ir.graph import descendants
from convchain.ir.layers import proposed_regions, second_stage


def first_stage(graph: Graph) -> Graph:
    """The outputs that do not depend on pooling over proposed regions. In most networks that is all of them."""
    later = second_stage(graph)
    return Graph(graph.inputs, {name: y for name, y in graph.outputs.items() if y not in later}) if later else graph


def region_outputs(graph: Graph) -> dict[Node, str]:
    """The lists of proposed regions that the second stage reads, with their names as outputs."""
    lists = proposed_regions(graph)
    return {y: name for name, y in graph.outputs.items() if y in lists}


def unordered_outputs(graph: Graph) -> set[str]:
    """Those that list proposals, or their scores."""
    chosen = descendants(graph, [node for node in graph.nodes if isinstance(node.op, ops.Nms)])
    listed = first_stage(graph).outputs.items()
    return {name for name, y in listed if y in chosen and y.dtype == "float32" and y.shape[1:] in ((), (1,), (5,))}
