"""Pooling, and the unpooling that undoes it."""

from collections.abc import Sequence
from dataclasses import replace

from convchain.artifact.caffe_schema import rounded_up
from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, image, require_shape
from convchain.importers.caffe.message import Message
from convchain.importers.caffe.net import Declared
from convchain.importers.caffe.resizing import ASCEND_FIELDS, CAFFE_PLUS_FIELDS, upsampled
from convchain.ir import Node, Shape, ShapeError, Window, ops
from convchain.ir.build import concat, flatten, pad_axis, pad_spatial, reshape
from convchain.ir.dims import ceil_div, is_static, shape_text, static
from convchain.ir.graph import LARGEST_FLOAT
from convchain.ir.unpooling import max_mask, unpooled

_SEGNET_FIELDS = ("scale", "scale_h", "scale_w", "pad_out_h", "pad_out_w", "upsample_h", "upsample_w")


@kind(
    "Pooling",
    "pooling_param",
    "pool kernel_size kernel_h kernel_w stride stride_h stride_w pad pad_h pad_w global_pooling round_mode ceil_mode",
)
def pooling(layer: CaffeLayer, x: Node) -> list[Node]:
    """MAX, with or without its mask, and AVE."""
    param, size = layer.param, image(x)[2:]
    is_max, has_mask = _is_max(param), layer.top_count == 2
    strides, pads = layer.pair("stride", "stride", 1), layer.pair("pad", "pad", 0, least=0)
    if param.flag("global_pooling"):
        if strides != (1, 1) or any(pads) or any(key.startswith("kernel") for key in param.fields):
            raise param.error("global_pooling", "global_pooling takes no kernel size, stride or padding.")
        if not has_mask:
            return [(ops.ReduceMax if is_max else ops.ReduceMean)((2, 3))(x)]
        kernel = _fixed(size)
    else:
        kernel = layer.pair("kernel_size", "kernel", None)

    declared = _declared_window(kernel, strides, pads)
    rounds_up = param.choice("round_mode", ("CEIL", "FLOOR"), "CEIL") == "CEIL" and param.flag("ceil_mode", True)
    window = rounded_up(declared) if rounds_up else declared
    if layer.context.sizing == "darknet2caffe" and _is_patched(param):
        window = replace(window, pads=tuple((before, after + 1) for before, after in window.pads))
    window = _tightened(window, size)
    y = _pooled(x, window, is_max)
    if not (is_max and has_mask):
        return [y]
    mask = max_mask(x, window)
    layer.context.masks[mask] = window, size
    return [y, mask]


