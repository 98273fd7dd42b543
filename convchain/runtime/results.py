"""From a network's outputs to detections and class predictions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convchain.artifact.heads import Head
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


@dataclass(frozen=True, eq=False)
class Detections:
    """A photo's detections as arrays, best first. Measuring accuracy takes hundreds, and needs no object for each."""

    classes: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray  # [detections, 4], as in `Detection`
    names: Sequence[str] = ()

    def __iter__(self) -> Iterator[Detection]:
        for class_id, score, box in zip(self.classes.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True):
            yield Detection(_label(self.names, class_id), class_id, score, tuple(box))


@dataclass(frozen=True)
class Candidates:
    """The scores above a threshold, in the order of their anchors and then their classes."""

    boxes: np.ndarray  # in the head's own form and unit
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
) -> Detections:
    """The first sample's."""
    head = metadata.layout
    found = outputs if isinstance(outputs, Candidates) else _candidates(outputs, head, rule)
    unit = np.array(input_size * 2, "f4") if head.in_pixels else 1

    def corners_of(places: np.ndarray) -> np.ndarray:
        boxes = found.boxes.take(places, axis=0) / unit
        return placement.onto_photo(boxes if head.corners else _corners(boxes))

    if head.has_nms:
        kept = _largest(found.scores, rule.max_det)
        corners = corners_of(kept)
    else:
        last_pixel = np.array([0, 0, 1, 1], "f4") / np.array(photo_size * 2, "f4") if head.inclusive else 0
        kept, corners = _suppress(found, corners_of, rule, last_pixel)
    kept, boxes = kept[: rule.max_det], corners[: rule.max_det] * np.array(photo_size * 2)
    return Detections(found.classes[kept], found.scores[kept], boxes, metadata.names)


def predictions(outputs: Arrays, metadata: Metadata, top: int) -> list[Prediction]:
    """The first sample's likeliest classes."""
    if not is_classifier(metadata):
        raise ConvchainError("This artifact is no classifier: it does not give one score for each class.")
    scores = next(iter(outputs.values()))[0].ravel().copy()
    for index, parent in enumerate(metadata.class_parents):
        scores[index] *= scores[parent] if parent >= 0 else 1
    best = np.argsort(-scores, kind="stable")[:top].tolist()
    return labelled([(float(scores[index]), index) for index in best], metadata.names)


def labelled(scored_classes: Iterable[tuple[float, int]], names: Sequence[str]) -> list[Prediction]:
    return [Prediction(_label(names, class_id), class_id, score) for score, class_id in scored_classes]


def is_classifier(metadata: Metadata) -> bool:
    return metadata.head is None and metadata.class_count is not None


def _candidates(outputs: Arrays, head: Head, rule: NmsRule) -> Candidates:
    """Those of the first sample."""
    columns = {column: x[0] for name, y in outputs.items() for column, x in head.split(name, y).items()}
    boxes, conf = columns["box"], np.float32(rule.conf)
    if "scores" in columns:
        scores = columns["scores"]
        anchors, classes = np.divmod(np.flatnonzero(scores > conf), scores.shape[1])
        return Candidates(boxes.take(anchors, axis=0), scores[anchors, classes], classes, scores.shape[1])
    is_found = columns["score"] > conf  # which no filler row is
    if "image" in columns:
        is_found &= columns["image"] == 0
    rows, _ = is_found.nonzero()
    scores, classes = columns["score"].take(rows), columns["class"].take(rows).astype(int)
    return Candidates(boxes.take(rows, axis=0), scores, classes, max(classes.tolist(), default=0) + 1)


def _corners(boxes: np.ndarray) -> np.ndarray:
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    return np.concatenate([centres - halves, centres + halves], 1)


def _suppress(
    found: Candidates, corners_of: Callable[[np.ndarray], np.ndarray], rule: NmsRule, margin: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """The places and corners of the survivors, best first. As `ir.detection.detections`, but without its cap."""
    nms = ops.Nms(found.class_count, rule.iou, rule.distance_power)
    # A box cannot remove a better one, so if the best few give `max_det` survivors, the rest do not matter.
    count = 2 * rule.max_det
    while True:
        best = _largest(found.scores, count)
        corners = corners_of(best)
        kept = _survivors(nms, corners + margin, found.classes[best])
        if count >= len(found.scores) or np.count_nonzero(kept) >= rule.max_det:
            return best[kept], corners[kept]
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


def _label(names: Sequence[str], class_id: int) -> str:
    return names[class_id] if 0 <= class_id < len(names) else str(class_id)
