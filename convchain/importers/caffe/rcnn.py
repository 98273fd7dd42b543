"""The layers of the R-CNN family: proposing regions, and pooling over them.

Their boxes are left, top, right and bottom pixel, so a box from 0 to 15 is 16 wide.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, channels, image, require_shape
from convchain.importers.caffe.message import Message
from convchain.importers.caffe.suppression import UNUSED
from convchain.ir import Node, ShapeError, constant, ops
from convchain.ir.build import cast, cell_grid, concat, narrow, pad_axis, reshape, take, transpose
from convchain.ir.detection import best, corners, pick_rows
from convchain.ir.dims import shape_text, static, static_volume
from convchain.ir.graph import Operand

PYTHON_PROPOSAL = "rpn.proposal_layer.ProposalLayer"

_PYTHON_FIELDS = "module layer param_str share_in_parallel"
_TEXT_HEIGHTS = (11, 16, 23, 33, 48, 68, 97, 139, 198, 283)  # of CTPN's anchors
_MAX_CANDIDATES = 100_000
_where, _greater = ops.Where(), ops.Greater()

# The YAML that people write in param_str: keys with a number or a list of numbers.
_NUMBER = r"(?:\d+\.\d*|\.\d+|\d+)(?:[eE][-+]?\d+)?"
_SETTING = re.compile(r"(\w+)\s*:([^:]*?)(?=[A-Za-z_]\w*\s*:|\Z)")
_PUNCTUATION = re.compile(r"""!!python/tuple|#.*|-\s|['"{}\[\](),]""")
_MAX_SETTINGS_LENGTH = 2000


@dataclass(frozen=True)
class _Proposer:
    """The defaults are those of py-faster-rcnn's configuration for testing, and of PVANet's layer."""

    sizes: np.ndarray  # the width and height of each anchor
    base_size: float
    stride: float
    min_size: float = 16
    before_nms: int = 6000
    after_nms: int = 300
    iou: float = 0.7
    small_score: float = UNUSED  # of a box below `min_size`


@kind(
    "Proposal",
    "proposal_param",
    "feat_stride base_size min_size ratio scale pre_nms_topn post_nms_topn nms_thresh",
    fork="PVANet",
)
def proposal(layer: CaffeLayer, chances: Node, deltas: Node, info: Node) -> Sequence[Node]:
    """Always `post_nms_topn` regions, of which the unused are zeros."""
    param = layer.param
    base_size = param.integer("base_size", 16, least=1)
    proposer = _Proposer(
        _anchor_sizes(layer, base_size, param.numbers("ratio"), param.numbers("scale"), lambda x: np.floor(x + 0.5)),
        base_size,
        param.integer("feat_stride", 16, least=1),
        param.integer("min_size", 16),
        param.integer("pre_nms_topn", _Proposer.before_nms, least=1),
        param.integer("post_nms_topn", _Proposer.after_nms, least=1),
        param.number("nms_thresh", _Proposer.iou),
        small_score=0,
    )
    if max(proposer.before_nms, proposer.after_nms) > _MAX_CANDIDATES:
        raise param.error("pre_nms_topn", f"pre_nms_topn and post_nms_topn may be at most {_MAX_CANDIDATES:,}.")
    return _proposed(proposer, chances, deltas, info)[: layer.top_count]


@kind(PYTHON_PROPOSAL, "python_param", _PYTHON_FIELDS, fork="py-faster-rcnn")
def python_proposal(layer: CaffeLayer, chances: Node, deltas: Node, info: Node) -> Sequence[Node]:
    """A `Python` layer of this class. Always 300 regions, of which the unused are zeros."""
    given = _settings(layer.param, {"base_size": [16], "scales": [8, 16, 32], "ratios": [0.5, 1, 2]})
    (stride,), (base_size,) = given["feat_stride"], given["base_size"]
    proposer = _Proposer(_anchor_sizes(layer, base_size, given["ratios"], given["scales"], np.round), base_size, stride)
    layer.note(
        "py-faster-rcnn keeps this layer's limits in its configuration",
        f"its defaults apply: the best {proposer.before_nms} boxes of {proposer.min_size} pixels or more, "
        f"NMS at {proposer.iou}, and {proposer.after_nms} regions",
    )
    rois, scores = _proposed(proposer, chances, deltas, info)
    return [rois, reshape(scores, *scores.shape, 1)][: layer.top_count]


