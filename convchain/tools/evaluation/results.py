"""What an evaluation found. Every measure is a fraction from 0 to 1."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from convchain.importers.imported import Note

REPORT_VERSION = 1

_ROUNDING = 1e-9  # so that a drop of exactly the limit passes


@dataclass(frozen=True)
class DetectedClass:
    class_id: int  # as the labels number it
    name: str
    objects: int
    ap50: float
    ap: float | None  # COCO's has no value for a class without objects
    true_positives: int
    false_positives: int
    # The precision at evenly spaced recalls from 0 to 1.
    curve: np.ndarray = field(repr=False, compare=False)


@dataclass(frozen=True)
class DetectorResult:
    MEASURES: ClassVar = {"map50": "mAP@0.5", "map": "COCO mAP", "precision": "precision", "recall": "recall"}
    GUARDED: ClassVar = ("map50", "map")  # by `max_drop`
    COUNT: ClassVar = "objects"
    BY_CLASS: ClassVar = ("ap50", "AP@0.5")

    artifact: str
    map50: float  # as `darknet detector map`
    map: float  # COCO's mean over IoU 0.5 to 0.95
    # These five count only the detections above `conf`.
    precision: float
    recall: float
    true_positives: int
    false_positives: int
    false_negatives: int
    conf: float
    detections: int  # on the whole curve
    classes: Sequence[DetectedClass] = field(repr=False)


@dataclass(frozen=True)
class ClassifiedClass:
    class_id: int  # as the labels number it
    name: str
    photos: int
    top1: float
    top5: float


@dataclass(frozen=True)
class ClassifierResult:
    MEASURES: ClassVar = {"top1": "top-1", "top5": "top-5"}
    GUARDED: ClassVar = ("top1",)
    COUNT: ClassVar = "photos"
    BY_CLASS: ClassVar = ("top1", "Top-1")

    artifact: str
    top1: float
    top5: float
    classes: Sequence[ClassifiedClass] = field(repr=False)


type Result = DetectorResult | ClassifierResult


@dataclass(frozen=True)
class Evaluation:
    results: Sequence[Result]  # in the order of the models
    photos: int  # in the set
    unlabelled: Sequence[Path] = ()  # those without a label file, which count as showing nothing
    damaged: Mapping[Path, str] = field(default_factory=dict)  # those left out, each with the reason
    notes: Sequence[Note] = ()
    max_drop: float | None = None

    def change(self, result: Result, measure: str) -> float:
        """From the first result, in points."""
        return 100 * (getattr(result, measure) - getattr(self.results[0], measure))

    @property
    def regressions(self) -> list[str]:
        """A sentence for each measure that fell by more than `max_drop`."""
        return [
            f"The {result.MEASURES[measure]} of {result.artifact} is {drop:.2f} points below that of "
            f"{self.results[0].artifact}, and --max-drop allows {self.max_drop:g}."
            for result in self.results
            for measure in result.GUARDED
            if self.max_drop is not None and (drop := -self.change(result, measure)) > self.max_drop + _ROUNDING
        ]

    def to_json(self) -> str:
        record = {
            "format_version": REPORT_VERSION,
            "results": [{**vars(result), "classes": list(map(_record, result.classes))} for result in self.results],
            "photos": self.photos,
            "unlabelled": list(map(str, self.unlabelled)),
            "damaged": {str(photo): reason for photo, reason in self.damaged.items()},
            "notes": list(map(str, self.notes)),
            "regressions": self.regressions,
        }
        return json.dumps(record, indent=2)


def _record(scores: DetectedClass | ClassifiedClass) -> dict[str, Any]:
    return {key: value for key, value in vars(scores).items() if key != "curve"}
