"""Emits each op as ONNX operators, at each opset."""

import math
from collections.abc import Mapping
from functools import singledispatch
from typing import Any

import numpy as np

from convchain.emit.dispatch import has_emitter
from convchain.emit.onnx.writer import Writer, element_type
from convchain.errors import ConvchainError
from convchain.ir import Node, Op, Window, ops
from convchain.ir.graph import ancestors
from convchain.ir.ops.linear import swap_filters_and_channels
from convchain.ir.unrolling import can_unroll
from convchain.ir.window import flat_pads

_BEFORE_THE_START = -(2**63) + 1

# These have the name of their ONNX operator, and at most attributes of the same names.
_SAME_IN_ONNX = (
    *(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Pow, ops.Max, ops.Min, ops.Greater, ops.Equal, ops.Where),
    *(ops.Abs, ops.Exp, ops.Log, ops.Sqrt, ops.Floor, ops.Tanh, ops.Erf, ops.Sigmoid, ops.Softplus, ops.PRelu),
    *(ops.Round, ops.MatMul, ops.Concat, ops.Gather, ops.GatherElements),
)


def emit_nodes(w: Writer, roots: list[Node], known: Mapping[Node, str]) -> dict[Node, str]:
    """Write all that `roots` need beyond the tensors in `known`. Gives each node's tensor name."""
    names = dict(known)
    for node in ancestors(roots):
        if node not in names:
            w.layer = node.origin.layer or w.layer
            names[node] = emit(node.op, node, w, *(names[x] for x in node.inputs))
    return names


def lowest_opset(node: Node) -> float:
    """The first opset, from 11 on, with an operator for `node` that onnxruntime runs. Infinite if there is none."""
    match node:
        case Node(op) if not has_emitter(op, emit):
            return math.inf
        case Node(ops.Pool(window)) if any(max(pads) >= k for pads, k in zip(window.pads, window.kernel, strict=True)):
            return math.inf
        case Node(ops.AvgPool(window)) if max(window.dilations) > 1:
            return 19
        case Node(ops.Recurrence(marks="continues"), [x, *_]) if can_unroll(x):  # few runtimes have Scan
            return math.inf
        case Node(ops.GridSample(mode)):
            return 16 if node.rank == 4 else 20 if node.rank == 5 and mode != "cubic" else math.inf
        case Node(ops.Resize() as op, [x]):
            runs = {"nearest": True, "linear": node.rank <= 5, "cubic": node.rank == 4}[op.mode]
            return 11 if runs and _scales_give_size(op, x) else math.inf
    return 11


def _scales_give_size(op: ops.Resize, x: Node) -> bool:
    """Whether `old * scale` rounds down to the size in both single and double precision, as runtimes use either."""
    return not op.scales or all(
        not isinstance(old, int) or int(old * scale) == int(np.float32(old * scale)) == new
        for old, new, scale in zip(x.shape[2:], op.size, op.scales, strict=True)
    )


@singledispatch
def emit(op: Op, node: Node, w: Writer, *inputs: str) -> str:
    """Write `node`, given its inputs' tensor names, and return its own."""
    raise NotImplementedError(f"{type(op).__name__} should have been decomposed")


def _same_name(op: Op, node: Node, w: Writer, *inputs: str) -> str:
    return w.add(type(op).__name__, *inputs, **vars(op))


for _op_class in _SAME_IN_ONNX:
    emit.register(_op_class, _same_name)


@emit.register
def _constant(op: ops.Constant, node: Node, w: Writer) -> str:
    return w.constant(op.value, node.dtype)


@emit.register
def _range(op: ops.Range, node: Node, w: Writer) -> str:
    if op.length == 1:
        values = w.integers([op.start])
    else:
        start, stop = (w.add("Reshape", w.integers([dim]), w.integers([])) for dim in (op.start, op.start + op.length))
        values = w.add("Range", start, stop, w.constant(1, "int64"))
    return w.add("Cast", values, to=element_type(op.dtype))


