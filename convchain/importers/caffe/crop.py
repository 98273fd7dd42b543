"""Crops. BVLC's starts where `crop_param` says. That of HED and the first FCNs works out where its bottoms align."""

from collections.abc import Sequence

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer
from convchain.ir import Node, ShapeError
from convchain.ir.build import narrow
from convchain.ir.dims import shape_text


@kind("Crop", "crop_param", "axis offset")
def crop(layer: CaffeLayer, x: Node, like: Node) -> Node:
    """To the size of the second bottom, from `axis` on. Also HED's, which aligns the two."""
    offsets = (
        layer.param.integers("offset")
        if "crop_param" in layer.context.fields_in_use
        else _implied_offsets(layer, x, like)
    )
    return _cropped(x, like, layer.axis(x, 2), offsets or [0])


@kind("AutoCrop", fork="RCF")
def auto_crop(layer: CaffeLayer, x: Node, like: Node) -> Node:
    """Always aligns its bottoms, and so does `CROP` in a V1 net."""
    if (offsets := layer.context.coordinates.offsets(x, like)) is None:
        raise ShapeError(
            f"the cells of its second bottom, {shape_text(like.shape)}, do not lie on those of the first, "
            f"{shape_text(x.shape)}, so it cannot align them."
        )
    return _cropped(x, like, 2, offsets)


@kind("CropCenter", "crop_center_param", "crop_size", fork="waifu2x")
def crop_center(layer: CaffeLayer, x: Node) -> Node:
    """Removes a margin from both ends of each axis."""
    margins = layer.param.integers("crop_size")
    if len(margins) != x.rank:
        raise layer.param.error(
            "crop_size", f"crop_size needs one value for each axis of {shape_text(x.shape)}, not {len(margins)}."
        )
    for axis, margin in enumerate(margins):
        x = narrow(x, axis, margin, x.shape[axis] - 2 * margin)
    return x


def _implied_offsets(layer: CaffeLayer, x: Node, like: Node) -> list[int]:
    """The offsets in a net that has no crop_param, and so may be for either kind of Crop."""
    coordinates = layer.context.coordinates
    aligned = coordinates.offsets(x, like)
    if not aligned or not any(aligned):  # HED's fork would reject the net, or agree
        return [0]
    as_aligned, as_bvlc = f"crop_param {{ offset: {aligned} }}", "crop_param { offset: 0 }"
    if coordinates.is_overpadded(x):  # a crop from the corner would keep the padding and lose part of the image
        layer.note("it has no crop_param, and the net pads its input to be cropped", f"aligned as in HED: {as_aligned}")
        return aligned
    if "input_param" in layer.context.fields_in_use:  # the forks that align are older than the Input layer
        layer.note(f"it has no crop_param, and only {as_aligned} would align its bottoms", "not aligned, as in BVLC")
        return [0]
    raise ShapeError(
        "without a crop_param, forks crop at different places. Give every Crop one. This one needs "
        f"{as_bvlc} if BVLC Caffe trained the net, or {as_aligned} if HED's or FCN's fork did."
    )


def _cropped(x: Node, like: Node, first_axis: int, offsets: Sequence[int]) -> Node:
    axes = range(first_axis, x.rank)
    if like.rank != x.rank or len(offsets) not in (1, len(axes)):
        raise ShapeError(
            f"it needs bottoms of one rank, and one offset or one for each of {len(axes)} axes, "
            f"but has {shape_text(x.shape)}, {shape_text(like.shape)} and {len(offsets)} offsets."
        )
    for index, axis in enumerate(axes):
        x = narrow(x, axis, offsets[index % len(offsets)], like.shape[axis])
    return x
