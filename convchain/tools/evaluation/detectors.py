"""Scores a detector's findings, photo by photo."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import cast

import numpy as np

from convchain.datasets.labels import OBJECT, BoxLabels
from convchain.errors import ConvchainError
from convchain.runtime import Detection, PhotoResult
from convchain.runtime.results import Detections
from convchain.tools.evaluation.coco_map import coco_average_precision
from convchain.tools.evaluation.darknet_map import average_precision, judge
from convchain.tools.evaluation.pairing import Pair
from convchain.tools.evaluation.results import DetectedClass, DetectorResult

# All that is kept of a detection. `box` is left, top, width and height in pixels, and `class_id` is the labels'.
_FOUND = np.dtype(
    [("photo", "i4"), ("class_id", "i4"), ("box", "f8", 4), ("score", "f4"), ("hit", "?"), ("counted", "?")]
)
_UNPAIRED = -1
_PHOTOS_IN_A_ROW = 64


def score_detector(
    artifact: str,
    findings: Iterable[tuple[int, PhotoResult[Detection]]],
    labels: BoxLabels,
    pairs: Sequence[Pair],
    conf: float,
) -> DetectorResult:
    """`findings` have the numbers of their photos. The objects of other photos do not count."""
    found, objects = _judged(findings, labels, pairs)
    if objects["ignored"].all():
        raise ConvchainError(f"The labels of {labels.source} hold no objects, so there is nothing to measure.")
    by_class = zip(pairs, _by_class(found, pairs), _by_class(objects, pairs), strict=True)
    classes = [_score_class(*of_class, conf=conf) for of_class in by_class]
    right, wrong = sum(item.true_positives for item in classes), sum(item.false_positives for item in classes)
    wanted = sum(item.objects for item in classes)
    return DetectorResult(
        artifact,
        map50=float(np.mean([item.ap50 for item in classes])),
        map=float(np.mean([item.ap for item in classes if item.ap is not None])),
        precision=right / max(right + wrong, 1),
        recall=right / wanted,
        true_positives=right,
        false_positives=wrong,
        false_negatives=wanted - right,
        conf=conf,
        detections=len(found),
        classes=classes,
    )


def _judged(
    findings: Iterable[tuple[int, PhotoResult[Detection]]], labels: BoxLabels, pairs: Sequence[Pair]
) -> tuple[np.ndarray, np.ndarray]:
    """All detections and all objects, in pixels."""
    starts = np.searchsorted(labels.objects["photo"], range(len(labels.photos) + 1))
    class_ids = np.full(max(pair.in_model for pair in pairs) + 2, _UNPAIRED)  # the last stands for all beyond
    class_ids[[pair.in_model for pair in pairs]] = [pair.in_labels for pair in pairs]
    all_found, all_objects = bytearray(), bytearray()
    # Judging photos in a row, and not each between two runs of the network, finds the processor's caches warm.
    for index, result in chain.from_iterable(batched(findings, _PHOTOS_IN_A_ROW, strict=False)):
        objects = labels.objects[starts[index] : starts[index + 1]].copy()
        if labels.sizes is None:
            objects["box"] *= result.size * 2
        elif (stated := labels.sizes[index]).all() and tuple(stated) != result.size:
            raise ConvchainError(
                f"{labels.source} has boxes for a photo of {stated[0]}x{stated[1]}, but {result.photo} is "
                f"{result.size[0]}x{result.size[1]} when upright. Use the photos that were labelled."
            )
        detections = cast(Detections, result.unlisted)
        classes = class_ids.take(detections.classes, mode="clip")
        (paired,) = ((classes != _UNPAIRED) & (detections.classes >= 0)).nonzero()
        corners, found = detections.boxes.take(paired, axis=0), np.empty(len(paired), _FOUND)
        found["photo"], found["score"] = index, detections.scores[paired]
        found["class_id"], found["box"] = classes[paired], _with_sizes(corners)
        found["hit"], found["counted"] = judge(found, objects)
        # Darknet judges boxes as they are, and COCO's tools get them clipped.
        found["box"] = _with_sizes(corners.clip(0, result.size * 2))
        all_found += found.tobytes()
        all_objects += objects.tobytes()
    return np.frombuffer(all_found, _FOUND), np.frombuffer(all_objects, OBJECT)


def _with_sizes(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _by_class(boxes: np.ndarray, pairs: Sequence[Pair]) -> Iterator[np.ndarray]:
    order = np.argsort(boxes["class_id"], kind="stable")
    class_ids = boxes["class_id"][order]
    for pair in pairs:
        start, stop = np.searchsorted(class_ids, np.array([pair.in_labels, pair.in_labels + 1], class_ids.dtype))
        yield boxes.take(order[start:stop])


def _score_class(pair: Pair, found: np.ndarray, objects: np.ndarray, conf: float) -> DetectedClass:
    hits, scores = found["hit"][found["counted"]], found["score"][found["counted"]]
    wanted = int(np.count_nonzero(~objects["ignored"]))
    ap50, curve = average_precision(hits[np.argsort(-scores, kind="stable")], wanted)
    confident = hits[scores > np.float32(conf)]
    right = int(confident.sum())
    ap = coco_average_precision(found, objects)
    return DetectedClass(pair.in_labels, pair.name, wanted, ap50, ap, right, len(confident) - right, curve)
