"""Half precision for the layers that do the work."""

from dataclasses import replace

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir import ops
from convchain.ir.graph import Graph, Node
from convchain.ir.layers import backbone
from convchain.ir.rewrites.driver import map_nodes, with_inputs
from convchain.ir.rewrites.simplify import simplify

# Sums of many terms, powers and positions leave the range, or the exact integers, of float16.
_ALWAYS_SINGLE = (
    ops.Input,
    ops.Constant,
    ops.Range,
    ops.Cast,
    ops.Nms,
    ops.Lrn,
    ops.ReduceSum,
    ops.Pow,
    ops.GridSample,
)


def half_precision(graph: Graph) -> Graph:
    """Run everything up to the last layer with weights in float16.

    Whatever follows that layer, such as box decoding, stays in float32. Inputs and outputs keep their types.
    """
    early, from_input = backbone(graph), set(graph.inputs.values())
    for node in graph.nodes:
        if not isinstance(node.op, ops.Cast) and not from_input.isdisjoint(node.inputs):
            from_input.add(node)
    casts: dict[tuple[Node, str], Node] = {}

    def cast(x: Node, dtype: str) -> Node:
        if not x.dtype.startswith("float") or x.dtype == dtype:
            return x
        return casts.setdefault((x, dtype), ops.Cast(dtype)(x))

    def convert(node: Node, inputs: tuple[Node, ...]) -> Node:
        half = node in early and node in from_input and not isinstance(node.op, _ALWAYS_SINGLE)
        inputs = tuple(cast(x, "float16" if half else "float32") for x in inputs)
        if half and isinstance(node.op, ops.Linear):
            weight, bias = (_halved(array, node) for array in (node.op.weight, node.op.bias))
            return replace(node.op, weight=weight, bias=bias)(*inputs)
        return with_inputs(node, inputs)

    mixed = map_nodes(graph, convert)
    outputs = {name: cast(node, graph.outputs[name].dtype) for name, node in mixed.outputs.items()}
    return simplify(Graph(mixed.inputs, outputs))


def _halved(array: np.ndarray, node: Node) -> np.ndarray:
    if (largest := np.abs(array).max()) > np.finfo(np.float16).max:
        raise ConvchainError(f"{node.origin}: a weight of {largest:.3g} overflows fp16. Use --precision fp32.")
    return array.astype(np.float16)
