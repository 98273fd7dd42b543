"""Runs models over one set of labelled photos."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.datasets.labels import BoxLabels, ClassLabels
from convchain.errors import ConvchainError, some_of
from convchain.importers.imported import Note
from convchain.ir.detection import NmsRule
from convchain.options import MAX_DETECTIONS, Options
from convchain.runtime import PhotoResult, Runner
from convchain.runtime.results import Detections, is_classifier
from convchain.system.progress import Progress
from convchain.tools.evaluation.classifiers import score_classifier
from convchain.tools.evaluation.darknet_map import LOWEST_SCORE
from convchain.tools.evaluation.detectors import score_detector
from convchain.tools.evaluation.pairing import Pair, pair_classes
from convchain.tools.evaluation.results import Result


@dataclass(frozen=True)
class Session:
    labels: BoxLabels | ClassLabels
    options: Options
    progress: Progress
    notes: list[Note]
    damaged: dict[Path, str] = field(default_factory=dict)

    def paired(self, metadata: Metadata, name: str) -> list[Pair]:
        """Refuses a model that these labels cannot judge."""
        if is_classifier(metadata) != isinstance(self.labels, ClassLabels):
            raise ConvchainError(f"Detectors and classifiers cannot be compared. Evaluate {name} on its own.")
        pairs = pair_classes(self.labels, metadata, name)
        moved = [pair for pair in pairs if pair.in_model != pair.in_labels + metadata.layout.has_background]
        if moved and isinstance(self.labels, BoxLabels):  # folders have no order to differ from
            examples = some_of([f"{pair.name} is its {pair.in_model}" for pair in moved])
            self.notes.append(Note(name, f"it numbers classes otherwise ({examples})", "they are paired by name"))
        if metadata.random_weights:
            self.notes.append(Note(name, "it has random weights", "its results mean nothing"))
        return pairs

    def score(self, runner: Runner, pairs: Sequence[Pair], name: str) -> Result:
        photos, size = self.labels.photos, self.options.size
        if isinstance(self.labels, ClassLabels):
            predictions = runner.classify_many(photos, 5, size=size)
            return score_classifier(name, self._readable(predictions, name), self.labels, pairs)
        most = runner.metadata.graph_nms.max_det if runner.metadata.graph_nms else MAX_DETECTIONS
        detections = runner.detect_many(photos, conf=LOWEST_SCORE, iou=self.options.iou, max_det=most, size=size)
        conf = NmsRule.conf if self.options.conf is None else self.options.conf
        return score_detector(name, self._readable(detections, name, most), self.labels, pairs, conf)

    def _readable(
        self, results: Generator[PhotoResult], name: str, max_det: int | None = None
    ) -> Iterator[tuple[int, PhotoResult]]:
        photos, usable, full = self.labels.photos, 0, 0
        with closing(results):
            for index, result in enumerate(results):
                self.progress(f"Running {name}", index, len(photos))
                if result.error:
                    self.damaged[photos[index]] = str(result.error)
                    continue
                usable += 1
                full += isinstance(result.unlisted, Detections) and len(result.unlisted.scores) == max_det
                yield index, result
        if not usable:
            raise ConvchainError(f"No photo of {self.labels.source} can be used. {self.damaged[photos[0]]}")
        if full:
            finding = f"it reached its limit of {max_det:,} detections in {full:,} of the photos"
            self.notes.append(Note(name, finding, "its curve ends early"))
        self.progress(f"Scoring {name}", 0, 0)


def check_can_be_judged(metadata: Metadata, name: str) -> None:
    if not (metadata.nms or is_classifier(metadata)):
        remedy = f"Convert its source with --head nms --conf {LOWEST_SCORE}"
        if metadata.head in ("raw", None):
            remedy = "For a Darknet detector, evaluate the .cfg, or an artifact made from it without --head raw"
        raise ConvchainError(f"{name} gives neither detections nor a score for each class. {remedy}.")
    if not metadata.preprocessing:
        raise ConvchainError(f"{name} does not say how to prepare a photo. Give --mean, --scale and --channel-order.")
    if (own := metadata.graph_nms) and np.float32(own.conf) > np.float32(LOWEST_SCORE):
        remedy = f"Convert it again with --conf {LOWEST_SCORE}, or without --head nms"
        if metadata.head == "ssd":
            remedy = f"Set confidence_threshold: {LOWEST_SCORE} in the prototxt's DetectionOutput, and use no --conf"
        elif metadata.head == "end2end":  # whose file does not record a lower threshold
            remedy = "Export it from Ultralytics again without nms=True"
        raise ConvchainError(
            f"{name} does its own NMS, which drops scores up to {own.conf:g} and so cuts the curve short. {remedy}."
        )
