"""MobileNet-YOLO's detection layers. They give an SSD's rows, with labels from 1 and one NMS across all classes."""

import numpy as np

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, image
from convchain.importers.caffe.suppression import just_below, rows, suppressed
from convchain.ir import Node, Op, ShapeError, ops
from convchain.ir.build import cast, cell_grid, concat, extents, narrow, reshape, transpose
from convchain.ir.detection import NmsRule, corners

_FIELDS = "num_classes num_box confidence_threshold nms_threshold biases"
_sigmoid = ops.Sigmoid()


@kind(
    "YoloDetectionOutput", "yolo_detection_output_param", f"{_FIELDS} side coords label_map_file", fork="MobileNet-YOLO"
)
def yolo_v2(layer: CaffeLayer, x: Node, second: Node | None = None) -> Node:
    """YOLOv2's head. Its anchors are in cells, and serve both bottoms."""
    if layer.param.integer("coords", 4) != 4:
        raise layer.param.error("coords", "only coords: 4, a plain box, is supported.")
    anchors = _anchors(layer, layer.param.integer("num_box", 5, least=1))
    found = [_candidates(layer, each, anchors, ops.Softmax(3)) for each in filter(None, (x, second))]
    return _detections(layer, found, includes_threshold=True)


@kind(
    "Yolov3DetectionOutput",
    "yolov3_detection_output_param",
    f"{_FIELDS} mask mask_group_num anchors_scale",
    fork="MobileNet-YOLO",
)
def yolo_v3(layer: CaffeLayer, x: Node, *others: Node) -> Node:
    """YOLOv3's heads. Each bottom has its share of `mask`, and its stride in `anchors_scale`."""
    param, maps, count = layer.param, [x, *others], layer.param.integer("num_box", 3, least=1)
    mask, strides = param.integers("mask"), param.integers("anchors_scale", least=1)
    share = len(mask) // len(maps)
    if param.integer("mask_group_num", 2) != len(maps) or len(strides) < len(maps) or share < count:
        raise param.error(
            "mask_group_num",
            f"for {len(maps)} bottoms with num_box: {count}, it needs mask_group_num: {len(maps)}, "
            f"as many anchors_scale, and {count * len(maps)} mask values.",
        )
    anchors = _anchors(layer, max(mask) + 1)[mask]
    found = [
        _candidates(layer, each, anchors[index * share :][:count] / strides[index], _sigmoid)
        for index, each in enumerate(maps)
    ]
    return _detections(layer, found, includes_threshold=False)


def _anchors(layer: CaffeLayer, count: int) -> np.ndarray:
    biases = layer.param.numbers("biases")
    if len(biases) < 2 * count:
        raise layer.param.error("biases", f"it uses {count} anchors, but biases has {len(biases)} values.")
    return np.array(biases[: 2 * count], "f4").reshape(count, 2)


def _candidates(layer: CaffeLayer, x: Node, anchors: np.ndarray, class_activation: Op) -> Node:
    """[N, boxes, 6]: corners, label and score. `anchors` are in cells.

    Only a box's best class counts. In an NMS across classes it removes the others, which have the same corners.
    """
    (batch, channels, height, width), classes = image(x), layer.param.integer("num_classes", least=1)
    if channels != (needed := len(anchors) * (5 + classes)):
        raise ShapeError(
            f"{classes} classes and {len(anchors)} anchors need {needed} channels, but it gets {channels}. "
            "Give num_classes and num_box the values that the model was trained with."
        )
    cells, grid = height * width, extents(width, height)
    fields = reshape(transpose(x, 0, 2, 3, 1), batch, cells, len(anchors), 5 + classes)
    centres = (_sigmoid(narrow(fields, 3, 0, 2)) + reshape(cell_grid(height, width), 1, cells, 1, 2)) / grid
    sizes = ops.Exp()(narrow(fields, 3, 2, 2)) * (anchors / grid)
    logits = narrow(fields, 3, 5, classes)
    score = ops.ReduceMax((3,))(class_activation(logits)) * _sigmoid(narrow(fields, 3, 4, 1))
    label = cast(ops.TopK(3, 1)(logits), "float32") + 1
    return reshape(concat([corners(concat([centres, sizes], 3)), label, score], 3), batch, cells * len(anchors), 6)


def _detections(layer: CaffeLayer, found: list[Node], includes_threshold: bool) -> Node:
    param = layer.param
    rule = NmsRule(param.number("confidence_threshold", 0.01), param.number("nms_threshold", 0.45))
    if not 0 < rule.iou < 1:
        raise param.error("nms_threshold", f"nms_threshold must lie between 0 and 1, not {rule.iou:g}.")
    table = concat(found, 1)
    batch, count, _ = table.shape
    boxes, scores = (
        reshape(narrow(table, 2, 0, 5), batch, 1, count, 5),
        reshape(narrow(table, 2, 5, 1), batch, 1, count),
    )
    above = just_below(rule.conf) if includes_threshold else rule.conf
    boxes, scores = suppressed(layer, boxes, scores, above, -1, just_below(rule.iou))
    classes = param.integer("num_classes") + 1  # label 0 is the background, as in the fork's label maps
    return rows(layer, narrow(boxes, 3, 0, 4), scores, narrow(boxes, 3, 4, 1), -1, rule, classes)
