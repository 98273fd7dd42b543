"""Scores a classifier's predictions, photo by photo."""

from collections import Counter
from collections.abc import Iterable, Sequence

from convchain.datasets.labels import ClassLabels
from convchain.runtime import PhotoResult, Prediction
from convchain.tools.evaluation.pairing import Pair
from convchain.tools.evaluation.results import ClassifiedClass, ClassifierResult


def score_classifier(
    artifact: str, findings: Iterable[tuple[int, PhotoResult[Prediction]]], labels: ClassLabels, pairs: Sequence[Pair]
) -> ClassifierResult:
    """`findings` have the numbers of their photos, and the five likeliest classes of each."""
    paired = {pair.in_labels: pair for pair in pairs}
    photos, top1, top5 = Counter[Pair](), Counter[Pair](), Counter[Pair]()
    for index, result in findings:
        truth, likeliest = paired[labels.classes[index]], [item.class_id for item in result.found]
        photos[truth] += 1
        top1[truth] += truth.in_model == likeliest[0]
        top5[truth] += truth.in_model in likeliest
    classes = [
        ClassifiedClass(pair.in_labels, pair.name, count, top1[pair] / count, top5[pair] / count)
        for pair in pairs
        if (count := photos[pair])
    ]
    return ClassifierResult(artifact, top1.total() / photos.total(), top5.total() / photos.total(), classes)
