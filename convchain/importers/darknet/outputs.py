"""A network's outputs, for each `--head`, and what its metadata says of them and of photos."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from convchain.artifact.heads import HEADS, Column, Head
from convchain.artifact.metadata import Metadata
from convchain.artifact.preprocessing import Preprocessing
from convchain.artifact.ultralytics import LETTERBOX
from convchain.importers.darknet.builder import Built
from convchain.importers.darknet.network import Network
from convchain.importers.imported import Imported, Note
from convchain.ir import Graph, Node, Origin, at, ops
from convchain.ir.build import cast, concat, extents, transpose
from convchain.ir.detection import NmsRule, corners, detections
from convchain.ir.graph import ancestors
from convchain.options import DETECTION_OPTIONS, NMS_OPTIONS, Options


def check_defined(net: Network, cuts: Sequence[str]) -> None:
    """Refuse the first layer that an output depends on and that cannot be computed."""
    if cuts:
        outputs = [node for name, node in net.tensors.items() if name in cuts]
    else:
        outputs = [head.raw for head in net.heads] or [net.output]
    needed = set(ancestors(outputs))
    for index, error in net.undefined.items():
        if net.layers[index] in needed:
            raise error


def imported(built: Built, options: Options, files: list[Path], notes: list[Note]) -> Imported:
    net = built.net
    metadata = Metadata("darknet", _preprocessing(built), default_sizes=net.sizes, dialect=net.dialect or "alexeyab")
    raw_outputs, classes = {}, None
    if net.heads and not options.outputs:
        name = options.head or "boxes"
        head = HEADS[name]
        distance_power = None if options.nms == "iou" else net.heads[-1].distance_power
        rule = options.applied_to(NmsRule(distance_power=distance_power), *NMS_OPTIONS)
        with at(Origin("head", files[0].name)):
            outputs = _head_outputs(net, head, rule)
        raw_outputs = {} if options.head else _head_outputs(net, HEADS["raw"], rule)
        classes = net.nominal(net.heads[0].scores.shape[2])
        decodable = head.has_nms or (head.outputs and not any(found.objectness for found in net.heads))
        if not decodable:
            options.refuse(*DETECTION_OPTIONS, because=f"--head {name} gives no detections here; --head nms does")
        decoding = tuple(found.decoding for found in net.heads)
        metadata = replace(metadata, head=name, nms=rule if decodable else None, decoding=decoding)
    else:
        unused = DETECTION_OPTIONS if options.head == "raw" else ("head", *DETECTION_OPTIONS)
        options.refuse(*unused, because="the outputs include no detection head")
        outputs = {"output": net.output}
        metadata = replace(metadata, class_parents=net.class_parents.get(net.output, ()))

    notes = [*dict.fromkeys(notes), *_trainer_notes(net, metadata, options, files[0].name)]
    return Imported(Graph({"input": net.input}, outputs), metadata, files, net.tensors, notes, classes, raw_outputs)


def _trainer_notes(net: Network, metadata: Metadata, options: Options, file: str) -> Iterator[Note]:
    """Where the program that trained the model may detect otherwise than its cfg says."""
    if net.dialect == "hank":
        follows = "convchain follows `detector test`"
        if metadata.preprocessing and metadata.preprocessing.fit == "letterbox" and options.letterbox is None:
            yield Note(file, "hank's predict() ignores letter_box", f"{follows}; to stretch, pass --no-letterbox")
        if metadata.nms and metadata.nms.distance_power is not None:
            yield Note(file, "hank's predict() ignores nms_kind", f"{follows}; for plain IoU, pass --nms iou")


def _preprocessing(built: Built) -> Preprocessing:
    """As the fork's own detector or classifier tool prepares a photo."""
    net = built.net
    if net.is_pytorch:
        return LETTERBOX
    fit: Any = "stretch"
    if net.heads and net.heads[0].section.block.name == "detection":
        pass  # YOLOv1's tool always stretches
    elif net.is_pjreddie or (net.heads and (built.letterbox or net.heads[0].section.block.name == "yolo4")):
        fit = "letterbox"
    elif not net.heads and all(dim == 1 for dim in net.output.shape[2:]):
        fit = "crop"
    return Preprocessing(fit, sampling="darknet", scale=(1 / 255,))


def _head_outputs(net: Network, head: Head, rule: NmsRule) -> dict[str, Node]:
    if not head.outputs:
        return {f"raw_{index}": found.raw for index, found in enumerate(net.heads)}
    classes = net.heads[0].scores.shape[2]
    for other in net.heads:
        if other.scores.shape[2] != classes:
            raise other.section.error(
                "classes",
                f"this head has {other.scores.shape[2]} classes and the first {classes}. Use --head raw.",
            )
    if head.has_nms:
        return dict.fromkeys(head.outputs, _detections(net, rule))

    unit = extents(*net.input_size(net.heads[0].section) * 2) if head.in_pixels else None
    outputs = {}
    for name, columns in head.outputs.items():
        parts = [[_column(column, found.boxes, found.scores, head, unit) for column in columns] for found in net.heads]
        rows = concat([concat(part, 2) for part in parts], 1)
        outputs[name] = transpose(rows, 0, 2, 1) if head.transposed else rows
    return outputs


def _column(column: Column, boxes: Node, scores: Node, head: Head, unit: Node | None) -> Node:
    match column:
        case "box":
            boxes = corners(boxes) if head.corners else boxes
            return boxes * unit if unit else boxes
        case "scores":
            return scores
        case "score":
            return ops.ReduceMax((2,))(scores)
        case "class":
            return cast(ops.TopK(2, 1)(scores), "float32")
    raise ValueError(f"A Darknet head has no {column} column.")


def _detections(net: Network, rule: NmsRule) -> Node:
    """Rows of corners in pixels, score and class."""
    boxes = concat([found.boxes for found in net.heads], 1)
    scores = [
        ops.Where()(ops.Greater()(found.objectness, rule.conf), found.scores, 0) if found.objectness else found.scores
        for found in net.heads
    ]
    width, height = net.input_size(net.heads[0].section)
    # Overlaps are measured on fractions, as Darknet measures them; only the result is in pixels.
    return detections(corners(boxes), concat(scores, 1), rule) * extents(width, height, width, height, 1, 1)
