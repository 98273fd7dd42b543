from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from convchain import ConvchainError, PhotoResult
from convchain.datasets.labels import OBJECT, BoxLabels, ClassLabels
from convchain.runtime.results import Detections
from convchain.tools.evaluation import Evaluation
from convchain.tools.evaluation.detectors import score_detector
from convchain.tools.evaluation.pairing import Pair, pair_classes


def scored(objects, photos, classes=1):
    """Objects are (photo, class, [left, top, width, height], ignored), and detections (class, score, the same box)."""
    labels = BoxLabels(
        source=Path("set"),
        photos=[Path(__file__)] * len(photos),
        first_uses={},
        objects=np.array(objects, OBJECT),
        sizes=np.zeros((len(photos), 2), int),
    )
    tables = [np.reshape([(k, s, x, y, x + w, y + h) for k, s, (x, y, w, h) in found], (-1, 6)) for found in photos]
    results = [PhotoResult("", (200, 200), Detections(x[:, 0].astype(int), x[:, 1], x[:, 2:])) for x in tables]
    return score_detector("net", enumerate(results), labels, [Pair(k, k, str(k)) for k in range(classes)], 0.25)


A, B, C, ELSEWHERE = ([left, 0, 10, 10] for left in (0, 20, 40, 100))


def test_the_area_under_the_curve_counts_classes_without_objects_as_nothing():
    objects = [(0, 0, A, False), (0, 0, B, False), (1, 0, A, False), (1, 0, C, False)]
    photos = [[(0, 0.9, A), (0, 0.8, A), (1, 0.6, B), (0, 0.1, B)], [(0, 0.7, ELSEWHERE), (0, 0.5, A)]]
    result = scored(objects, photos, classes=2)
    # Hits come at ranks 1, 4 and 5. The second takes the third's better precision.
    assert [item.ap50 for item in result.classes] == pytest.approx([(1 + 3 / 5 + 3 / 5) / 4, 0])
    assert result.map50 == pytest.approx(0.275)
    assert result.classes[0].curve[[0, 50, 51, 150, 151]].tolist() == [1, 1, 0.6, 0.6, 0]
    assert (result.true_positives, result.false_positives, result.false_negatives) == (2, 3, 2)
    assert (result.precision, result.recall, result.detections) == (0.4, 0.5, 6)


@pytest.mark.parametrize(
    ("objects", "found", "want"),
    [
        ([(A, False)], [[0, 0, 10, 5]], 0),  # an IoU of exactly 0.5
        ([(A, False), ([2, 0, 10, 10], False)], [A, [0.5, 0, 10, 10]], 0.5),  # no second choice
        ([(A, False), (B, True)], [B, A], 1),
        ([(A, True), (A, False)], [A], 1),
        ([([0, 0, 0, 0], False), (A, False)], [[0, 0, 0, 0], A], 0.25),
        ([(A, False)], [[-15, 0, 25, 10]], 0),  # it would be a hit if it were clipped
        ([(A, False)], [[np.nan] * 4, [0, 0, np.inf, 10], [9, 9, -8, -8], A], 0.25),
        ([(A, False)], [], 0),
    ],
)
def test_darknets_rule_for_a_hit(objects, found, want):
    detections = [(0, 0.9 - 0.1 * rank, box) for rank, box in enumerate(found)]
    assert scored([(0, 0, *item) for item in objects], [detections]).map50 == want


