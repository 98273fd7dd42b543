"""From scored boxes to final detections, composed around the Nms op."""

from dataclasses import dataclass

from convchain.ir import ops
from convchain.ir.build import concat, flatten, floor_divide, narrow, pad_axis, reshape
from convchain.ir.dims import static
from convchain.ir.graph import MAX_TENSOR_ELEMENTS, Node

# Only this many of a picture's best (box, class) pairs enter a graph's NMS, or `max_det` if that is more. It is the
# largest TopK that TensorRT takes. Every target keeps to it, so that all artifacts of a model detect the same.
MAX_NMS_CANDIDATES = 3840
# The most pairs that a CUDA module's score filter lists for `Runner`. Compiled modules have it built in.
MAX_CANDIDATES = 4096


@dataclass(frozen=True)
class NmsRule:
    """Scores must exceed `conf`. `iou` and `distance_power` are as in the Nms op."""

    conf: float = 0.25
    iou: float = 0.45
    max_det: int = 300
    distance_power: float | None = None

    @property
    def candidates(self) -> int:
        return max(MAX_NMS_CANDIDATES, self.max_det)


def corners(boxes: Node) -> Node:
    """Centre x, centre y, width, height on the last axis, to left, top, right, bottom."""
    centre, half = narrow(boxes, -1, 0, 2), narrow(boxes, -1, 2, 2) * 0.5
    return concat([centre - half, centre + half], -1)


def never_inside_out(boxes: Node) -> Node:
    """Corners of [N, K, 4], where a box that ends before it starts is empty instead."""
    low, high = narrow(boxes, 2, 0, 2), narrow(boxes, 2, 2, 2)
    return concat([low, ops.Max()(low, high)], 2)


def detections(boxes: Node, scores: Node, rule: NmsRule) -> Node:
    """[N, max_det, 6] rows of left, top, right, bottom, score, class; best first, then rows of zeros.

    `boxes` are corners, [N, A, 4], and `scores` are [N, A, classes].
    """
    (classes,) = static(scores.shape[2:])
    unused = rule.conf - 1
    pairs = flatten(ops.Where()(ops.Greater()(scores, rule.conf), scores, unused))
    score, pair = best(pairs, rule.candidates, unused)

    anchor = floor_divide(pair, classes, bits=MAX_TENSOR_ELEMENTS.bit_length())
    label = ops.Where()(ops.Greater()(score, rule.conf), _to_float(pair - anchor * classes), -1)
    box = pick_rows(boxes, anchor * _to_int(ops.Greater()(score, rule.conf)))

    survives = ops.Nms(classes, rule.iou, rule.distance_power)(never_inside_out(box), label)

    final_score, slot = best(ops.Where()(survives, score, unused), rule.max_det, unused)
    found = ops.Greater()(final_score, rule.conf)
    columns = [reshape(column, *column.shape, 1) for column in (score, label)]
    rows = pick_rows(concat([box, *columns], 2), slot * _to_int(found))
    rows = ops.Where()(reshape(found, *found.shape, 1), rows, 0)
    return pad_axis(rows, 1, 0, rule.max_det - static(rows.shape[1:])[0])


def best(values: Node, count: int, filler: float) -> tuple[Node, Node]:
    """The `count` largest of [N, length] values and their indices. A dynamic length is padded with `filler`."""
    length = values.shape[1]
    if isinstance(length, int):
        count = min(count, length)
    else:
        values = pad_axis(values, 1, 0, count, filler)
    places = ops.TopK(1, count)(values)
    return ops.GatherElements(1)(values, places), places


def pick_rows(table: Node, rows: Node) -> Node:
    indices = ops.Expand((*rows.shape, table.shape[2]))(reshape(rows, *rows.shape, 1))
    return ops.GatherElements(1)(table, indices)


_to_int, _to_float = ops.Cast("int64"), ops.Cast("float32")
