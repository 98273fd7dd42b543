"""Convolutions and the other layers that are mostly weights."""

import numpy as np

from convchain.importers.caffe import vendors
from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, channels, image
from convchain.ir import Node, ShapeError, Window, constant, ops
from convchain.ir.build import patches, reshape
from convchain.ir.dims import shape_text, volume
from convchain.ir.ops.linear import swap_filters_and_channels

_FILLERS = "weight_filler bias_filler"
_CONVOLUTION = (
    "convolution_param",
    "num_output bias_term kernel_size kernel_h kernel_w stride stride_h stride_w pad pad_h pad_w dilation group axis "
    f"force_nd_im2col {_FILLERS} {vendors.CONVOLUTION_FIELDS}",
)


@kind("Convolution", *_CONVOLUTION)
@kind("DepthwiseConvolution", *_CONVOLUTION, fork="MobileNet")
def convolution(layer: CaffeLayer, x: Node, *others: Node) -> list[Node]:
    """Over any number of axes. Several bottoms share the filters."""
    return _convolved(layer, [x, *others], _convolution(layer, _batched(layer, x), layer.param.integer("group", 1, 1)))


@kind("ConvolutionDepthwise", *_CONVOLUTION, fork="ShuffleNet")
def depthwise(layer: CaffeLayer, x: Node) -> list[Node]:
    """One group for each channel, whatever `group` says."""
    return _convolved(layer, [x], _convolution(layer, _batched(layer, x), channels(x)))


@kind("Deconvolution", *_CONVOLUTION)
def deconvolution(layer: CaffeLayer, x: Node, *others: Node) -> list[Node]:
    """The transposed convolution."""
    batched, groups = _batched(layer, x), layer.param.integer("group", 1, least=1)
    window, (inputs, filters) = _window(layer, batched), _per_group(layer, batched, groups)
    stored = layer.blob("kernel", (groups * inputs, filters, *window.kernel), "weight_filler")
    kernel = swap_filters_and_channels(stored, groups)
    return _convolved(layer, [x, *others], ops.ConvTranspose(kernel, layer.bias(len(kernel)), window, groups))


@kind("Im2col", *_CONVOLUTION)
def im2col(layer: CaffeLayer, x: Node) -> list[Node]:
    """Each window's values as channels."""
    batched = _batched(layer, x)
    window, count = _window(layer, batched), channels(batched)
    layer.context.weights.reserve((count * window.taps, *window.kernel))
    return _convolved(layer, [x], patches(count, window))


@kind("InnerProduct", "inner_product_param", f"num_output bias_term axis transpose {_FILLERS}")
def inner_product(layer: CaffeLayer, x: Node) -> Node:
    """Of all axes from `axis` on."""
    axis, filters = layer.axis(x), layer.param.integer("num_output", least=1)
    inputs = volume(x.shape[axis:])
    if layer.param.flag("transpose"):
        weight = layer.blob("kernel", (inputs, filters), "weight_filler").T.copy()
    else:
        weight = layer.blob("kernel", (filters, inputs), "weight_filler")
    return dense(x, axis, weight, layer.bias(filters))


@kind("Embed", "embed_param", f"num_output input_dim bias_term {_FILLERS}")
def embed(layer: CaffeLayer, indices: Node) -> Node:
    """An index outside the table takes its nearest row."""
    rows, width = (layer.param.integer(key, least=1) for key in ("input_dim", "num_output"))
    table = layer.blob("kernel", (rows, width), "weight_filler") + layer.bias(width)
    return reshape(_rows(constant(table), reshape(indices, volume(indices.shape))), *indices.shape, width)


@kind("BatchReindex")
def batch_reindex(layer: CaffeLayer, x: Node, indices: Node) -> Node:
    """An index outside the batch takes its nearest sample."""
    return _rows(x, indices)


@kind("Parameter", "parameter_param", "shape")
def parameter(layer: CaffeLayer) -> Node:
    """A learned constant."""
    return constant(layer.blob("kernel", layer.param.child("shape").dims()))


def dense(x: Node, axis: int, weight: np.ndarray, bias: np.ndarray) -> Node:
    matrix = reshape(x, volume(x.shape[:axis]), volume(x.shape[axis:]))
    return reshape(ops.Dense(weight, bias)(matrix), *x.shape[:axis], len(weight))


def _rows(table: Node, indices: Node) -> Node:
    """Caffe reads out of bounds where an index is wrong; a converted model must not."""
    if not table.rank:
        raise ShapeError("a scalar has no samples to pick from.")
    within = ops.Min()(ops.Max()(indices, 0), ops.Range(table.shape[0] - 1, 1)())
    return ops.Gather(0)(table, ops.Cast("int64")(within))


def _batched(layer: CaffeLayer, x: Node) -> Node:
    """`x` with all axes before the channels merged into one."""
    axis = layer.axis(x)
    if axis == x.rank - 1:
        raise ShapeError(f"the input {shape_text(x.shape)} has no axis after its channels to slide along.")
    return x if axis == 1 else reshape(x, volume(x.shape[:axis]), *x.shape[axis:])


def _convolved(layer: CaffeLayer, bottoms: list[Node], op: ops.Convolution) -> list[Node]:
    axis = layer.axis(bottoms[0])
    results = [op(_batched(layer, x)) for x in bottoms]
    if axis == 1:
        return results
    return [reshape(y, *x.shape[:axis], *y.shape[1:]) for x, y in zip(bottoms, results, strict=True)]


def _convolution(layer: CaffeLayer, x: Node, groups: int) -> ops.Conv:
    window, (inputs, filters) = _window(layer, x), _per_group(layer, x, groups)
    kernel = layer.blob("kernel", (groups * filters, inputs, *window.kernel), "weight_filler")
    return ops.Conv(kernel, layer.bias(len(kernel)), window, groups)


def _per_group(layer: CaffeLayer, x: Node, groups: int) -> tuple[int, int]:
    """How many input channels and how many filters each group has."""
    inputs, filters = channels(x), layer.param.integer("num_output", least=1)
    if inputs % groups or filters % groups:
        raise layer.param.error("group", f"{groups} groups do not divide {inputs} channels and {filters} filters.")
    return inputs // groups, filters // groups


def _window(layer: CaffeLayer, x: Node) -> Window:
    param, rank = layer.param, x.rank - 2

    def per_axis(key: str, prefix: str, default: int | None, least: int = 1) -> tuple[int, ...]:
        if f"{prefix}_h" in param or f"{prefix}_w" in param:
            image(x)
            return layer.pair(key, prefix, default, least)
        values = param.integers(key, least) or [param.integer(key, default)]
        if len(values) not in (1, rank):
            raise param.error(key, f"{key} has {len(values)} values. Give one, or one for each of the {rank} axes.")
        return tuple(values * (rank // len(values)))

    return Window(
        per_axis("kernel_size", "kernel", None),
        per_axis("stride", "stride", 1),
        per_axis("dilation", "dilation", 1),
        tuple((pad, pad) for pad in per_axis("pad", "pad", 0, least=0)),
    )
