"""Emits each op as the Relay operators that Relay's own front ends choose, so that vendors' patterns match."""

import math
from functools import singledispatch

import numpy as np

from convchain.emit import topi
from convchain.emit.dispatch import has_emitter
from convchain.emit.relay.function import Function, tuple_of
from convchain.errors import ConvchainError
from convchain.ir import Node, Op, ops
from convchain.ir.dims import static


def is_lacking(node: Node) -> bool:
    if isinstance(node.op, ops.ConvTranspose):
        window = node.op.window
        return max(window.dilations) > 1 or (node.op.groups > 1 and window.rank != 2)
    return not has_emitter(node.op, emit)


@singledispatch
def emit(op: Op, node: Node, f: Function, *inputs: str) -> str:
    """Add `node` to the function, given the values of its inputs."""
    raise NotImplementedError(f"{type(op).__name__} should have been decomposed")


def _plain(op: Op, node: Node, f: Function, *inputs: str) -> str:
    return f.call(topi.PLAIN[type(op)], *inputs)


for _op_class in topi.PLAIN:
    emit.register(_op_class, _plain)


@emit.register
def _constant(op: ops.Constant, node: Node, f: Function) -> str:
    return f.constant(op.value, "constant")


@emit.register
def _range(op: ops.Range, node: Node, f: Function) -> str:
    return f.constant(op.evaluate(), "range")


@emit.register
def _cast(op: ops.Cast, node: Node, f: Function, x: str) -> str:
    return f.call("cast", x, dtype=op.dtype)


@emit.register
def _softplus(op: ops.Softplus, node: Node, f: Function, x: str) -> str:
    return f.call("add", f.call("nn.relu", x), _log_one_plus_exp(f.call("negative", f.call("abs", x)), node, f))


@emit.register
def _mish(op: ops.Mish, node: Node, f: Function, x: str) -> str:
    # An overflow does no harm here, since tanh takes infinity to 1.
    return f.call("multiply", x, f.call("tanh", _log_one_plus_exp(x, node, f)))


def _log_one_plus_exp(x: str, node: Node, f: Function) -> str:
    return f.call("log", f.call("add", f.call("exp", x), f.constant(np.ones((), node.dtype), "one")))


@emit.register
def _leaky_relu(op: ops.LeakyRelu, node: Node, f: Function, x: str) -> str:
    if op.slope < 0:  # which nn.leaky_relu rejects
        return f.call("maximum", x, f.call("multiply", x, f.constant(np.array(op.slope, node.dtype), "slope")))
    return f.call("nn.leaky_relu", x, alpha=float(op.slope)) if op.slope else f.call("nn.relu", x)


@emit.register
def _prelu(op: ops.PRelu, node: Node, f: Function, x: str, *_: str) -> str:
    return f.call("nn.prelu", x, f.constant(topi.slopes(node), "slope"), axis=1)


@emit.register
def _clip(op: ops.Clip, node: Node, f: Function, x: str) -> str:
    low, high = topi.finite_bounds(op, node.dtype)
    return f.call("clip", x, a_min=low, a_max=high)


@emit.register
def _convolution(op: ops.Conv | ops.ConvTranspose, node: Node, f: Function, x: str) -> str:
    name, attributes = topi.window_operator(op)
    weight = f.constant(topi.kernel(op), "weight")
    y = f.call(f"nn.{name}", x, weight, channels=op.filters, kernel_size=op.window.kernel, **attributes)
    return _with_bias(op, f, y)


@emit.register
def _dense(op: ops.Dense, node: Node, f: Function, x: str) -> str:
    return _with_bias(op, f, f.call("nn.dense", x, f.constant(op.weight, "weight"), units=op.filters))


def _with_bias(op: ops.Linear, f: Function, y: str) -> str:
    return f.call("nn.bias_add", y, f.constant(op.bias, "bias")) if op.bias.any() else y


@emit.register
def _matmul(op: ops.MatMul, node: Node, f: Function, *operands: str) -> str:
    batch = static(node.shape[:-2])

    def stacked(value: str, x: Node) -> str:
        if x.shape[:-2] != batch:
            value = f.call("broadcast_to", value, shape=(*batch, *x.shape[-2:]))
        return f.call("reshape", value, newshape=(math.prod(batch), *x.shape[-2:]))

    a, b = map(stacked, operands, node.inputs, strict=True)
    product = f.call("nn.batch_matmul", a, f.call("transpose", b, axes=(0, 2, 1)), transpose_b=True)
    return f.call("reshape", product, newshape=node.shape)


@emit.register
def _pool(op: ops.MaxPool | ops.AvgPool, node: Node, f: Function, x: str) -> str:
    name, attributes = topi.window_operator(op)
    return f.call(f"nn.{name}", x, **attributes)


@emit.register
def _lrn(op: ops.Lrn, node: Node, f: Function, x: str) -> str:
    return f.call("nn.lrn", x, size=op.size, alpha=float(op.alpha), beta=float(op.beta), bias=float(op.bias))


