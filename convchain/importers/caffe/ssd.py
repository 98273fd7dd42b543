"""The two layers that turn an SSD's maps into detections."""

import math

import numpy as np

from convchain.artifact.caffe_schema import MAX_INDEX
from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, image
from convchain.importers.caffe.message import Message
from convchain.ir import Dim, Node, ShapeError, constant, ops
from convchain.ir.build import along, cell_grid, concat, extents, narrow, reshape, take, transpose
from convchain.ir.detection import MAX_NMS_CANDIDATES, NmsRule, best, corners, never_inside_out, pick_rows
from convchain.ir.dims import exact_quotient, shape_text, static, static_volume, volume
from convchain.ir.graph import LARGEST_FLOAT
from convchain.options import MAX_DETECTIONS

_UNUSED = -LARGEST_FLOAT  # the score of a slot that holds no box
_where, _greater = ops.Where(), ops.Greater()


@kind(
    "PriorBox",
    "prior_box_param",
    "min_size max_size aspect_ratio flip clip variance img_size img_h img_w step step_h step_w offset",
    fork="SSD",
)
def prior_box(layer: CaffeLayer, features: Node, photo: Node) -> Node:
    """A constant, unless the size is dynamic."""
    param, (rows, columns), (height, width) = layer.param, image(features)[2:], image(photo)[2:]
    if all(given := layer.pair("img_size", "img", 0, least=0)):
        height, width = given
    size = extents(width, height)
    steps = [param.number(key, param.number("step", 0)) for key in ("step_w", "step_h")]
    step = constant(steps) if all(steps) else size / extents(columns, rows)

    cells = reshape(cell_grid(rows, columns), rows, columns, 1, 2)
    centres, halves = (cells + param.number("offset", 0.5)) * step, _prior_sizes(layer) / 2
    boxes = concat([(centres - halves) / size, (centres + halves) / size], 3)
    if param.flag("clip"):
        boxes = ops.Clip(0, 1)(boxes)

    variances = param.numbers("variance") or [0.1]
    if len(variances) not in (1, 4):
        raise param.error("variance", f"variance needs one value or four, not {len(variances)}.")
    spreads = ops.Expand(boxes.shape)(constant(np.reshape(variances, (1, 1, 1, -1))))
    return concat([reshape(part, 1, 1, volume(boxes.shape)) for part in (boxes, spreads)], 1)


@kind(
    "DetectionOutput",
    "detection_output_param",
    "num_classes share_location background_label_id nms_param code_type variance_encoded_in_target keep_top_k "
    "confidence_threshold clip save_output_param visualize visualize_threshold save_file",
    fork="SSD",
)
def detection_output(layer: CaffeLayer, offsets: Node, chances: Node, priors: Node, photo: Node | None = None) -> Node:
    """Decoding and NMS. An `eta` below 1 is refused."""
    param, nms = layer.param, layer.param.child("nms_param")
    nms.check_fields(["nms_threshold", "top_k", "eta"])
    iou, classes = nms.number("nms_threshold", 0.3), param.integer("num_classes", least=1)
    if nms.number("eta", 1) < 1 and iou > 0.5:
        raise nms.error("eta", "adaptive NMS is not supported. Remove eta for plain NMS, which keeps more boxes.")
    if priors.rank < 3 or priors.shape[1] != 2 or not offsets.rank:
        raise ShapeError(f"its third bottom must be priors of [1, 2, 4 * boxes], not {shape_text(priors.shape)}.")
    if photo:
        image(photo)  # it is only there to be drawn on
    batch, count = offsets.shape[0], priors.shape[2] // 4
    is_shared = param.flag("share_location", True)
    _check_counts(param, offsets, chances, count, is_shared)
    scores = transpose(reshape(chances, batch, count, classes), 0, 2, 1)
    layer.context.weights.reserve([classes])
    labels = np.setdiff1d(np.arange(classes), [param.integer("background_label_id", 0, least=-1)])

    moves = transpose(reshape(offsets, batch, count, 1 if is_shared else classes, 4), 0, 2, 1, 3)
    boxes = _decoded(param, moves if is_shared else take(moves, 1, labels), priors)
    boxes, scores = _suppressed(layer, boxes, take(scores, 1, labels), iou)
    keep_top_k, slots = param.integer("keep_top_k", -1, least=-1), static_volume(scores.shape[1:])
    keeps_all = not 0 <= keep_top_k < slots
    rows = _rows(boxes, scores, labels, slots if keeps_all else keep_top_k)
    most = MAX_DETECTIONS if keeps_all else keep_top_k
    conf = float(str(np.float32(param.number("confidence_threshold", 0))))  # 0.3 as written, not 0.30000001
    layer.context.detectors[rows] = classes, NmsRule(conf, iou, most)
    return rows


def _check_counts(param: Message, offsets: Node, chances: Node, priors: Dim, is_shared: bool) -> None:
    """The offsets tell whether the priors are wrong, or num_classes."""
    classes, batch = param.integer("num_classes"), offsets.shape[0]
    moves, scores = volume(offsets.shape[1:]), exact_quotient(volume(chances.shape), batch)
    found = exact_quotient(scores, priors) if scores is not None and priors != 0 else None
    if isinstance(found, int) and found != classes and moves == 4 * priors * (1 if is_shared else found):
        raise param.error(
            "num_classes",
            f"num_classes is {classes}, but the net scores {found} classes for each prior. Write {found} here, and in "
            "the Reshape in front of the scores' Softmax.",
        )
    wanted = 4 * priors * (1 if is_shared else classes)
    if isinstance(moves - wanted, int) and moves != wanted:
        raise ShapeError(
            f"{priors} priors need {wanted} offsets, but its first bottom has {moves}. Check the PriorBox layers' "
            "sizes, aspect_ratio and flip against the prototxt that trained the weights."
        )


