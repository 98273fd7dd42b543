"""What the detection layers share: NMS over their best boxes, and the rows that they give."""

import numpy as np

from convchain.artifact.caffe_schema import MAX_INDEX
from convchain.importers.caffe.layer import CaffeLayer
from convchain.ir import Node, ShapeError, constant, ops
from convchain.ir.build import along, concat, extents, narrow, reshape
from convchain.ir.detection import MAX_NMS_CANDIDATES, NmsRule, best, never_inside_out, pick_rows
from convchain.ir.dims import static, static_volume, volume
from convchain.ir.graph import LARGEST_FLOAT
from convchain.options import MAX_DETECTIONS

UNUSED = -LARGEST_FLOAT  # the score of a slot that holds no box
# Each step down of an adaptive threshold takes a few dozen ops.
MAX_ADAPTIVE_STEPS = 128

_where, _greater = ops.Where(), ops.Greater()


def suppressed(
    layer: CaffeLayer, boxes: Node, scores: Node, above: float, top_k: int, iou: float, eta: float = 1
) -> tuple[Node, Node]:
    """The `top_k` best boxes of each class, as [N, classes, K, columns], and the scores of those that survive NMS.

    `boxes` are [N, classes or 1, candidates, columns], with the corners first. A `top_k` of -1 means all.
    """
    (batch, classes, candidates), columns = scores.shape, boxes.shape[3]
    if top_k == -1 and isinstance(candidates, int):
        top_k = candidates
    elif top_k == -1:
        top_k = MAX_NMS_CANDIDATES
        layer.note("it has no top_k, and the size is dynamic", f"only the best {top_k} boxes enter each NMS")
    eligible = _where(_greater(scores, above), scores, UNUSED)
    score, place = best(reshape(eligible, batch * classes, candidates), top_k, UNUSED)
    is_used, slots = _greater(score, UNUSED), score.shape[1]

    tables = batch * boxes.shape[1]
    places = reshape(place * ops.Cast("int64")(is_used), tables, slots * classes // static(boxes.shape[1:2])[0])
    box = reshape(pick_rows(reshape(boxes, tables, candidates, columns), places), *score.shape, columns)
    survives = _adaptive_nms(never_inside_out(box), is_used, iou, eta)
    score = _where(survives, score, UNUSED)
    return reshape(box, batch, classes, slots, columns), reshape(score, batch, classes, slots)


def rows(
    layer: CaffeLayer, boxes: Node, scores: Node, labels: Node, keep_top_k: int, rule: NmsRule, classes: int
) -> Node:
    """[1, 1, N * rows, 7]: for each image its best boxes by label and score, and then rows of -1.

    `boxes` and `scores` are as `suppressed` gives them, and `labels` broadcast to [N, classes, K, 1].
    """
    batch, slots = scores.shape[0], static_volume(scores.shape[1:])
    if slots > MAX_INDEX:
        raise ShapeError(f"{slots:,} boxes would enter NMS; the limit is {MAX_INDEX:,}. Give nms_param a top_k.")
    keeps_all = not 0 <= keep_top_k < slots
    images = along(ops.Range(0, batch)(), 0, 4)
    columns = [ops.Expand((*scores.shape, 1))(x) for x in (images, labels, reshape(scores, *scores.shape, 1))]
    table = reshape(concat([*columns, boxes], 3), batch, slots, 7)

    score, slot = best(reshape(scores, batch, slots), slots if keeps_all else keep_top_k, UNUSED)
    label, kept = ops.GatherElements(1)(reshape(columns[1], batch, slots), slot), slot.shape[1]
    place = label * extents(kept) + along(ops.Range(0, kept)(), 1, 2)  # by label, and then as they are, by score
    earliness, order = best(_where(_greater(score, UNUSED), place * -1, UNUSED), slots, UNUSED)
    found = pick_rows(table, ops.GatherElements(1)(slot, order))
    found = _where(reshape(_greater(earliness, UNUSED), *order.shape, 1), found, -1)
    found = reshape(found, 1, 1, volume(order.shape), 7)

    conf = float(str(np.float32(rule.conf)))  # 0.3 as written, not 0.30000001
    layer.context.detectors[found] = classes, NmsRule(conf, rule.iou, MAX_DETECTIONS if keeps_all else keep_top_k)
    return found


def just_below(threshold: float) -> float:
    """The float32 that makes `>` mean `>= threshold`."""
    return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def _adaptive_nms(boxes: Node, is_used: Node, iou: float, eta: float) -> Node:
    """Which of [N, K, 4] survive, if each survivor multiplies a threshold above 0.5 by `eta`.

    Those first survivors are picked one by one. From then on the threshold stays, and the Nms op does the rest.
    """
    if eta >= 1 or iou <= 0.5:
        return ops.Nms(1, iou)(boxes, _where(is_used, constant(0), -1))
    if iou * eta**MAX_ADAPTIVE_STEPS > 0.5:
        raise ShapeError(f"eta takes over {MAX_ADAPTIVE_STEPS} steps, the limit, to lower the threshold to 0.5.")
    edges = [reshape(narrow(boxes, 2, side, 1), *is_used.shape) for side in range(4)]
    slots = is_used.shape[1]
    # A candidate's rank is 0 once it is settled, and otherwise the higher the better it is.
    rank = _where(is_used, extents(slots) - along(ops.Range(0, slots)(), 1, 2), 0)
    picked, worst = constant(0), constant(0)
    while iou > 0.5:
        is_best = ops.Equal()(rank, ops.Max()(ops.ReduceMax((1,))(rank), 1))
        survivor = [ops.ReduceSum((1,))(_where(is_best, edge, 0)) for edge in edges]
        overlap = ops.Nms(1, iou).overlap(survivor, edges, ops.Max(), ops.Min(), ops.Pow())
        worst = _where(_greater(overlap, worst), overlap, worst)  # which passes over the NaN of two empty boxes
        iou = float(np.float32(iou) * np.float32(eta))
        picked = _where(is_best, 1, picked)
        rank = _where(_greater(worst, iou), 0, _where(is_best, 0, rank))
    later = ops.Nms(1, iou)(boxes, _where(_greater(rank, 0), constant(0), -1))
    return _greater(_where(later, 1, picked), 0)
