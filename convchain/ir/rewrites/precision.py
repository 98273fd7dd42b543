"""Converts the backbone to half precision."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir import ops
from convchain.ir.graph import Graph, Node
from convchain.ir.layers import backbone
from convchain.ir.rewrites.driver import map_nodes, with_inputs
from convchain.ir.rewrites.simplify import simplify

LARGEST_HALF = float(np.finfo(np.float16).max)
# Samples do not find a tensor's very largest value, so float16 is used only where it leaves this much room.
SAFE_HALF = LARGEST_HALF / 4
_SMALLEST_NORMAL_HALF = float(np.finfo(np.float16).smallest_normal)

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
    ops.Recurrence,
    ops.RoiPool,
)


def peak(values: np.ndarray) -> float:
    """The largest finite magnitude. Infinities and NaN are the same in any precision."""
    largest = max(float(values.max()), -float(values.min()))
    return largest if np.isfinite(largest) else float(np.abs(values).max(where=np.isfinite(values), initial=0))


def out_of_range(graph: Graph, peaks: Sequence[Mapping[Node, float]]) -> list[Node]:
    """The nodes that would run in float16, but whose weights, inputs or results it cannot hold.

    `peaks` has each tensor's largest magnitude, on several inputs.
    """

    def fits(node: Node) -> bool:
        tensors = [max(each[x] for each in peaks) for x in (node, *node.inputs) if x.dtype.startswith("float")]
        if isinstance(node.op, ops.Linear):
            if peak(node.op.bias) > SAFE_HALF:
                return False
            tensors.append(peak(node.op.weight))
        return all(value == 0 or _SMALLEST_NORMAL_HALF <= value <= SAFE_HALF for value in tensors)

    halved = half_candidates(graph)
    return [node for node in graph.nodes if node in halved and not fits(node)]


def half_precision(graph: Graph, single: Collection[Node] = ()) -> Graph:
    """Run everything up to the last layer with weights in float16, but for the nodes in `single`.

    Whatever follows that layer, such as box decoding, stays in float32. Inputs and outputs keep their types.
    """
    halved = half_candidates(graph).difference(single)
    casts: dict[tuple[Node, str], Node] = {}

    def cast(x: Node, dtype: str) -> Node:
        if not x.dtype.startswith("float") or x.dtype == dtype:
            return x
        return casts.setdefault((x, dtype), ops.Cast(dtype)(x))

    def convert(node: Node, inputs: tuple[Node, ...]) -> Node:
        half = node in halved
        inputs = tuple(cast(x, "float16" if half else "float32") for x in inputs)
        if half and isinstance(node.op, ops.Linear):
            weight, bias = (_halved(array, node) for array in (node.op.weight, node.op.bias))
            return replace(node.op, weight=weight, bias=bias)(*inputs)
        return with_inputs(node, inputs)

    mixed = map_nodes(graph, convert)
    outputs = {name: cast(node, graph.outputs[name].dtype) for name, node in mixed.outputs.items()}
    return simplify(Graph(mixed.inputs, outputs))


def half_candidates(graph: Graph) -> set[Node]:
    """The backbone's nodes that depend on an input. A cast is taken to give indices, unless it widens an image."""
    from_input = set(graph.inputs.values())
    for node in graph.nodes:
        is_index = isinstance(node.op, ops.Cast) and not (node.dtype == "float32" and node.inputs[0].rank == 4)
        if not is_index and not from_input.isdisjoint(node.inputs):
            from_input.add(node)
    return {node for node in from_input & backbone(graph) if not isinstance(node.op, _ALWAYS_SINGLE)}


def _halved(array: np.ndarray, node: Node) -> np.ndarray:
    if (largest := np.abs(array).max()) > LARGEST_HALF:
        raise ConvchainError(f"{node.origin}: a weight of {largest:.3g} overflows fp16. Use --precision fp32.")
    return array.astype(np.float16)
