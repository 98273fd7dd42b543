"""Layers that normalise, scale and shift."""

import numpy as np

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import Layer, channels, image, require_shape
from convchain.ir import Node, Shape, ShapeError, Window, constant, ops
from convchain.ir.build import per_channel, reshape
from convchain.ir.dims import shape_text

_NVCAFFE_FIELDS = ("scale_bias", "scale_filler", "bias_filler")
_NVCAFFE_LEAST_EPS = 1e-5
_SEGNET_EPS = 1e-9


@kind(
    "BatchNorm",
    "batch_norm_param",
    f"use_global_stats eps moving_average_fraction {' '.join(_NVCAFFE_FIELDS)}",
    in_place=True,
)
def batch_norm(layer: Layer, x: Node) -> Node:
    """With stored statistics or the batch's. NVCaffe's has its own scale and bias."""
    param, eps = layer.param, layer.param.number("eps", 1e-5)
    planes = reshape(x, *x.shape, 1) if x.rank == 1 else x
    count, uses_stored = channels(planes), param.flag("use_global_stats", not layer.declared.is_training)
    is_affine = param.flag("scale_bias") or "scale_filler" in param or "bias_filler" in param
    if uses_stored or is_affine or layer.context.weights.own(layer.declared):
        mean, variance = (layer.blob(role, [count]).astype("f8") for role in ("mean", "variance"))
        (factor,) = layer.blob("factor", [1])
    if any(key in param for key in _NVCAFFE_FIELDS):
        factor, eps = 1, max(eps, _NVCAFFE_LEAST_EPS)

    if uses_stored:
        share = 1 / float(factor) if factor else 0
        y = _standardised(planes, mean * share, variance * share + eps)
    else:
        y = _standardised_by_batch(layer, planes, eps)
    if is_affine:
        y = _affine(y, layer.blob("scale", [count], "scale_filler", 1), layer.blob("bias", [count], "bias_filler"))
    return reshape(y, *x.shape) if x.rank == 1 else y


@kind(
    "BN",
    "bn_param",
    "bn_mode eps frozen momentum scale_filler shift_filler slope_filler bias_filler",
    fork="SegNet, PSPNet",
    in_place=True,
)
def bn(layer: Layer, x: Node) -> Node:
    """SegNet's has two blobs, and PSPNet's four."""
    param, shape = layer.param, (1, channels(x), 1, 1)
    stored = len(layer.context.weights.own(layer.declared))
    is_pspnet = stored > 2 if stored else not set(param.fields) <= {"bn_mode", "scale_filler", "shift_filler"}
    if is_pspnet:
        scale, shift = layer.blob("scale", shape, "slope_filler"), layer.blob("bias", shape, "bias_filler")
        mean, variance = (layer.blob(role, shape).astype("f8") for role in ("mean", "variance"))
        x = _standardised(x, mean, variance + param.number("eps", 1e-5))
    else:
        scale, shift = layer.blob("scale", shape, "scale_filler"), layer.blob("bias", shape, "shift_filler")
        if param.choice("bn_mode", ("LEARN", "INFERENCE"), "LEARN") == "LEARN":
            x = _standardised_by_batch(layer, x, _SEGNET_EPS)
    return _affine(x, scale, shift)


@kind("Scale", "scale_param", "axis num_axes bias_term filler bias_filler", in_place=True)
def scale(layer: Layer, x: Node, factor: Node | None = None) -> Node:
    """By a blob or by a second bottom, lined up at `axis`."""
    factor = factor or constant(layer.blob("scale", _blob_shape(layer, x), "filler", 1))
    y = x * _lined_up(layer, factor, x)
    if layer.param.flag("bias_term"):
        y += _lined_up(layer, constant(layer.blob("bias", factor.shape, "bias_filler")), x)
    return y


@kind("Bias", "bias_param", "axis num_axes filler", in_place=True)
def bias(layer: Layer, x: Node, addend: Node | None = None) -> Node:
    """As Scale, with an addition."""
    return x + _lined_up(layer, addend or constant(layer.blob("bias", _blob_shape(layer, x), "filler")), x)


