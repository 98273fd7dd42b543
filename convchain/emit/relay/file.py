"""A graph as two files: the text of `@main`, and the arrays for its parameters."""

from pathlib import Path

from convchain.artifact.metadata import MODULE_MARKER, Metadata
from convchain.emit import topi
from convchain.emit.relay.function import Function
from convchain.emit.relay.operators import emit, is_lacking
from convchain.ir import Graph, Node, ops
from convchain.system.arrays import write_arrays

_HEADER = '#[version = "0.0.5"]'


def write(graph: Graph, metadata: Metadata, path: Path) -> None:
    """The weights go beside `path`, in a `.params.npz`. All shapes must be fixed."""
    graph = topi.prepared(graph, is_lacking)
    main = Function()
    values = {node: main.parameter(name, node.type) for name, node in graph.inputs.items()}
    for node in graph.nodes:
        if node not in values and not _is_only_a_slope(node, graph):
            main.layer = node.origin.layer
            values[node] = emit(node.op, node, main, *(values[x] for x in node.inputs if x in values))

    body = main.text([values[node] for node in graph.outputs.values()])
    # The JSON is one line of ASCII, so no name in it can end the comment.
    path.write_text(f"{_HEADER}\n// {MODULE_MARKER}{metadata.to_json()}\n{body}", encoding="ascii")
    write_arrays(path.with_suffix(".params.npz"), main.weights)


def _is_only_a_slope(node: Node, graph: Graph) -> bool:
    """A PRelu stores its slopes in a shape of its own, so the original constant would be an unused parameter."""
    readers = graph.readers[node]
    return node not in graph.output_nodes and all(isinstance(y.op, ops.PRelu) and y.inputs[1] is node for y in readers)
