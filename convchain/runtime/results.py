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
    shown = np.flatnonzero(scores > np.float32(rule.conf))[: rule.max_det]
    columns = (classes[shown].astype(int), scores[shown], corners[shown] * np.array(photo_size * 2))
    return [
        Detection(_label(metadata, class_id), class_id, score, tuple(box))
        for class_id, score, box in zip(*(column.tolist() for column in columns), strict=True)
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
    """As `ir.detection.detections`, but without its cap, and touching only the scores above the threshold."""
    pairs = np.flatnonzero(scores > np.float32(rule.conf))
    values = scores.flat[pairs]
    nms = ops.Nms(scores.shape[1], rule.iou, rule.distance_power)
    # A box cannot remove a better one, so if the best few give `max_det` survivors, the rest do not matter.
    count = 2 * rule.max_det
    while True:
        best = _largest(values, count)
        anchors, classes = np.divmod(pairs[best], scores.shape[1])
        centres, halves = boxes[anchors, :2], boxes[anchors, 2:] / 2
        corners = placement.onto_photo(np.hstack([centres - halves, centres + halves]))
        kept = nms.evaluate(corners[None], classes[None])[0]
        if count >= len(values) or np.count_nonzero(kept) >= rule.max_det:
            return corners[kept], values[best][kept], classes[kept]
        count *= 4


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of up to `count` values, best first. Of equals the earliest wins."""
    floor = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    places = np.flatnonzero(values >= floor)
    return places[np.argsort(-values[places], kind="stable")[:count]]


def _label(metadata: Metadata, class_id: int) -> str:
    return metadata.names[class_id] if 0 <= class_id < len(metadata.names) else str(class_id)