@emit.register
def _cast(op: ops.Cast, node: Node, w: Writer, x: str) -> str:
    return w.add("Cast", x, to=element_type(op.dtype))


@emit.register
def _leaky_relu(op: ops.LeakyRelu, node: Node, w: Writer, x: str) -> str:
    return w.add("LeakyRelu", x, alpha=float(op.slope)) if op.slope else w.add("Relu", x)


@emit.register
def _elu(op: ops.Elu, node: Node, w: Writer, x: str) -> str:
    return w.add("Elu", x, alpha=float(op.alpha))


@emit.register
def _clip(op: ops.Clip, node: Node, w: Writer, x: str) -> str:
    return w.add("Clip", x, w.constant(op.low, node.dtype), w.constant(op.high, node.dtype))


@emit.register
def _mish(op: ops.Mish, node: Node, w: Writer, x: str) -> str:
    if node.dtype == "float16":  # which has too few digits for the subtraction below
        return w.add("Mish", x) if w.opset >= 18 else w.add("Mul", x, w.add("Tanh", w.add("Softplus", x)))
    # tanh(softplus(x)) is 2 / (1 + sigmoid(-x)^2) - 1. onnxruntime's Softplus is slow, and so is its Mish,
    # which is built on it: see benchmarks/mish.py.
    one, two = (w.constant(number, node.dtype) for number in (1, 2))
    s = w.add("Sigmoid", w.add("Neg", x))
    return w.add("Mul", x, w.add("Sub", w.add("Div", two, w.add("Add", w.add("Mul", s, s), one)), one))


def conv_attributes(op: ops.Conv) -> dict[str, Any]:
    return {"group": op.groups, "dilations": op.window.dilations, **_window(op.window)}


def _window(window: Window) -> dict[str, Any]:
    dilations = {"dilations": window.dilations} if max(window.dilations) > 1 else {}
    return {"kernel_shape": window.kernel, "strides": window.strides, "pads": flat_pads(window.pads), **dilations}


def _parameters(w: Writer, node: Node, weight: np.ndarray, bias: np.ndarray) -> tuple[str, str]:
    return w.constant(weight, node.dtype, "weight"), w.constant(bias, node.dtype, "bias")


@emit.register
def _conv(op: ops.Conv, node: Node, w: Writer, x: str) -> str:
    return w.add("Conv", x, *_parameters(w, node, op.weight, op.bias), **conv_attributes(op))


@emit.register
def _conv_transpose(op: ops.ConvTranspose, node: Node, w: Writer, x: str) -> str:
    weight = swap_filters_and_channels(op.weight, op.groups)
    return w.add("ConvTranspose", x, *_parameters(w, node, weight, op.bias), group=op.groups, **_window(op.window))


@emit.register
def _dense(op: ops.Dense, node: Node, w: Writer, x: str) -> str:
    return w.add("Gemm", x, *_parameters(w, node, op.weight, op.bias), transB=1)


@emit.register
def _max_pool(op: ops.MaxPool, node: Node, w: Writer, x: str) -> str:
    return w.add("MaxPool", x, **_window(op.window))


@emit.register
def _avg_pool(op: ops.AvgPool, node: Node, w: Writer, x: str) -> str:
    return w.add("AveragePool", x, count_include_pad=int(op.counts_padding), **_window(op.window))


@emit.register
def _roi_max_pool(op: ops.RoiMaxPool, node: Node, w: Writer, x: str, rois: str) -> str:
    if w.opset > 21:
        raise ConvchainError(f"{node.origin}: onnxruntime has MaxRoiPool only up to opset 21. Give --opset 21 or less.")
    return w.add("MaxRoiPool", x, rois, pooled_shape=op.bins, spatial_scale=float(op.scale))


@emit.register
def _lrn(op: ops.Lrn, node: Node, w: Writer, x: str) -> str:
    return w.add("LRN", x, size=op.size, alpha=float(op.alpha), beta=float(op.beta), bias=float(op.bias))