@kind("Axpy", fork="SENet")
def axpy(layer: Layer, gate: Node, x: Node, y: Node) -> Node:
    """`a * x + y`, with one `a` for each sample and channel."""
    require_shape(y.shape, image(x))
    require_shape(gate.shape, (*x.shape[:2], 1, 1)[: max(gate.rank, 2)])
    return x * reshape(gate, *x.shape[:2], 1, 1) + y


@kind("LRN", "lrn_param", "local_size alpha beta k norm_region")
def lrn(layer: Layer, x: Node) -> Node:
    """Across channels or within each."""
    param, _ = layer.param, image(x)
    size, alpha, beta = param.integer("local_size", 5, least=1), param.number("alpha", 1), param.number("beta", 0.75)
    if size % 2 == 0:
        raise param.error("local_size", f"local_size must be odd, not {size}.")
    if param.choice("norm_region", ("ACROSS_CHANNELS", "WITHIN_CHANNEL"), "ACROSS_CHANNELS") == "ACROSS_CHANNELS":
        return ops.Lrn(size, alpha, beta, param.number("k", 1))(x)
    mean_square = ops.AvgPool(Window.square(size, pad=size // 2), counts_padding=True)(x * x)
    return x * ops.Pow()(mean_square * alpha + 1, -beta)


@kind("MVN", "mvn_param", "normalize_variance across_channels eps", in_place=True)
def mvn(layer: Layer, x: Node) -> Node:
    """Mean and variance of each sample, or of each of its channels."""
    x = reshape(x, *x.shape, *[1] * (4 - x.rank))
    image(x)
    mean = ops.ReduceMean((1, 2, 3) if layer.param.flag("across_channels") else (2, 3))
    centred = x - mean(x)
    if not layer.param.flag("normalize_variance", True):
        return centred
    return centred / (ops.Sqrt()(mean(centred * centred)) + layer.param.number("eps", 1e-9))


@kind("Normalize", "norm_param", "across_spatial channel_shared eps scale_filler", fork="SSD", in_place=True)
def normalize(layer: Layer, x: Node) -> Node:
    """To a length of 1, times a learned scale."""
    param, count = layer.param, channels(x)
    axes = tuple(range(1, x.rank)) if param.flag("across_spatial", True) else (1,)
    gain = layer.blob("scale", [] if param.flag("channel_shared", True) else [count], "scale_filler", 1)
    return x / ops.Sqrt()(ops.ReduceSum(axes)(x * x) + param.number("eps", 1e-10)) * per_channel(gain, x)


@kind("Softmax", "softmax_param", "axis", in_place=True)
def softmax(layer: Layer, x: Node) -> Node:
    """Over one axis."""
    return ops.Softmax(layer.axis(x))(x)


def _affine(x: Node, gain: np.ndarray, shift: np.ndarray) -> Node:
    return x * per_channel(gain, x) + per_channel(shift, x)


def _standardised(x: Node, mean: np.ndarray, variance: np.ndarray) -> Node:
    if variance.min() <= 0:
        raise ShapeError(f"a stored variance plus eps is {variance.min():g}. The weights are damaged.")
    return _affine(x, variance**-0.5, -mean * variance**-0.5)


def _standardised_by_batch(layer: Layer, x: Node, eps: float) -> Node:
    layer.note("it normalises by the statistics of each batch, not by stored ones", "so does the converted model")
    mean = ops.ReduceMean((0, *range(2, x.rank)))
    centred = x - mean(x)
    return centred / ops.Sqrt()(mean(centred * centred) + eps)


def _blob_shape(layer: Layer, x: Node) -> Shape:
    count = layer.param.integer("num_axes", 1, least=-1)
    rest = x.shape[layer.axis(x) :] if count else ()
    if count > len(rest):
        raise layer.param.error("num_axes", f"{shape_text(x.shape)} does not have {count} axes from that axis on.")
    return rest if count == -1 else rest[:count]


def _lined_up(layer: Layer, operand: Node, x: Node) -> Node:
    axis = layer.axis(x) if operand.rank else 0
    require_shape(operand.shape, x.shape[axis : axis + operand.rank])
    return reshape(operand, *[1] * axis, *operand.shape, *[1] * (x.rank - axis - operand.rank))