@kind("SPP", "spp_param", "pyramid_height pool")
def spp(layer: CaffeLayer, x: Node) -> Node:
    """Spatial pyramid pooling, at a fixed input size."""
    size, levels = _fixed(image(x)[2:]), []
    for level in range(layer.param.integer("pyramid_height", least=1)):
        bins = 2**level
        kernel = [ceil_div(extent, bins) for extent in size]
        pads = [(side * bins - extent + 1) // 2 for side, extent in zip(kernel, size, strict=True)]
        window = _tightened(rounded_up(_declared_window(kernel, kernel, pads)), size)
        levels.append(_pooled(x, window, _is_max(layer.param)))
    return concat([flatten(level) for level in levels], 1) if len(levels) > 1 else levels[0]


@kind(
    "Upsample",
    "upsample_param",
    " ".join([*_SEGNET_FIELDS, *ASCEND_FIELDS, *CAFFE_PLUS_FIELDS]),
    fork="darknet2caffe, Ascend, caffe_plus, SegNet",
)
def upsample(layer: CaffeLayer, x: Node, mask: Node | None = None) -> Node:
    """Nearest or bilinear, [by its fields](#forks-that-reuse-a-name), or unpooling by the mask of a Pooling layer."""
    param, (batch, channels, *pooled) = layer.param, image(x)
    if mask is None or any(key in param for key in CAFFE_PLUS_FIELDS):
        return upsampled(layer, x, like=mask)

    param.check_fields(_SEGNET_FIELDS)
    if mask not in layer.context.masks:
        raise ShapeError("its second bottom must be the second top of a MAX Pooling layer.")
    require_shape(mask.shape, x.shape)
    size: Shape
    if "upsample_h" in param and "upsample_w" in param:
        size = layer.pair("", "upsample", None)
    else:
        factors, cuts = layer.pair("scale", "scale", 2), (param.flag("pad_out_h"), param.flag("pad_out_w"))
        size = tuple(extent * factor - int(cut) for extent, factor, cut in zip(pooled, factors, cuts, strict=True))
    y = unpooled(x, mask, *layer.context.masks[mask])
    # The mask holds flat indices, so in a plane of another width they name other cells, as in SegNet.
    spare = size[0] * size[1] - y.shape[2] * y.shape[3]
    if isinstance(spare, int) and spare:
        if spare < 0:
            raise ShapeError(
                f"its result of {size[0]}x{size[1]} is smaller than the {y.shape[2]}x{y.shape[3]} "
                "that the mask was made from."
            )
        y = pad_axis(reshape(y, batch, channels, y.shape[2] * y.shape[3]), 2, 0, spare)
    return reshape(y, batch, channels, *size)


def patched_pools(layers: Sequence[Declared]) -> list[Declared]:
    """The layers that darknet2caffe's patch would change, if it would make sense for all of them."""
    pools = [(layer, layer.message.child("pooling_param")) for layer in layers if layer.type == "Pooling"]
    changed = [(layer, param) for layer, param in pools if _is_patched(param)]
    like_darknet = all(_is_max(param) and param.integer("stride", 1) == 1 for _, param in changed)
    return [layer for layer, _ in changed] if like_darknet else []


def _is_patched(param: Message) -> bool:
    return "kernel_size" in param and (param.integer("kernel_size") - param.integer("stride", 1)) % 2 == 1


def _is_max(param: Message) -> bool:
    method = param.choice("pool", ("MAX", "AVE", "STOCHASTIC"), "MAX")
    if method == "STOCHASTIC":
        raise param.error("pool", "STOCHASTIC pooling is not supported; Caffe itself runs it only on a GPU.")
    return method == "MAX"


def _fixed(size: Shape) -> tuple[int, ...]:
    if not is_static(size):
        raise ShapeError(f"its window depends on the input's size, {shape_text(size)}, so --size cannot be dynamic.")
    return static(size)


def _declared_window(kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int]) -> Window:
    if any(pad >= side for pad, side in zip(pads, kernel, strict=True)):
        raise ShapeError(f"the padding {list(pads)} must be less than the kernel size {list(kernel)}.")
    return Window(tuple(kernel), tuple(strides), (1, 1), tuple((pad, pad) for pad in pads))


def _tightened(window: Window, size: Shape) -> Window:
    """Where the size is known, the same windows with no more overhang than the last one needs."""
    pads = []
    for axis, count in enumerate(window.output_size(size)):
        before, after = window.pads[axis]
        needed = (count - 1) * window.strides[axis] + window.kernel[axis] - before - size[axis]
        pads.append((before, max(before, needed) if isinstance(needed, int) and after > before else after))
    return replace(window, pads=tuple(pads))


def _pooled(x: Node, window: Window, is_max: bool) -> Node:
    declared = tuple((before, min(before, after)) for before, after in window.pads)
    overhang = tuple((0, max(after - before, 0)) for before, after in window.pads)
    if any(after >= side for (_, after), side in zip(window.pads, window.kernel, strict=True)):
        if not is_max:
            raise ShapeError(
                f"with a kernel of {list(window.kernel)} and strides of {list(window.strides)} on "
                f"{shape_text(x.shape)}, its last window can lie wholly outside the input, "
                "where Caffe's average is undefined."
            )
        return ops.MaxPool(window.unpadded)(pad_spatial(x, window.pads, -LARGEST_FLOAT))
    if is_max:
        return ops.MaxPool(window)(x)
    # Declared padding counts in an average, and the overhang from rounding up does not.
    if declared == window.pads:
        return ops.AvgPool(window, counts_padding=True)(x)
    return ops.AvgPool(replace(window, pads=overhang))(pad_spatial(x, declared, 0))
