"""From a network's outputs to detections and class predictions."""

from dataclasses import dataclass

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir import ops
from convchain.ir.detection import NmsRule
from convchain.ir.signature import Arrays
from convchain.metadata import Metadata
from convchain.runtime.photos import Placement


@dataclass(frozen=True)
class Prediction:
    """A class and its score."""

    label: str  # the class's number, if the artifact has no names
    class_id: int
    score: float


@dataclass(frozen=True)
class Detection(Prediction):
    """An object in a photo."""

    box: tuple[float, float, float, float]  # left, top, right, bottom in the photo's pixels, not clipped


def detections(
    outputs: Arrays,
    metadata: Metadata,
    rule: NmsRule,
    input_size: tuple[int, int],
    placement: Placement,
    photo_size: tuple[int, ...],
) -> list[Detection]:
    """The first sample's detections, best first."""
    input_pixels = np.array(input_size * 2, "f4")
    first = next(iter(outputs.values()))[0]
    if metadata.head == "nms":
        corners, scores, classes = placement.onto_photo(first[:, :4] / input_pixels), first[:, 4], first[:, 5]
    elif metadata.head == "ssd":
        rows = first[0][(first[0, :, 0] == 0) & (first[0, :, 1] >= 0)]
        rows = rows[np.argsort(-rows[:, 2], kind="stable")]
        corners, scores, classes = placement.onto_photo(rows[:, 3:]), rows[:, 2], rows[:, 1]
    elif metadata.head == "packed":
        corners, scores, classes = _suppress(first[:4].T / input_pixels, first[4:].T, rule, placement)
    else:
        corners, scores, classes = _suppress(first, outputs["scores"][0], rule, placement)
    boxes = corners * np.array(photo_size * 2)
    return [
        Detection(_label(metadata, int(classes[i])), int(classes[i]), float(scores[i]), tuple(boxes[i].tolist()))
        for i in np.flatnonzero(scores > np.float32(rule.conf))[: rule.max_det]
    ]


def predictions(outputs: Arrays, metadata: Metadata, top: int) -> list[Prediction]:
    """The first sample's likeliest classes."""
    if not is_classifier(metadata):
        raise ConvchainError("This artifact is no classifier: it does not give one score for each class.")
    scores = next(iter(outputs.values()))[0].ravel().copy()
    for index, parent in enumerate(metadata.class_parents):
        scores[index] *= scores[parent] if parent >= 0 else 1
    best = np.argsort(-scores, kind="stable")[:top].tolist()
    return [Prediction(_label(metadata, index), index, float(scores[index])) for index in best]


def is_classifier(metadata: Metadata) -> bool:
    return metadata.head is None and metadata.class_count is not None


def _suppress(
    boxes: np.ndarray, scores: np.ndarray, rule: NmsRule, placement: Placement
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What `ir.detection.detections` computes, but touching only the few scores above the threshold."""
    pairs = np.flatnonzero(scores > np.float32(rule.conf))
    anchors, classes = np.divmod(pairs, scores.shape[1])
    best_first = np.argsort(-scores[anchors, classes], kind="stable")[: rule.candidates]
    anchors, classes = anchors[best_first], classes[best_first]
    centres, halves = boxes[anchors, :2], boxes[anchors, 2:] / 2
    corners = placement.onto_photo(np.hstack([centres - halves, centres + halves]))
    nms = ops.Nms(scores.shape[1], rule.iou, rule.distance_power)
    kept = nms.evaluate(corners[None], classes[None])[0]
    return corners[kept], scores[anchors, classes][kept], classes[kept]


def _label(metadata: Metadata, class_id: int) -> str:
    return metadata.names[class_id] if 0 <= class_id < len(metadata.names) else str(class_id)
