"""The layer that turns an SSD's maps and priors into detections."""

import numpy as np

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, require_shape
from convchain.importers.caffe.message import Message
from convchain.importers.caffe.rcnn import is_unused
from convchain.importers.caffe.suppression import UNUSED, rows, suppressed
from convchain.ir import Dim, Node, ShapeError, constant, ops
from convchain.ir.build import along, concat, flatten, narrow, reshape, transpose
from convchain.ir.detection import NmsRule, corners
from convchain.ir.dims import exact_quotient, shape_text, static, volume


@kind(
    "DetectionOutput",
    "detection_output_param",
    "num_classes share_location background_label_id nms_param code_type variance_encoded_in_target keep_top_k "
    "confidence_threshold clip objectness_score save_output_param visualize visualize_threshold save_file "
    "normalized input_width input_height",
    fork="SSD, RefineDet, Intel",
)
def detection_output(
    layer: CaffeLayer,
    offsets: Node,
    chances: Node,
    priors: Node,
    objectness: Node | None = None,
    refinement: Node | None = None,
) -> Node:
    """Decoding and NMS, also adaptive. RefineDet's two further bottoms reject and move the priors first."""
    param, nms = layer.param, layer.param.child("nms_param")
    nms.check_fields(["nms_threshold", "top_k", "eta"])
    iou, eta, classes = nms.number("nms_threshold", 0.3), nms.number("eta", 1), param.integer("num_classes", least=1)
    if eta <= 0:
        raise nms.error("eta", f"eta must be above 0, not {eta:g}.")
    unused = None
    if not param.flag("normalized", True):
        priors, unused = _from_regions(param, priors)
    if priors.rank < 3 or priors.shape[1] != 2 or not offsets.rank:
        raise ShapeError(f"its third bottom must be priors of [1, 2, 4 * boxes], not {shape_text(priors.shape)}.")
    batch, count = offsets.shape[0], priors.shape[2] // 4
    is_shared = param.flag("share_location", True)
    _check_counts(param, offsets, chances, count, is_shared)
    scores = transpose(reshape(chances, batch, count, classes), 0, 2, 1)
    if unused:
        scores = ops.Where()(unused, UNUSED, scores)
    layer.context.weights.reserve([classes])
    background = param.integer("background_label_id", 0, least=-1)
    # In SSD's own fork a fourth bottom is the photo, which is only there to be drawn on.
    if objectness and (refinement or objectness.rank != 4 or "objectness_score" in param):
        scores = _without_rejected(param, scores, objectness)

    anchors, variances = (reshape(narrow(narrow(priors, 0, 0, 1), 1, row, 1), count, 4) for row in (0, 1))
    if refinement:
        require_shape(flatten(refinement).shape, (batch, 4 * count))
        anchors = _decoded(param, reshape(refinement, batch, 1, count, 4), anchors, variances)
    moves = transpose(reshape(offsets, batch, count, 1 if is_shared else classes, 4), 0, 2, 1, 3)
    boxes = _decoded(param, moves if is_shared else _without_class(moves, background), anchors, variances)
    if param.flag("clip"):
        boxes = ops.Clip(0, 1)(boxes)

    above, top_k = param.number("confidence_threshold", UNUSED), nms.integer("top_k", -1, least=-1)
    boxes, scores = suppressed(layer, boxes, _without_class(scores, background), above, top_k, iou, eta)
    keep_top_k, rule = param.integer("keep_top_k", -1, least=-1), NmsRule(param.number("confidence_threshold", 0), iou)
    labels = along(constant(np.setdiff1d(np.arange(classes), [background])), 1, 4)
    return rows(layer, boxes, scores, labels, keep_top_k, rule, classes)


def _without_class(x: Node, label: int) -> Node:
    """By slices, which a module keeps for verification. It would fuse a Gather with the threshold after it."""
    (classes,) = static(x.shape[1:2])
    if not 0 <= label < classes:
        return x
    if classes == 1:
        raise ShapeError("its only class is the background. Count that in num_classes, or set background_label_id: -1.")
    spans = (0, label), (label + 1, classes - label - 1)
    return concat([narrow(x, 1, start, length) for start, length in spans if length], 1)


def _from_regions(param: Message, rois: Node) -> tuple[Node, Node]:
    """Intel's R-FCNs give Proposal's rows in place of priors. These are the priors, and which of them are unused."""
    if rois.shape[:2] != (1, 1) or not param.flag("variance_encoded_in_target"):
        problem = "its priors must be a Proposal's regions as [1, 1, 5 * boxes], with variance_encoded_in_target"
        raise param.error("normalized", f"with normalized: false, {problem}.")
    count = volume(rois.shape) // 5
    rois, size = reshape(rois, count, 5), [param.integer(key, least=1) for key in ("input_width", "input_height")]
    fractions = narrow(rois, 1, 1, 4) / np.array(size * 2)
    return ops.Expand((1, 2, 4 * count))(reshape(fractions, 1, 1, 4 * count)), is_unused(rois)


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


def _without_rejected(param: Message, scores: Node, objectness: Node) -> Node:
    """Scores of [N, classes, priors], in which a prior that is unlikely to hold an object is surely of class 0."""
    batch, classes, count = scores.shape
    require_shape(flatten(objectness).shape, (batch, 2 * count))
    is_object = narrow(reshape(objectness, batch, 1, 2 * count), 2, 1, count, step=2)
    only_first = ops.Cast("float32")(ops.Equal()(along(ops.Range(0, classes)(), 1, 3), 0))
    return ops.Where()(ops.Greater()(param.number("objectness_score", 0.01), is_object), only_first, scores)


def _decoded(param: Message, moves: Node, anchors: Node, variances: Node) -> Node:
    """`moves` are [N, classes or 1, priors, 4], and so are the corners that they make of the `anchors`."""
    if not param.flag("variance_encoded_in_target"):
        moves *= variances
    low, high = narrow(anchors, -1, 0, 2), narrow(anchors, -1, 2, 2)
    size = high - low
    match param.choice("code_type", ("", "CORNER", "CENTER_SIZE", "CORNER_SIZE"), "CORNER"):
        case "CORNER":
            return moves + anchors
        case "CORNER_SIZE":
            return moves * concat([size, size], -1) + anchors
    centres = narrow(moves, 3, 0, 2) * size + (low + high) * 0.5
    return corners(concat([centres, ops.Exp()(narrow(moves, 3, 2, 2)) * size], 3))
