"""From a network's outputs to detections and class predictions."""

from dataclasses import dataclass

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.errors import ConvchainError
from convchain.ir import ops
from convchain.ir.detection import NmsRule
from convchain.ir.signature import Arrays
from convchain.runtime.photos import Placement

_FEW_BOXES = 100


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


@dataclass(frozen=True)
class Candidates:
    """The scores above a threshold, in the order of their anchors and then their classes."""

    boxes: np.ndarray  # centre x, centre y, width, height, in the head's own unit
    scores: np.ndarray
    classes: np.ndarray
    class_count: int


def detections(
    outputs: Arrays | Candidates,
    metadata: Metadata,
    rule: NmsRule,
    input_size: tuple[int, ...],
    placement: Placement,
    photo_size: tuple[int, ...],
) -> list[Detection]:
    """The first sample's detections, best first."""
    input_pixels = np.array(input_size * 2, "f4")
    if isinstance(outputs, Candidates) or metadata.head in ("boxes", "packed"):
        found = outputs if isinstance(outputs, Candidates) else _candidates(outputs, rule)
        corners, scores, classes = _suppress(found, input_pixels if metadata.head == "packed" else 1, rule, placement)
    elif metadata.head == "nms":
        rows = next(iter(outputs.values()))[0]
        rows = rows[rows[:, 4] > np.float32(rule.conf)]
        corners, scores, classes = placement.onto_photo(rows[:, :4] / input_pixels), rows[:, 4], rows[:, 5]
    else:  # an SSD's
        rows = next(iter(outputs.values()))[0, 0]
        rows = rows[(rows[:, 0] == 0) & (rows[:, 1] >= 0) & (rows[:, 2] > np.float32(rule.conf))]
        rows = rows[np.argsort(-rows[:, 2], kind="stable")]
        corners, scores, classes = placement.onto_photo(rows[:, 3:]), rows[:, 2], rows[:, 1]
    columns = (classes.astype(int), scores, corners * np.array(photo_size * 2))
    return [
        Detection(_label(metadata, class_id), class_id, score, tuple(box))
        for class_id, score, box in zip(*(column[: rule.max_det].tolist() for column in columns), strict=True)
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


def _candidates(outputs: Arrays, rule: NmsRule) -> Candidates:
    first = next(iter(outputs.values()))[0]
    boxes, scores = (first[:4].T, first[4:].T) if len(outputs) == 1 else (first, outputs["scores"][0])
    anchors, classes = np.divmod(np.flatnonzero(scores > np.float32(rule.conf)), scores.shape[1])
    return Candidates(boxes.take(anchors, axis=0), scores[anchors, classes], classes, scores.shape[1])


def _suppress(
    found: Candidates, unit: np.ndarray | int, rule: NmsRule, placement: Placement
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `ir.detection.detections`, but without its cap. `unit` is the input's size in the boxes' unit."""
    nms = ops.Nms(found.class_count, rule.iou, rule.distance_power)
    # A box cannot remove a better one, so if the best few give `max_det` survivors, the rest do not matter.
    count = 2 * rule.max_det
    while True:
        best = _largest(found.scores, count)
        boxes, classes = found.boxes[best] / unit, found.classes[best]
        centres, halves = boxes[:, :2], boxes[:, 2:] / 2
        corners = placement.onto_photo(np.concatenate([centres - halves, centres + halves], 1))
        kept = _survivors(nms, corners, classes)
        if count >= len(found.scores) or np.count_nonzero(kept) >= rule.max_det:
            return corners[kept], found.scores[best][kept], classes[kept]
        count *= 4


def _survivors(nms: ops.Nms, corners: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A few boxes are compared all with all, since `evaluate` takes half as long as a GPU takes for the network."""
    if len(classes) > _FEW_BOXES:
        return nms.evaluate(corners[None], classes[None])[0]
    edges = np.ascontiguousarray(corners.T)
    with np.errstate(all="ignore"):
        overlaps = nms.overlap(edges[:, :, None], edges[:, None], np.maximum, np.minimum, np.power)
    is_apart = ~(overlaps > np.float32(nms.threshold)) | (classes[:, None] != classes)
    alive = np.ones(len(classes), bool)
    for best in range(len(classes) - 1):
        if alive[best]:
            alive[best + 1 :] &= is_apart[best, best + 1 :]
    return alive


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of up to `count` values, best first. Of equals the earliest wins."""
    if count >= len(values):
        return (-values).argsort(kind="stable")
    places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]


def _label(metadata: Metadata, class_id: int) -> str:
    return metadata.names[class_id] if 0 <= class_id < len(metadata.names) else str(class_id)
