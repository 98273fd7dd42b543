"""No detection is dropped in silence: a threshold is applied, or refused."""

import re
import shutil

import numpy as np
import pytest

import convchain
from convchain import ConvchainError, Runner
from convchain.artifact.metadata import Metadata
from convchain.ir import ops
from convchain.ir.detection import NmsRule
from convchain.runtime.photos import Placement
from convchain.runtime.results import _survivors, detections
from tests.support import MODELS, SAMPLE


def test_nms_outside_the_graph_has_no_cap():
    """Two equal boxes for each of 2,500 separate objects."""
    centres = (np.indices((50, 50)).reshape(2, -1).T.repeat(2, axis=0) + 0.5) / 50
    boxes = np.hstack([centres, np.full_like(centres, 0.01)]).astype("f4")
    outputs = {"boxes": boxes[None], "scores": np.full((1, 5000, 1), 0.9, "f4")}
    metadata = Metadata("darknet", head="boxes")
    found = detections(outputs, metadata, NmsRule(max_det=3000), (50, 50), Placement(0, 0, 1, 1), (50, 50))
    assert len({item.box for item in found}) == len(found.scores) == 2500


@pytest.mark.parametrize("distance_power", [None, 0.6])
@pytest.mark.parametrize("threshold", [0, 0.05, 0.45, 0.9, 1])
def test_nms_keeps_what_comparing_all_pairs_keeps(threshold, distance_power):
    rng, op = np.random.default_rng(0), ops.Nms(3, threshold, distance_power)
    centres, halves = rng.integers(12, size=(900, 2)) / 4, np.exp(rng.normal(-1, 0.7, (900, 2))).round(1)
    boxes, labels = np.hstack([centres - halves, centres + halves]).astype("f4"), rng.integers(-1, 3, 900).astype("f4")
    boxes[rng.integers(900, size=30), rng.integers(4, size=30)] = [np.nan, np.inf, -np.inf, 1e30, -5] * 6
    with np.errstate(all="ignore"):
        removes = op.overlap(boxes.T[:, :, None], boxes.T, np.maximum, np.minimum, np.power) > np.float32(threshold)
    want = labels >= 0
    for index in range(900):
        if want[index]:
            want[index + 1 :] &= ~(removes[index] & (labels == labels[index]))[index + 1 :]
    np.testing.assert_array_equal(op.evaluate(boxes[None], labels[None])[0], want)

    few = np.flatnonzero(labels >= 0)[:100]  # which `detect` compares in a way of its own
    np.testing.assert_array_equal(_survivors(op, boxes[few], labels[few]), want[few])


@pytest.fixture
def ssd(tmp_path):
    """Loads a recorded SSD with other fields in its DetectionOutput."""
    folder = MODELS / "caffe/fork_ssd_detection"
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)

    def load(fields, **options):
        text = (folder / "model.prototxt").read_text()
        for name, value in fields.items():
            text, count = re.subn(rf"{name}: [\d.]+", f"{name}: {value}", text)
            assert count == 1
        (tmp_path / "model.prototxt").write_text(text)
        return convchain.load(tmp_path / "model.prototxt", scale=1 / 255, **options)

    return load


@pytest.mark.parametrize(
    ("option", "advice"), [({"conf": 0.01}, "confidence_threshold: 0.01"), ({"max_det": 50}, "keep_top_k: 50")]
)
def test_an_ssd_refuses_what_its_own_nms_has_dropped(ssd, tmp_path, option, advice):
    strict = {"confidence_threshold": 0.3, "keep_top_k": 5}
    with pytest.raises(ConvchainError, match=advice):
        ssd(strict, **option)
    runner = Runner(convchain.load(ssd(strict).to_onnx(tmp_path / "a.onnx")).to_onnx(tmp_path / "b.onnx"))
    with pytest.raises(ConvchainError, match=advice):
        runner.detect(SAMPLE, **option)
    assert runner.detect(SAMPLE, conf=0.3, max_det=5) == runner.detect(SAMPLE)

    loose = Runner(ssd({"confidence_threshold": 0.01, "keep_top_k": 50}).to_onnx(tmp_path / "c.onnx"))
    assert len(loose.detect(SAMPLE, conf=0.01, max_det=50)) > 5