@kind("layers.text_proposal_layer.ProposalLayer", "python_param", _PYTHON_FIELDS, fork="CTPN")
def text_proposal(layer: CaffeLayer, chances: Node, deltas: Node, info: Node) -> Sequence[Node]:
    """A `Python` layer of this class. Every anchor's box and score, with no NMS."""
    (stride,) = _settings(layer.param, {})["feat_stride"]
    scores, deltas = _by_anchor(chances, deltas, len(_TEXT_HEIGHTS), 2)
    reach = np.array([(16, height) for height in _TEXT_HEIGHTS]) // 2
    priors = _priors(np.trunc(np.hstack([7.5 - reach, 7.5 + reach])), chances, stride)
    left, top, right, bottom = (narrow(priors, 1, side, 1) for side in range(4))
    height = ops.Exp()(narrow(deltas, 1, 1, 1)) * (bottom - top + 1)
    top = narrow(deltas, 1, 0, 1) * (bottom - top + 1) + (top + bottom) * 0.5 - height * 0.5
    return _within_image(concat([left, top, right, top + height], 1), info, 1), scores


@kind("ROIPooling", "roi_pooling_param", "pooled_h pooled_w spatial_scale", fork="Fast R-CNN")
def roi_pooling(layer: CaffeLayer, x: Node, rois: Node) -> Node:
    """The maximum in each bin of each region."""
    rows, columns = (layer.param.integer(key, least=1) for key in ("pooled_h", "pooled_w"))
    return ops.RoiMaxPool((rows, columns), _spatial_scale(layer.param, 1))(x, _as_rows(rois))


@kind("PSROIPooling", "psroi_pooling_param", "spatial_scale output_dim group_size", fork="R-FCN")
def ps_roi_pooling(layer: CaffeLayer, x: Node, rois: Node) -> Node:
    """The mean in each bin of each region, from that bin's own channels."""
    count, side = (layer.param.integer(key, least=1) for key in ("output_dim", "group_size"))
    batch, _, *size = image(x)
    if channels(x) != count * side**2:
        raise layer.param.error(
            "output_dim",
            f"{count} outputs in {side}x{side} bins need {count * side**2} channels, but its bottom has {channels(x)}. "
            "Check output_dim and group_size against the num_output in front.",
        )
    by_bin = reshape(transpose(reshape(x, batch, count, side**2, *size), 0, 2, 1, 3, 4), *x.shape)
    return ops.PsRoiPool((side, side), _spatial_scale(layer.param))(by_bin, _as_rows(rois))


def is_unused(rois: Node) -> Node:
    """Which rows of [R, 5] only fill the list up."""
    return ops.Equal()(reshape(ops.ReduceMax((1,))(rois), rois.shape[0]), 0)


def photo_scales(info: Node) -> Node:
    """By how much the photo was enlarged, across and down. `im_info` has one number for both, or PVANet's two."""
    return take(_as_vector(info), 0, [3 if static_volume(info.shape) > 3 else 2, 2])


def moved(boxes: Node, deltas: Node, info: Node, pixel: Operand) -> Node:
    """The boxes after the network's `deltas`, cut to the image. They count in pixels of the size `pixel`."""
    low = narrow(boxes, -1, 0, 2)
    size = narrow(boxes, -1, 2, 2) - low + pixel
    centres = narrow(deltas, -1, 0, 2) * size + (low + size * 0.5)
    return _within_image(corners(concat([centres, ops.Exp()(narrow(deltas, -1, 2, 2)) * size], -1)), info, pixel)


def _within_image(boxes: Node, info: Node, pixel: Operand) -> Node:
    last = take(_as_vector(info), 0, [1, 0]) - pixel
    return ops.Max()(ops.Min()(boxes, concat([last, last], 0)), 0)


def _by_anchor(chances: Node, deltas: Node, anchors: int, width: int) -> tuple[Node, Node]:
    """A row for each cell and anchor: its chance of holding an object, and its `width` deltas."""
    batch, _, rows, columns = image(chances)
    if batch != 1:
        raise ShapeError("it takes one image at a time. Use --batch 1.")
    if (channels(chances), channels(deltas)) != (2 * anchors, width * anchors):
        raise ShapeError(
            f"its {anchors} anchors need bottoms of {2 * anchors} and {width * anchors} channels, not "
            f"{channels(chances)} and {channels(deltas)}. Give it the scales and ratios that the net was trained with."
        )
    require_shape(deltas.shape, (1, width * anchors, rows, columns))
    count, foreground = rows * columns * anchors, narrow(chances, 1, anchors, anchors)
    return reshape(transpose(foreground, 0, 2, 3, 1), count, 1), reshape(transpose(deltas, 0, 2, 3, 1), count, width)


def _priors(anchors: np.ndarray, like: Node, stride: float) -> Node:
    """The anchors' corners at each cell of a map, in the rows of `_by_anchor`."""
    rows, columns = like.shape[2:]
    cells = reshape(cell_grid(rows, columns), rows, columns, 1, 2) * stride
    return reshape(concat([cells, cells], 3) + anchors, rows * columns * len(anchors), 4)


