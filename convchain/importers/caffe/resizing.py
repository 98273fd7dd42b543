"""The forks' layers that bring an image to another size by reading between its cells."""

from collections.abc import Callable, Sequence

import numpy as np

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, image
from convchain.importers.caffe.message import Message
from convchain.importers.caffe.net import Declared
from convchain.ir import Node, Shape, ShapeError, ops
from convchain.ir.build import narrow, take
from convchain.ir.dims import exact_quotient, is_static, static

# The fields of an Upsample without a mask. They tell its fork.
ASCEND_FIELDS = ("stride", "stride_h", "stride_w")
CAFFE_PLUS_FIELDS = ("height", "width", "height_scale", "width_scale", "mode")


def upsampled(layer: CaffeLayer, x: Node, like: Node | None) -> Node:
    param = layer.param
    if any(key in param for key in CAFFE_PLUS_FIELDS):
        param.check_fields(CAFFE_PLUS_FIELDS)
        size = image(like)[2:] if like else _new_size(param, x, ("height", "width"), ("height_scale", "width_scale"))
        if param.choice("mode", ("NEAREST", "BILINEAR"), "BILINEAR") == "BILINEAR":
            return ops.Resize(size, "linear", "align_corners")(x)
        return _nearest(x, size, lambda cells, old, new: cells * old // new)

    param.check_fields(["scale", *ASCEND_FIELDS])
    scale = param.number("scale", 1)
    if any(key in param for key in ASCEND_FIELDS):
        if scale != 1:
            raise param.error(
                "scale",
                "beside a stride, some read scale as the size and some as a factor on the values. Remove it: "
                "give the size as stride, and any factor in a Power layer after this one.",
            )
        return ops.Upsample(layer.pair("stride", "stride", None))(x)
    if scale != int(scale):
        raise param.error("scale", f"scale must be a whole number, not {scale:g}.")
    return ops.Upsample((int(scale),) * 2)(x)


@kind("DeephiResize", "deephi_resize_param", "scale_h scale_w new_height new_width resize_type use_dpu", fork="Xilinx")
def deephi_resize(layer: CaffeLayer, x: Node) -> Node:
    """As OpenCV's `resize`, nearest by default, or bilinear."""
    param = layer.param
    size = _new_size(param, x, ("new_height", "new_width"), ("scale_h", "scale_w"))
    if param.flag("use_dpu"):
        raise param.error("use_dpu", "use_dpu imitates an FPGA in 8-bit integers. Remove it to resize in fp32.")
    if param.choice("resize_type", ("BILINEAR", "NEAREST"), "NEAREST") == "BILINEAR":
        return ops.Resize(size, "linear", "half_pixel")(x)
    # OpenCV multiplies by a reciprocal in float64, which can fall just short of a whole number.
    return _nearest(x, size, lambda cells, old, new: np.floor(cells * (1 / (new / old))))


@kind(
    "Interp",
    "interp_param",
    "height width zoom_factor shrink_factor pad_beg pad_end use_blob_size",
    fork="DeepLab, PSPNet",
)
def interp(layer: CaffeLayer, x: Node, like: Node | None = None) -> Node:
    """Bilinear, with aligned corners. A second bottom gives the size."""
    param, _ = layer.param, image(x)
    before, after = (-param.integer(key, 0, least=-(2**31)) for key in ("pad_beg", "pad_end"))
    if min(before, after) < 0:
        raise param.error(
            None, f"pad_beg and pad_end can only crop, so they must not be positive: {-before}, {-after}."
        )
    for axis in (2, 3):
        x = narrow(x, axis, before, x.shape[axis] - before - after)
    factors = sum(key in param for key in ("shrink_factor", "zoom_factor"))
    size: Shape
    if param.flag("use_blob_size", like is not None):
        if like is None:
            raise param.error("use_blob_size", "use_blob_size needs a second bottom, which gives the size.")
        size = image(like)[2:]
    elif factors == 0 or (factors == 2 and "height" in param and "width" in param):
        size = param.integer("height", least=1), param.integer("width", least=1)
    elif layer.context.sizing == "OpenVINO" and "shrink_factor" not in param:
        size = tuple(extent * param.integer("zoom_factor", least=1) for extent in x.shape[2:])
    else:
        shrink, zoom = (param.integer(key, 1, least=1) for key in ("shrink_factor", "zoom_factor"))
        size = tuple((extent - 1) // shrink * zoom + 1 for extent in x.shape[2:])
    return ops.Resize(size, "linear", "align_corners")(x)


def zooming_layers(layers: Sequence[Declared]) -> list[Declared]:
    return [
        layer for layer in layers if layer.type == "Interp" and "zoom_factor" in layer.message.child("interp_param")
    ]


def _new_size(param: Message, x: Node, size_keys: tuple[str, str], scale_keys: tuple[str, str]) -> Shape:
    """The height and width that the fields give, or else those of `x` times their scales, rounded down."""
    if any(key in param for key in size_keys):
        return tuple(param.integer(key, least=1) for key in size_keys)
    size = []
    for key, extent in zip(scale_keys, image(x)[2:], strict=True):
        scale = param.number(key)
        if scale == int(scale):
            size.append(extent * int(scale))
        elif isinstance(extent, int):
            size.append(int(np.float32(scale) * extent))
        else:
            raise param.error(key, f"{key} is no whole number, so --size cannot be dynamic.")
    return tuple(size)


def _nearest(x: Node, size: Shape, source: Callable[[np.ndarray, int, int], np.ndarray]) -> Node:
    """`source` takes the new cells of an axis with its old and its new extent, and gives the cells that they copy."""
    resized = ops.Resize(size, "nearest", "asymmetric")(x)  # which checks the size
    factors = [exact_quotient(new, old) for old, new in zip(x.shape[2:], size, strict=True)]
    match factors:
        case [int(down), int(across)]:
            return ops.Upsample((down, across))(x)
    if not is_static((*x.shape[2:], *size)):
        raise ShapeError("it enlarges by no fixed whole number, so --size cannot be dynamic.")
    for axis in (2, 3):
        old, new = static((x.shape[axis], resized.shape[axis]))
        x = take(x, axis, source(np.arange(new), old, new))
    return x
