"""Which layers can run in int8, which tensors that rounds, and the graph that results."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from convchain.artifact.quantization import Quantization
from convchain.ir import Graph, Node, Window, ops
from convchain.ir.graph import descendants
from convchain.ir.layers import before_thresholds, second_stage
from convchain.ir.ops.quantized import HIGHEST_LEVEL, LOWEST_LEVEL
from convchain.ir.rewrites.driver import map_nodes, with_inputs

# These give only values of their input, so its scale is theirs too.
SELECTING = (ops.MaxPool, ops.Upsample, ops.Slice, ops.Reshape, ops.Transpose)
# Between int8 layers, runtimes run these on integers.
_CARRYING = (*SELECTING, ops.LeakyRelu, ops.Clip, ops.Add, ops.Concat)

# Without VNNI, x86 adds two products of bytes in 16 bits, which saturate. 2 * 255 * 64 still fits. Depthwise kernels
# widen first, and so take full bytes.
_HIGHEST_WEIGHT = 64
# The products and the bias each get half of a 32-bit sum.
_HALF_SUM = 1 << 30
_MOST_TERMS = _HALF_SUM // (255 * _HIGHEST_WEIGHT)
SMALLEST_SCALE = 1e-18  # the product of two is still a normal float32


def last_layers(graph: Graph) -> list[Node]:
    """The layers with weights whose results reach an output without passing another. Errors are measured there.

    A Faster R-CNN's second stage does not count: other proposals change all of its rows, however good they are.
    """
    reaching, later = set(graph.output_nodes), second_stage(graph)
    for node in reversed(graph.nodes):
        if node in reaching and (node in later or not isinstance(node.op, ops.Linear)):
            reaching.update(node.inputs)
    return [node for node in graph.nodes if node in reaching and node not in later and isinstance(node.op, ops.Linear)]


def up_to_last_layers(graph: Graph) -> Graph:
    return Graph(graph.inputs, {str(index): node for index, node in enumerate(last_layers(graph))})


def candidates(graph: Graph) -> list[Node]:
    """The layers that int8 suits.

    The last ones are not among them: one scale for boxes and scores alike is too coarse for the boxes. Nor are those
    before a sign or a threshold, which turns a small error into a large one.
    """
    allowed = descendants(graph, graph.inputs.values()) - before_thresholds(graph) - set(last_layers(graph))
    allowed -= second_stage(graph)
    return [
        node
        for node in graph.nodes
        if node in allowed and isinstance(node.op, ops.Conv | ops.Dense) and node.dtype == "float32"
        if node.op.weight[0].size <= _MOST_TERMS
    ]


def tensor_names(graph: Graph) -> dict[Node, str]:
    """Such as `conv_3/LeakyRelu.1`. Unlike a place in the graph, they do not depend on the other layers."""
    seen: Counter[str] = Counter()
    names = {}
    for node in graph.nodes:
        kind = f"{node.origin.layer}/{type(node.op).__name__}".lstrip("/")
        seen[kind] += 1
        names[node] = f"{kind}.{seen[kind]}"
    return names


def integer_nodes(graph: Graph, layers: Collection[Node]) -> set[Node]:
    """The int8 `layers`, and the nodes that carry integers from one to another. All of their results are rounded.

    Where the graph forks, values go on as floats: onnxruntime fuses no layer whose signed bytes have two readers.
    """
    fed = {layer for layer in layers if _is_read_once(graph, layer)}
    for node in graph.nodes:
        if isinstance(node.op, _CARRYING) and fed.issuperset(node.inputs) and _is_read_once(graph, node):
            fed.add(node)
    needed = set(layers)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(fed.intersection(node.inputs))
    return needed


def _is_read_once(graph: Graph, node: Node) -> bool:
    """Other ops, such as Mish, may be written as several that each read it."""
    if graph.uses(node) != 1 or not graph.readers[node]:
        return False
    (reader,) = graph.readers[node]
    return isinstance(reader.op, (*_CARRYING, ops.Linear, ops.Reduce)) and reader.inputs.count(node) == 1


def rounded_tensors(graph: Graph, layers: Collection[Node]) -> set[Node]:
    return integer_nodes(graph, layers).union(layer.inputs[0] for layer in layers)


def with_int8_weights(op: ops.Linear, input_scale: float) -> ops.QuantizedLinear:
    """Each filter gets a symmetric scale, and its bias becomes a whole number of its sum's steps."""
    rows = op.weight.reshape(op.filters, -1)
    is_depthwise = isinstance(op, ops.Conv) and op.groups == op.filters > 1 and op.weight.shape[1] == 1
    scale = np.abs(rows).max(axis=1) / (HIGHEST_LEVEL if is_depthwise else _HIGHEST_WEIGHT)
    scale = np.maximum(scale, np.abs(op.bias) / (input_scale * _HALF_SUM)).clip(SMALLEST_SCALE)
    weight = (np.rint(rows / scale[:, None]) * scale[:, None]).reshape(op.weight.shape)
    bias = np.rint(op.bias / (scale * input_scale)) * (scale * input_scale)
    kind = ops.QuantizedConv if isinstance(op, ops.Conv) else ops.QuantizedDense
    return kind(**vars(op) | {"weight": weight, "bias": bias, "weight_scale": scale})


def quantized(graph: Graph, chosen: Quantization) -> Graph:
    """The graph with the chosen layers in int8. A tensor that is computed in fp32 is rounded only for those."""
    names = tensor_names(graph)
    layers = {node for node in graph.nodes if names[node] in chosen.layers}
    integers = integer_nodes(graph, layers)

    def rounded(old: Node, new: Node) -> Node:
        op = ops.Quantize(*chosen.scales[names[old]], f"{names[old]}.int8")
        # At a fork, a Clip that changes nothing is the integers' one reader.
        return op(new) if _is_read_once(graph, old) else ops.Clip(*op.limits)(op(new))

    def convert(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node in layers and isinstance(node.op, ops.Linear):
            (source,), (op, x) = node.inputs, _with_stride_apart(node.op, *inputs)
            if source not in integers or not _is_read_once(graph, source) or op is not node.op:
                x = ops.Quantize(*chosen.scales[names[source]], f"{names[node]}.input.int8")(x)
            return rounded(node, with_int8_weights(op, chosen.scales[names[source]][0])(x))
        if node not in integers:
            return with_inputs(node, inputs)
        if node.op == ops.LeakyRelu(0) and chosen.scales[names[node.inputs[0]]][1] == LOWEST_LEVEL:
            return inputs[0]  # whose rounding has already cut off what is negative
        return rounded(node, with_inputs(node, inputs))

    return map_nodes(graph, convert)


def _with_stride_apart(op: ops.Linear, x: Node) -> tuple[ops.Linear, Node]:
    """A strided 1x1 layer skips its cells before they are rounded. OpenVINO would do so after, and then use fp32."""
    if isinstance(op, ops.Conv) and op.window.taps == 1 < max(op.window.strides) and not op.window.is_padded:
        return replace(op, window=Window.square(1, rank=op.window.rank)), ops.MaxPool(op.window)(x)
    return op, x
