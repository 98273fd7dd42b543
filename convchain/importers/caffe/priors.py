"""An SSD's prior boxes: the same few shapes around each cell of a map."""

import math

import numpy as np

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, image
from convchain.importers.caffe.message import Message
from convchain.ir import Node, constant, ops
from convchain.ir.build import cell_grid, concat, extents, reshape
from convchain.ir.dims import volume

_PLACING = "flip clip variance img_size img_h img_w step step_h step_w offset"
_BY_RATIO = ("min_size", "max_size", "aspect_ratio")
_OPENCV_FIELDS = ("width", "height", "offset_w", "offset_h")


@kind("PriorBox", "prior_box_param", " ".join([_PLACING, *_BY_RATIO, *_OPENCV_FIELDS]), fork="SSD, OpenCV")
def prior_box(layer: CaffeLayer, features: Node, photo: Node) -> Node:
    """A constant, unless the size is dynamic. With a field that only OpenCV has, it clips by default."""
    param = layer.param
    is_opencv = any(key in param for key in _OPENCV_FIELDS)
    is_listed = "width" in param or "height" in param
    sizes = _listed_sizes(param) if is_listed else _sizes_by_ratio(layer, truncates=not is_opencv)
    return _priors(layer, features, photo, sizes, param.flag("clip", is_opencv))


@kind("PriorBoxClustered", "prior_box_param", f"{_PLACING} width height", fork="Intel")
def prior_box_clustered(layer: CaffeLayer, features: Node, photo: Node) -> Node:
    """Priors of the listed widths and heights."""
    return _priors(layer, features, photo, _listed_sizes(layer.param), layer.param.flag("clip"))


def _priors(layer: CaffeLayer, features: Node, photo: Node, sizes: np.ndarray, clips: bool) -> Node:
    """[1, 2, 4 * priors]: corners by row, column, size and offset, and then their variances."""
    param, (rows, columns), (height, width) = layer.param, image(features)[2:], image(photo)[2:]
    if all(given := layer.pair("img_size", "img", 0, least=0)):
        height, width = given
    size = extents(width, height)
    steps = [param.number(key, param.number("step", 0)) for key in ("step_w", "step_h")]
    step = constant(steps) if all(steps) else size / extents(columns, rows)

    cells, offsets = reshape(cell_grid(rows, columns), rows, columns, 1, 2), _offsets(param)
    centres, halves = (cells + np.tile(offsets, (len(sizes), 1))) * step, sizes.repeat(len(offsets), 0) / 2
    boxes = concat([(centres - halves) / size, (centres + halves) / size], 3)
    if clips:
        boxes = ops.Clip(0, 1)(boxes)

    variances = param.numbers("variance") or [0.1]
    if len(variances) not in (1, 4):
        raise param.error("variance", f"variance needs one value or four, not {len(variances)}.")
    spreads = ops.Expand(boxes.shape)(constant(np.reshape(variances, (1, 1, 1, -1))))
    return concat([reshape(part, 1, 1, volume(boxes.shape)) for part in (boxes, spreads)], 1)


def _offsets(param: Message) -> np.ndarray:
    """Across and down, for each centre in a cell. With over two, OpenCV leaves part of its result unwritten."""
    across, down = param.numbers("offset_w"), param.numbers("offset_h")
    if not (across or down):
        return np.full((1, 2), param.number("offset", 0.5), "f4")
    if "offset" in param or not len(across) == len(down) <= 2:
        raise param.error("offset_w", "give offset, or else one or two offset_w with as many offset_h.")
    return np.array([across, down], "f4").T


def _listed_sizes(param: Message) -> np.ndarray:
    widths, heights = param.numbers("width"), param.numbers("height")
    if len(widths) != len(heights) or min(widths + heights, default=0) <= 0 or any(key in param for key in _BY_RATIO):
        raise param.error("width", "give a positive height for each positive width, and no other sizes or ratios.")
    return np.array([widths, heights], "f4").T


def _sizes_by_ratio(layer: CaffeLayer, truncates: bool) -> np.ndarray:
    """The width and height of each box of a cell, in pixels."""
    param = layer.param
    smallest, largest, wanted = (param.numbers(key) for key in _BY_RATIO)
    if not smallest or len(largest) not in (0, len(smallest)) or min(smallest + largest + wanted) <= 0:
        raise param.error("min_size", "sizes and ratios must be positive, with no max_size or one for each min_size.")
    layer.context.weights.reserve((len(smallest) + len(wanted), len(wanted), 64))
    ratios = [1.0]
    for ratio in wanted:
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if param.flag("flip", True) else [ratio]
    sizes: list[tuple[float, float]] = []
    whole = int if truncates else float
    for index, side in enumerate(map(whole, smallest)):
        sizes += [(side, side), *[(math.sqrt(side * whole(large)),) * 2 for large in largest[index : index + 1]]]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return np.array(sizes, "f4")
