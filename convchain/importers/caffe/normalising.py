"""Layers that normalise, scale and shift."""

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, channels, image, require_shape
from convchain.ir import Node, Shape, Window, constant, ops
from convchain.ir.build import per_channel, reshape
from convchain.ir.dims import shape_text


@kind("Scale", "scale_param", "axis num_axes bias_term filler bias_filler", in_place=True)
def scale(layer: CaffeLayer, x: Node, factor: Node | None = None) -> Node:
    """By a blob or by a second bottom, lined up at `axis`."""
    factor = factor or constant(layer.blob("scale", _blob_shape(layer, x), "filler", 1))
    y = x * _lined_up(layer, factor, x)
    if layer.param.flag("bias_term"):
        y += _lined_up(layer, constant(layer.blob("bias", factor.shape, "bias_filler")), x)
    return y


@kind("Bias", "bias_param", "axis num_axes filler", in_place=True)
def bias(layer: CaffeLayer, x: Node, addend: Node | None = None) -> Node:
    """As Scale, with an addition."""
    return x + _lined_up(layer, addend or constant(layer.blob("bias", _blob_shape(layer, x), "filler")), x)


@kind("Axpy", fork="SENet")
def axpy(layer: CaffeLayer, gate: Node, x: Node, y: Node) -> Node:
    """`a * x + y`, with one `a` for each sample and channel."""
    require_shape(y.shape, image(x))
    require_shape(gate.shape, (*x.shape[:2], 1, 1)[: max(gate.rank, 2)])
    return x * reshape(gate, *x.shape[:2], 1, 1) + y


@kind("LRN", "lrn_param", "local_size alpha beta k norm_region")
def lrn(layer: CaffeLayer, x: Node) -> Node:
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
def mvn(layer: CaffeLayer, x: Node) -> Node:
    """Mean and variance of each sample, or of each of its channels."""
    x = reshape(x, *x.shape, *[1] * (4 - x.rank))
    image(x)
    mean = ops.ReduceMean((1, 2, 3) if layer.param.flag("across_channels") else (2, 3))
    centred = x - mean(x)
    if not layer.param.flag("normalize_variance", True):
        return centred
    return centred / (ops.Sqrt()(mean(centred * centred)) + layer.param.number("eps", 1e-9))


@kind("Normalize", "norm_param", "across_spatial channel_shared eps scale_filler", fork="SSD", in_place=True)
def normalize(layer: CaffeLayer, x: Node) -> Node:
    """To a length of 1, times a learned scale."""
    param, count = layer.param, channels(x)
    axes = tuple(range(1, x.rank)) if param.flag("across_spatial", True) else (1,)
    gain = layer.blob("scale", [] if param.flag("channel_shared", True) else [count], "scale_filler", 1)
    return x / ops.Sqrt()(ops.ReduceSum(axes)(x * x) + param.number("eps", 1e-10)) * per_channel(gain, x)


@kind("Softmax", "softmax_param", "axis", in_place=True)
def softmax(layer: CaffeLayer, x: Node) -> Node:
    """Over one axis."""
    return ops.Softmax(layer.axis(x))(x)


def _blob_shape(layer: CaffeLayer, x: Node) -> Shape:
    count = layer.param.integer("num_axes", 1, least=-1)
    rest = x.shape[layer.axis(x) :] if count else ()
    if count > len(rest):
        raise layer.param.error("num_axes", f"{shape_text(x.shape)} does not have {count} axes from that axis on.")
    return rest if count == -1 else rest[:count]


def _lined_up(layer: CaffeLayer, operand: Node, x: Node) -> Node:
    axis = layer.axis(x) if operand.rank else 0
    require_shape(operand.shape, x.shape[axis : axis + operand.rank])
    return reshape(operand, *[1] * axis, *operand.shape, *[1] * (x.rank - axis - operand.rank))