def _proposed(proposer: _Proposer, chances: Node, deltas: Node, info: Node) -> list[Node]:
    """The regions as [R, 5], best first, and their scores as [R]."""
    scores, deltas = _by_anchor(chances, deltas, len(proposer.sizes), 4)
    centre, reach = (proposer.base_size - 1) / 2, (proposer.sizes - 1) / 2
    boxes = moved(_priors(np.hstack([centre - reach, centre + reach]), chances, proposer.stride), deltas, info, 1)
    shortfall = photo_scales(info) * proposer.min_size - (narrow(boxes, 1, 2, 2) - narrow(boxes, 1, 0, 2) + 1)
    shortfall = ops.Max()(narrow(shortfall, 1, 0, 1), narrow(shortfall, 1, 1, 1))
    scores, shortfall = (reshape(x, 1, x.shape[0]) for x in (scores, shortfall))
    scores = _where(_greater(shortfall, 0), proposer.small_score, scores)

    scores, boxes, is_used = _best(scores, reshape(boxes, 1, *boxes.shape), proposer.before_nms)
    survives = ops.Nms(1, proposer.iou)(boxes + np.array([0, 0, 1, 1]), _where(is_used, constant(0), -1))
    scores, boxes, is_used = _best(_where(survives, scores, UNUSED), boxes, proposer.after_nms)

    (found,) = static(scores.shape[1:])
    rois = pad_axis(_where(reshape(is_used, found, 1), reshape(boxes, found, 4), 0), 1, 1, 0)
    return [pad_axis(y, 0, 0, proposer.after_nms - found) for y in (rois, reshape(_where(is_used, scores, 0), found))]


def _best(scores: Node, boxes: Node, count: int) -> tuple[Node, Node, Node]:
    """Up to `count` scores, best first, their boxes, and which of these slots are used."""
    scores, places = best(scores, count, UNUSED)
    is_used = _greater(scores, UNUSED)
    return scores, pick_rows(boxes, places * cast(is_used, "int64")), is_used


def _anchor_sizes(
    layer: CaffeLayer, base_size: float, ratios: list[float], scales: list[float], rounded: Callable
) -> np.ndarray:
    """For each ratio, then for each scale. The two layers round halves differently."""
    if not (ratios and scales) or not all(1e-6 < number < 1e6 for number in (*ratios, *scales, base_size)):
        raise layer.param.error(None, "it needs at least one ratio and one scale, all above 0 and below a million.")
    layer.context.weights.reserve((len(ratios), len(scales), 2))
    widths = rounded(np.sqrt(base_size**2 / np.array(ratios)))
    sizes = np.stack([widths, rounded(widths * ratios)], 1)
    return (sizes[:, None] * np.array(scales)[:, None]).reshape(-1, 2)


def _settings(param: Message, defaults: dict[str, list[float]]) -> dict[str, list[float]]:
    """Those in `param_str`, which must give `feat_stride`, and the `defaults` of the others."""
    settings = {"feat_stride": [], **defaults}
    text = _PUNCTUATION.sub(" ", param.string("param_str"))
    example = """Write it like "{'feat_stride': 16, 'scales': [8, 16, 32]}"."""
    if len(text) > _MAX_SETTINGS_LENGTH or _SETTING.sub("", text).strip():
        raise param.error("param_str", f"param_str cannot be read. {example}")
    for key, value in _SETTING.findall(text):
        if key not in settings:
            raise param.error(
                "param_str",
                f"param_str has the key {key}, so the layer is a variant whose code is not part of the model. "
                f"Only {', '.join(settings)} are known.",
            )
        if not all(re.fullmatch(_NUMBER, word) and float(word) < 1e6 for word in value.split()):
            raise param.error("param_str", f"{key} in param_str must hold numbers from 0 to a million. {example}")
        settings[key] = [float(word) for word in value.split()]
    if len(settings["feat_stride"]) != 1 or not settings["feat_stride"][0] or len(settings.get("base_size", [0])) != 1:
        raise param.error("param_str", f"param_str needs one feat_stride above 0, and at most one base_size. {example}")
    return settings


def _spatial_scale(param: Message, default: float | None = None) -> float:
    if (scale := param.number("spatial_scale", default)) <= 0:
        raise param.error("spatial_scale", "spatial_scale must be above 0, such as 0.0625 for a stride of 16.")
    return scale


def _as_rows(rois: Node) -> Node:
    """Old files declare regions as [R, 5, 1, 1]."""
    if rois.shape[1:] not in ((5,), (5, 1, 1)):
        raise ShapeError(f"its second bottom must be regions of [R, 5], not {shape_text(rois.shape)}.")
    return rois if rois.rank == 2 else reshape(rois, rois.shape[0], 5)


def _as_vector(info: Node) -> Node:
    length = max((dim for dim in info.shape if isinstance(dim, int)), default=0)
    if length < 3 or [dim for dim in info.shape if dim != 1] != [length]:
        raise ShapeError(f"its third bottom must be im_info of [1, 3] or wider, not {shape_text(info.shape)}.")
    return reshape(info, length)