@emit.register
def _reduce(op: ops.ReduceSum | ops.ReduceMean | ops.ReduceMax, node: Node, f: Function, x: str) -> str:
    if node.rank == 4 and sorted(op.axes) == [2, 3] and not isinstance(op, ops.ReduceSum):
        return f.call("nn.global_max_pool2d" if isinstance(op, ops.ReduceMax) else "nn.global_avg_pool2d", x)
    return f.call(topi.REDUCTIONS[type(op)], x, axis=op.axes, keepdims=True)


@emit.register
def _softmax(op: ops.Softmax, node: Node, f: Function, x: str) -> str:
    return f.call("nn.softmax", x, axis=op.axis)


@emit.register
def _reshape(op: ops.Reshape, node: Node, f: Function, x: str) -> str:
    return f.call("reshape", x, newshape=op.shape)


@emit.register
def _expand(op: ops.Expand, node: Node, f: Function, x: str) -> str:
    return f.call("broadcast_to", x, shape=op.shape)


@emit.register
def _transpose(op: ops.Transpose, node: Node, f: Function, x: str) -> str:
    return f.call("transpose", x, axes=op.order)


@emit.register
def _slice(op: ops.Slice, node: Node, f: Function, x: str) -> str:
    begin, end, stride = topi.forward_bounds(op, node.inputs[0].shape[op.axis])
    forward = x if op.step > 0 else f.call("reverse", x, axis=op.axis)
    return f.call("strided_slice", forward, begin=[begin], end=[end], strides=[stride], axes=[op.axis])


@emit.register
def _concat(op: ops.Concat, node: Node, f: Function, *parts: str) -> str:
    return f.call("concatenate", tuple_of(parts), axis=op.axis)


@emit.register
def _pad(op: ops.Pad, node: Node, f: Function, x: str) -> str:
    return f.call("nn.pad", x, f.constant(np.array(op.value, node.dtype), "border"), pad_width=op.pads)


@emit.register
def _gather(op: ops.Gather, node: Node, f: Function, x: str, indices: str) -> str:
    return f.call("take", x, indices, axis=op.axis)


@emit.register
def _gather_elements(op: ops.GatherElements, node: Node, f: Function, x: str, indices: str) -> str:
    return f.call("gather", x, indices, axis=op.axis)


@emit.register
def _space_to_depth(op: ops.SpaceToDepth, node: Node, f: Function, x: str) -> str:
    return f.call("nn.space_to_depth", x, block_size=op.block)


@emit.register
def _depth_to_space(op: ops.DepthToSpace, node: Node, f: Function, x: str) -> str:
    return f.call("nn.depth_to_space", x, block_size=op.block, mode="CRD" if op.channel_major else "DCR")


@emit.register
def _upsample(op: ops.Upsample, node: Node, f: Function, x: str) -> str:
    if node.rank == 4 and node.dtype == "float32":  # nn.upsampling converts every value to float32
        return f.call("nn.upsampling", x, scale_h=float(op.factors[0]), scale_w=float(op.factors[1]))
    for axis, factor in enumerate(op.factors, start=2):
        x = f.call("repeat", x, repeats=factor, axis=axis)
    return x


@emit.register
def _resize(op: ops.Resize, node: Node, f: Function, x: str) -> str:
    return f.call("image.resize2d", x, **topi.bilinear_attributes(op), roi=[0.0] * 4)


@emit.register
def _top_k(op: ops.TopK, node: Node, f: Function, x: str) -> str:
    if op.k == 1:
        return f.call("cast", f.call("argmax", x, axis=[op.axis], keepdims=True), dtype="int64")
    return f.call("topk", x, k=op.k, axis=op.axis, ret_type="indices", dtype="int64")


@emit.register
def _nms(op: ops.Nms, node: Node, f: Function, boxes: str, labels: str) -> str:
    """Relay takes rows of class, score and box, and fills those that it suppresses with -1."""
    if op.distance_power is not None:
        raise ConvchainError(
            f"{node.origin}: this model's nms_kind measures distances, and Relay's NMS knows plain IoU alone. "
            "Use --head boxes or --to tvm, or accept plain IoU with --nms iou."
        )
    batch, count = static(node.shape)
    places = np.tile(np.arange(count, dtype=np.int32), (batch, 1))
    falling_scores = f.constant((count - places[..., None]).astype(np.float32), "ranks")
    classes = f.call("reshape", labels, newshape=(batch, count, 1))
    # Relay's NMS also suppresses an overlap that equals the threshold, and does nothing for a threshold of 0.
    above = max(np.nextafter(np.float32(op.threshold), np.float32(2)), np.finfo(np.float32).tiny)
    rows = f.call(
        "vision.non_max_suppression",
        f.call("concatenate", tuple_of([classes, falling_scores, boxes]), axis=2),
        f.constant(np.full(batch, count, np.int32), "counts"),
        f.constant(places, "places"),
        "-1",
        f.constant(np.array(above), "threshold"),
        return_indices=False,
        attrs_type_key="relay.attrs.NonMaximumSuppressionAttrs",  # this operator does not declare it
    )
    kept = f.call("strided_slice", rows, begin=[0], end=[1], strides=[1], axes=[2])
    return f.call("greater", f.call("reshape", kept, newshape=node.shape), "-1f")
