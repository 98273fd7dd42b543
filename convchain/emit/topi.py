"""What Relax and Relay have in common. Both are front ends to TOPI, TVM's operator library."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir import Dim, Graph, Node, Op, ops
from convchain.ir.dims import is_static
from convchain.ir.ops.linear import swap_filters_and_channels
from convchain.ir.rewrites import decompose
from convchain.ir.rewrites.simplify import channel_values
from convchain.ir.window import flat_pads

# Operators that take their inputs and nothing else.
PLAIN: dict[type[Op], str] = {
    ops.Abs: "abs",
    ops.Add: "add",
    ops.Div: "divide",
    ops.Equal: "equal",
    ops.Erf: "erf",
    ops.Exp: "exp",
    ops.Floor: "floor",
    ops.Greater: "greater",
    ops.Log: "log",
    ops.Max: "maximum",
    ops.Min: "minimum",
    ops.Mul: "multiply",
    ops.Pow: "power",
    ops.Sigmoid: "sigmoid",
    ops.Sqrt: "sqrt",
    ops.Sub: "subtract",
    ops.Tanh: "tanh",
    ops.Where: "where",
}
REDUCTIONS: dict[type[Op], str] = {ops.ReduceMax: "max", ops.ReduceMean: "mean", ops.ReduceSum: "sum"}

_SPATIAL_AXES = "DHW"


def prepared(graph: Graph, lacks: Callable[[Node], bool]) -> Graph:
    """The graph without the nodes for which `lacks` holds, and without the variants that TOPI lacks."""

    def is_missing(node: Node) -> bool:
        if isinstance(node.op, ops.PRelu):
            return channel_values(node.inputs[1], node.inputs[0]) is None
        if isinstance(node.op, ops.Resize):
            return not _is_plain_bilinear(node.op, node.inputs[0])
        return lacks(node)

    for node in graph.nodes:
        if isinstance(node.op, ops.Convolution | ops.Pool) and node.op.window.rank > len(_SPATIAL_AXES):
            raise ConvchainError(
                f"{node.origin}: TVM's operators have no windows of more than three axes. "
                "Use --to tvm for an x86-64 or AArch64 CPU."
            )
    return decompose(graph, is_missing)


def _is_plain_bilinear(op: ops.Resize, x: Node) -> bool:
    """TOPI takes no scales, divides by zero on an axis of one cell, and rounds to nearest by its own rule."""
    is_fixed = x.rank == 4 and is_static((*x.shape[2:], *op.size))
    return is_fixed and op.mode == "linear" and op.scales is None and 1 not in op.size


def bilinear_attributes(op: ops.Resize) -> dict[str, Any]:
    coordinates = op.coordinates.removeprefix("pytorch_")  # they differ only on an axis of one cell
    return {"size": op.size, "method": "linear", "coordinate_transformation_mode": coordinates}


def identifier(name: str) -> str:
    """A user's name, reduced to what is safe in program text."""
    word = re.sub(r"[^A-Za-z0-9_]+", "_", name)
    return word if word[:1].isalpha() else f"v{word}"


def window_operator(op: ops.Convolution | ops.Pool) -> tuple[str, dict[str, Any]]:
    """The name within `nn`, and the attributes, of a convolution or a pooling."""
    window = op.window
    attributes = {"strides": window.strides, "padding": flat_pads(window.pads), "dilation": window.dilations}
    if isinstance(op, ops.Conv):
        return f"conv{window.rank}d", {**attributes, "groups": op.groups}
    if isinstance(op, ops.ConvTranspose):
        layout = "IO" + _SPATIAL_AXES[-window.rank :]
        return f"conv{window.rank}d_transpose", {**attributes, "groups": op.groups, "kernel_layout": layout}
    attributes = {"pool_size": window.kernel, **attributes}
    if isinstance(op, ops.AvgPool):
        return f"avg_pool{window.rank}d", {**attributes, "count_include_pad": op.counts_padding}
    return f"max_pool{window.rank}d", attributes


def kernel(op: ops.Convolution) -> np.ndarray:
    """The weight as `window_operator` takes it."""
    return swap_filters_and_channels(op.weight, op.groups) if isinstance(op, ops.ConvTranspose) else op.weight


def slopes(prelu: Node) -> np.ndarray:
    """One for each channel. `prepared` has decomposed every PRelu with other slopes."""
    return np.array(channel_values(prelu.inputs[1], prelu.inputs[0]))


def finite_bounds(op: ops.Clip, dtype: str) -> tuple[float, float]:
    largest = float(np.finfo(dtype).max)
    return max(float(op.low), -largest), min(float(op.high), largest)


def forward_bounds(op: ops.Slice, extent: Dim) -> tuple[Dim, Dim, int]:
    """Begin, end and stride. A backward slice is of the reversed axis, since an end of -1 would wrap around."""
    first, last = (op.start, op.last) if op.step > 0 else (extent - 1 - op.start, extent - 1 - op.last)
    return first, last + 1, abs(op.step)
