"""Each op in stock layers, judged by importing the files again."""

import re

import numpy as np
import pytest

import convchain
from convchain import ConvchainError
from convchain.importers.caffe.kinds import KINDS
from convchain.ir import Origin, Window, at, ops
from tests.emit.caffe.graphs import GRAPHS
from tests.emit.samples import assert_same, sample
from tests.support import MODELS, Case, assert_as_recorded, cases, model_of, normal, placeholder

STOCK = {name for name, kind in KINDS.items() if not kind.fork} - {"Swish", "Clip"} | {"Input", "DummyData"}


def round_trip(model, folder):
    path = model.to_caffe(folder / "model.prototxt", verify=False)
    text = path.read_text(encoding="utf-8")
    assert set(re.findall(r'^  type: "(.*)"', text, re.MULTILINE)) <= STOCK
    assert "round_mode" not in text
    return convchain.load(path)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_emitter(name, tmp_path):
    model, inputs = sample(GRAPHS[name])
    assert_same(list(round_trip(model, tmp_path).run(inputs).values()), model.run(inputs))


@cases("darknet/*")
def test_matches_darknet(case, tmp_path):
    if case.folder.name == "act_piecewise":
        with pytest.raises(ConvchainError, match=r"line 39, layer conv_7: .* compute Floor"):
            case.load().to_caffe(tmp_path / "model.prototxt")
        return
    assert_as_recorded(round_trip(case.load(), tmp_path).run(case.inputs), case)


def test_all_that_is_lacking_is_named_at_once(tmp_path):
    x = placeholder(2, 3)
    with at(Origin("gelu", "m.onnx")):
        y = ops.Erf()(x)
    with at(Origin("power", "m.onnx")):
        y = ops.Pow()(x, y)
    with pytest.raises(ConvchainError, match=r"layer gelu: .* Erf.\n.*layer power: .* Pow.\n.*--outputs"):
        model_of([x], [y]).to_caffe(tmp_path / "model.prototxt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("folder", "options"), [("darknet/yolo_single", {"head": "nms"}), ("caffe/fork_ssd_detection", {})]
)
def test_nms_is_refused(folder, options, tmp_path):
    with pytest.raises(ConvchainError, match=r"^[^\n]* compute Nms.\n.*--head raw"):
        Case(MODELS / folder).load(**options).to_caffe(tmp_path / "model.prototxt")


@pytest.mark.parametrize(
    ("shape", "build", "words"),
    [
        ((3,), lambda x: ops.TopK(0, 1)(x), "only float32, but the output 'y0' is int64"),
        ((3,), lambda x: ops.Where()(ops.Greater()(x, 0), ops.Log()(x), 0), "Where"),  # 0 * NaN is not 0
        ((3,), lambda x: ops.Pad(((1, 0),), -np.inf)(x), "infinity"),
        ((1 << 16, 1 << 15), ops.Tanh(), "limit of 2,147,483,647 values"),
        ((1, 1, 1 << 14, 1 << 14), ops.Conv(normal(1, 1, 3, 3), normal(1), Window.square(3)), "unfold"),
        ((1, 1 << 15), ops.Dense(np.broadcast_to(np.float32(1), (1 << 14, 1 << 15)), normal(1 << 14)), "at most"),
    ],
)
def test_what_caffe_cannot_hold_is_refused(shape, build, words, tmp_path):
    x = placeholder(*shape)
    with pytest.raises(ConvchainError, match=words):
        model_of([x], [build(x)]).to_caffe(tmp_path / "model.prototxt")