def test_cocos_measure_is_that_of_pycocotools(capfd):
    rng = np.random.default_rng(0)
    objects = [
        (photo, int(rng.integers(3)), [*rng.uniform(20, 100, 2), *rng.uniform(15, 60, 2)], rng.random() < 0.1)
        for photo in range(12)
        for _ in range(rng.integers(8))
    ]
    photos = [[] for _ in range(13)]
    for photo, class_id, box, _ in objects:
        for _ in range(150 if photo == 1 else rng.integers(4)):  # COCO keeps 100 of a class in a photo
            place = photo if rng.random() < 0.8 else int(rng.integers(13))
            class_id = class_id if rng.random() < 0.9 else 3
            photos[place].append((class_id, float(np.float32(rng.random())), (box + rng.normal(0, 3, 4)).tolist()))
    photos = [sorted(found, key=lambda item: -item[1]) for found in photos]

    truth = COCO()
    truth.dataset = {
        "images": [{"id": photo} for photo in range(13)],
        "categories": [{"id": class_id} for class_id in range(4)],
        "annotations": [
            {"id": number, "image_id": photo, "category_id": k, "bbox": box, "area": box[2] * box[3], "iscrowd": crowd}
            for number, (photo, k, box, crowd) in enumerate(objects, start=1)
        ],
    }
    truth.createIndex()
    results = [
        {"image_id": photo, "category_id": class_id, "score": score, "bbox": box}
        for photo, found in enumerate(photos)
        for class_id, score, box in found
    ]
    theirs = COCOeval(truth, truth.loadRes(results), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    assert theirs.stats[0] > 0.01
    assert scored(objects, photos, classes=4).map == pytest.approx(theirs.stats[0], abs=1e-12)
    assert capfd.readouterr().err == ""


def test_only_a_drop_beyond_the_limit_is_a_regression():
    first = scored([(0, 0, A, False)], [[(0, 0.9, A)]])
    others = [{"map50": 0.99, "map": 0.99, "recall": 0}, {"map50": 0.98}, {"map": 0.98}]
    results = [first, *(replace(first, artifact=f"net{index}", **worse) for index, worse in enumerate(others))]
    found = Evaluation(results, photos=1, max_drop=1).regressions
    assert [text.partition(" points")[0] for text in found] == [
        "The mAP@0.5 of net1 is 2.00",
        "The COCO mAP of net2 is 2.00",
    ]


def paired(shapes, own, theirs, used, kind=BoxLabels, **changes):
    """For each of the labels' classes that takes part, its number there and in a model of three classes."""
    uses = {class_id: f"place {class_id}" for class_id in used}
    more = {"objects": None} if kind is BoxLabels else {"classes": []}
    labels = kind(source=Path("set"), photos=[], first_uses=uses, names=tuple(theirs.split()), **more)
    metadata = replace(shapes.metadata, names=tuple(own.split()), **changes)
    return {pair.in_labels: pair.in_model for pair in pair_classes(labels, metadata, "net")}


@pytest.mark.parametrize(
    ("own", "theirs", "used", "kind", "want"),
    [
        ("a b c", "", [0], BoxLabels, {0: 0, 1: 1, 2: 2}),
        ("a b c", "C a", [0, 1], BoxLabels, {0: 2, 1: 0}),
        ("a b c", "all a b c", [1, 3], BoxLabels, {1: 0, 2: 1, 3: 2}),
        ("car motorbike bus", "car motorcycle bus", [1], BoxLabels, {0: 0, 1: 1, 2: 2}),
        ("car motorbike bus", "car motorcycle bus", [0], BoxLabels, {0: 0, 1: 1, 2: 2}),
        ("crane b crane", "crane b crane", [2], BoxLabels, {0: 0, 1: 1, 2: 2}),
        ("", "1 2 0", [0, 1, 2], BoxLabels, {0: 0, 1: 1, 2: 2}),
        ("1 2 0", "0 1", [0, 1], ClassLabels, {0: 2, 1: 0}),
        ("a b c", "0 2", [0, 1], ClassLabels, {0: 0, 1: 2}),
    ],
)
def test_classes_are_paired(shapes, own, theirs, used, kind, want):
    assert paired(shapes, own, theirs, used, kind) == want


def test_an_ssds_background_is_no_class(shapes):
    for theirs in ("", "x y"):
        assert paired(shapes, "background a b", theirs, [1], head="ssd") == {0: 1, 1: 2}


@pytest.mark.parametrize(
    ("own", "theirs", "used", "kind", "cause"),
    [
        ("a b c", "", [0, 3], BoxLabels, "place 3: class 3 is out of range, since net has 3 classes"),
        ("a b c", "a b c", [0, 3], BoxLabels, "place 3: class 3 is out of range, since set has 3 classes"),
        ("car motorbike bus", "bus car motorcycle", [0, 2], BoxLabels, "no single class named motorcycle"),
        ("", "all a b c", [1], BoxLabels, "The 4 classes of set cannot be paired with the 3 of net"),
        ("", "a b c", [0, 1, 2], ClassLabels, "give --names"),
    ],
)
def test_classes_are_not_guessed(shapes, own, theirs, used, kind, cause):
    with pytest.raises(ConvchainError, match=cause):
        paired(shapes, own, theirs, used, kind)