def _prior_sizes(layer: CaffeLayer) -> np.ndarray:
    """The width and height of each box of a cell, in pixels."""
    param = layer.param
    smallest, largest, wanted = (param.numbers(key) for key in ("min_size", "max_size", "aspect_ratio"))
    if not smallest or len(largest) not in (0, len(smallest)) or min(smallest + largest + wanted) <= 0:
        raise param.error("min_size", "sizes and ratios must be positive, with no max_size or one for each min_size.")
    layer.context.weights.reserve((len(smallest) + len(wanted), len(wanted), 64))
    ratios = [1.0]
    for ratio in wanted:
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if param.flag("flip", True) else [ratio]
    sizes: list[tuple[float, float]] = []
    for index, side in enumerate(map(int, smallest)):  # SSD truncates both sizes
        sizes += [(side, side), *[(math.sqrt(side * int(large)),) * 2 for large in largest[index : index + 1]]]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return np.array(sizes, "f4")


def _decoded(param: Message, moves: Node, priors: Node) -> Node:
    """`moves` are [N, classes or 1, priors, 4], and so are the corners that they give."""
    anchors, variances = (reshape(narrow(narrow(priors, 0, 0, 1), 1, row, 1), moves.shape[2], 4) for row in (0, 1))
    if not param.flag("variance_encoded_in_target"):
        moves *= variances
    low, high = narrow(anchors, 1, 0, 2), narrow(anchors, 1, 2, 2)
    size = high - low
    match param.choice("code_type", ("", "CORNER", "CENTER_SIZE", "CORNER_SIZE"), "CORNER"):
        case "CORNER":
            boxes = moves + anchors
        case "CORNER_SIZE":
            boxes = moves * concat([size, size], 1) + anchors
        case _:
            centres = narrow(moves, 3, 0, 2) * size + (low + high) * 0.5
            boxes = corners(concat([centres, ops.Exp()(narrow(moves, 3, 2, 2)) * size], 3))
    return ops.Clip(0, 1)(boxes) if param.flag("clip") else boxes


def _suppressed(layer: CaffeLayer, boxes: Node, scores: Node, iou: float) -> tuple[Node, Node]:
    """The `top_k` best boxes of each class, as [N, classes, K, 4], and the scores of those that survive NMS."""
    batch, classes, count = scores.shape
    top_k: Dim = layer.param.child("nms_param").integer("top_k", -1, least=-1)
    if top_k == -1:
        top_k = count
    if not isinstance(top_k, int):
        top_k = MAX_NMS_CANDIDATES
        layer.note("it has no top_k, and the size is dynamic", f"the best {top_k} boxes of each class enter NMS")
    eligible = _where(_greater(scores, layer.param.number("confidence_threshold", _UNUSED)), scores, _UNUSED)
    score, place = best(reshape(eligible, batch * classes, count), top_k, _UNUSED)
    is_used, slots = _greater(score, _UNUSED), score.shape[1]

    tables = batch * boxes.shape[1]
    places = reshape(place * ops.Cast("int64")(is_used), tables, slots * classes // static(boxes.shape[1:2])[0])
    box = reshape(pick_rows(reshape(boxes, tables, count, 4), places), *score.shape, 4)
    survives = ops.Nms(1, iou)(never_inside_out(box), _where(is_used, constant(0), -1))
    return reshape(box, batch, classes, slots, 4), reshape(_where(survives, score, _UNUSED), batch, classes, slots)


def _rows(boxes: Node, scores: Node, labels: np.ndarray, count: int) -> Node:
    """[1, 1, N * count, 7]: for each image its best boxes by label and score, and then rows of -1."""
    batch, slots = scores.shape[0], static_volume(scores.shape[1:])
    if slots > MAX_INDEX:
        raise ShapeError(f"{slots:,} boxes would enter NMS; the limit is {MAX_INDEX:,}. Give nms_param a top_k.")
    images, classes = along(ops.Range(0, batch)(), 0, 4), along(constant(labels), 1, 4)
    columns = [ops.Expand((*scores.shape, 1))(x) for x in (images, classes, reshape(scores, *scores.shape, 1))]
    table = reshape(concat([*columns, boxes], 3), batch, slots, 7)

    score, slot = best(reshape(scores, batch, slots), count, _UNUSED)
    # The slots are already in the order that Caffe gives, so sorting their numbers restores it.
    earliness = _where(_greater(score, _UNUSED), ops.Cast("float32")(slot) * -1, _UNUSED)
    earliness, order = best(earliness, slots, _UNUSED)
    rows = pick_rows(table, ops.GatherElements(1)(slot, order))
    rows = _where(reshape(_greater(earliness, _UNUSED), *order.shape, 1), rows, -1)
    return reshape(rows, 1, 1, volume(order.shape), 7)