@emit.register
def _reduce(op: ops.ReduceSum | ops.ReduceMean | ops.ReduceMax, node: Node, w: Writer, x: str) -> str:
    if isinstance(op, ops.ReduceMean) and node.rank > 2 and sorted(op.axes) == list(range(2, node.rank)):
        return w.add("GlobalAveragePool", x)
    if w.opset >= (13 if isinstance(op, ops.ReduceSum) else 18):
        return w.add(type(op).__name__, x, w.integers(op.axes), keepdims=1)
    return w.add(type(op).__name__, x, axes=op.axes, keepdims=1)


@emit.register
def _softmax(op: ops.Softmax, node: Node, w: Writer, x: str) -> str:
    if w.opset >= 13 or all(dim == 1 for dim in node.shape[op.axis + 1 :]):
        return w.add("Softmax", x, axis=op.axis)
    # Before opset 13 a softmax spans all the axes from `axis` on, so the axis must go last.
    swap = list(range(node.rank))
    swap[op.axis], swap[-1] = swap[-1], swap[op.axis]
    return w.add("Transpose", w.add("Softmax", w.add("Transpose", x, perm=swap), axis=node.rank - 1), perm=swap)


@emit.register
def _reshape(op: ops.Reshape | ops.Expand, node: Node, w: Writer, x: str) -> str:
    return w.add(type(op).__name__, x, w.integers(op.shape))


@emit.register
def _transpose(op: ops.Transpose, node: Node, w: Writer, x: str) -> str:
    return w.add("Transpose", x, perm=op.order)


@emit.register
def _slice(op: ops.Slice, node: Node, w: Writer, x: str) -> str:
    # A negative end would count from the far side, so a backward slice is cut to length afterwards.
    end = op.last + 1 if op.step > 0 else _BEFORE_THE_START
    y = w.add("Slice", x, *(w.integers([value]) for value in (op.start, end, op.axis, op.step)))
    if op.step > 0 or op.last == 0:
        return y
    return w.add("Slice", y, *(w.integers([value]) for value in (0, op.length, op.axis, 1)))


@emit.register
def _pad(op: ops.Pad, node: Node, w: Writer, x: str) -> str:
    return w.add("Pad", x, w.integers(flat_pads(op.pads)), w.constant(op.value, node.dtype), mode="constant")


@emit.register
def _space_to_depth(op: ops.SpaceToDepth, node: Node, w: Writer, x: str) -> str:
    return w.add("SpaceToDepth", x, blocksize=op.block)


@emit.register
def _depth_to_space(op: ops.DepthToSpace, node: Node, w: Writer, x: str) -> str:
    return w.add("DepthToSpace", x, blocksize=op.block, mode="CRD" if op.channel_major else "DCR")


@emit.register
def _upsample(op: ops.Upsample, node: Node, w: Writer, x: str) -> str:
    return _resize(ops.Resize(node.shape[2:], "nearest", "asymmetric", "floor", op.factors), node, w, x)


@emit.register
def _resize(op: ops.Resize, node: Node, w: Writer, x: str) -> str:
    absent = w.constant([], "float32") if w.opset < 13 else ""
    target = [w.constant((1, 1, *op.scales), "float32")] if op.scales else [absent, w.integers(node.shape)]
    details: Any = {"nearest": {"nearest_mode": op.rounding}, "cubic": {"cubic_coeff_a": op.cubic_a}}.get(op.mode, {})
    return w.add("Resize", x, absent, *target, mode=op.mode, coordinate_transformation_mode=op.coordinates, **details)


@emit.register
def _grid_sample(op: ops.GridSample, node: Node, w: Writer, x: str, grid: str) -> str:
    mode = op.mode if w.opset >= 20 or op.mode == "nearest" else f"bi{op.mode}"
    return w.add("GridSample", x, grid, mode=mode, padding_mode=op.padding, align_corners=int(op.align_corners))


@emit.register
def _top_k(op: ops.TopK, node: Node, w: Writer, x: str) -> str:
    if op.k == 1:
        return w.add("ArgMax", x, axis=op.axis, keepdims=1)
    return w.add_many("TopK", 2, x, w.integers([op.k]), axis=op.axis)[1]
