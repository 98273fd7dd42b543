"""Relay text. The tests that run it need a TVM with Relay, whose Python RELAY_PYTHON names: see .ci/real-relay."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import convchain
from convchain.artifact.metadata import MODULE_MARKER, Metadata
from convchain.ir import ops
from tests.emit.samples import TEXT_SAMPLES, assert_same, sample
from tests.support import TWO_HEADS, cases, model_of, normal, placeholder

needs_relay = pytest.mark.skipif("RELAY_PYTHON" not in os.environ, reason="RELAY_PYTHON is not set")


def assert_right_in_relay(model, inputs, folder, tolerance=1e-5):
    files = [model.to_relay(folder / "model.relay"), folder / "in.npz", folder / "out.npz"]
    np.savez(files[1], *inputs.values())
    subprocess.run([os.environ["RELAY_PYTHON"], Path(__file__).with_name("judge.py"), *files], check=True)
    assert_same(list(np.load(files[2]).values()), model.run(inputs), tolerance)


@needs_relay
@pytest.mark.parametrize("name", TEXT_SAMPLES)
def test_operators_match_the_reference(name, tmp_path):
    assert_right_in_relay(*sample(TEXT_SAMPLES[name]), tmp_path)


@needs_relay
@cases("darknet/yolo_two_heads", "darknet/region_tree", "darknet/reorg_*", "darknet/act_mish", "darknet/connected_bn")
def test_recorded_cases(case, tmp_path):
    assert_right_in_relay(case.load(), case.inputs, tmp_path, 1e-4)


@needs_relay
@pytest.mark.parametrize(("threshold", "second_survives"), [(0.5, True), (0.49, False), (0, False)])
def test_nms_suppresses_only_above_the_threshold(threshold, second_survives, tmp_path):
    boxes, labels = placeholder(1, 4, 4), placeholder(1, 4, name="labels")
    model = model_of([boxes, labels], [ops.Nms(1, threshold)(boxes, labels)])
    inputs = {"x": np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6], [8, 8, 9, 9]]])}
    inputs["labels"] = np.float32([[0, 0, 0, -1]])
    assert model.run(inputs)["y0"].tolist() == [[True, second_survives, True, False]]
    assert_right_in_relay(model, inputs, tmp_path)


def test_a_detector_is_written_in_the_operators_that_toolchains_match(tmp_path):
    text = convchain.load(TWO_HEADS).to_relay(tmp_path / "m.relay").read_text()
    operators = set(re.findall(r"= (nn\.\w+)", text))
    assert operators == {"nn.conv2d", "nn.bias_add", "nn.leaky_relu", "nn.upsampling"}


@pytest.mark.parametrize("name", sorted(TEXT_SAMPLES.keys() - {"names"}))
def test_main_takes_the_inputs_and_then_the_weights_and_reads_each(name, tmp_path):
    model, _ = sample(TEXT_SAMPLES[name])
    text = model.to_relay(tmp_path / "m.relay").read_text()
    parameters = re.findall(r"%(\w+): Tensor", text)
    assert parameters == [*model.inputs, *np.load(tmp_path / "m.params.npz")]
    assert set(re.findall(r"%([a-z]\w*)(?![\w:])", text)) == set(parameters)


def test_names_stay_text(tmp_path):
    model, _ = sample(TEXT_SAMPLES["names"])
    _, comment, *code = model.to_relay(tmp_path / "m.relay").read_text().splitlines()
    assert list(Metadata.from_json(comment.removeprefix(f"// {MODULE_MARKER}"), "m").inputs) == list(model.inputs)
    assert re.findall(r"%(\S+): Tensor", "".join(code))[:6] == ["fn_1", "key_1", "v0", "v_", "a_", "a__1"]
    assert not any("*/" in line or "= x" in line for line in code)


def test_writing_needs_no_tvm(tmp_path):
    program = "import sys, convchain; sys.modules['tvm'] = None; convchain.load(sys.argv[1]).to_relay(sys.argv[2])"
    subprocess.run([sys.executable, "-c", program, TWO_HEADS, tmp_path / "m.relay"], check=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.params.npz", "m.relay"]


def test_what_relay_cannot_hold_is_refused(tmp_path):
    with pytest.raises(convchain.ConvchainError, match="--batch"):
        convchain.load(TWO_HEADS, batch="dynamic").to_relay(tmp_path / "m.relay")
    boxes = placeholder(1, 4, 4)
    by_distance = model_of([boxes], [ops.Nms(1, 0.5, 0.6)(boxes, np.abs(normal(1, 4)).round())])
    with pytest.raises(convchain.ConvchainError, match="--head boxes"):
        by_distance.to_relay(tmp_path / "m.relay")
    assert not list(tmp_path.iterdir())
