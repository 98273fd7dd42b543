"""models/record.py, in each framework that is installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from convchain.zoo.cases import Case
from tests.support import MODELS, assert_as_recorded, assert_close, contents

HAS_DARKNET = Path(os.environ.get("DARKNET_LIBRARY", "/usr/lib/darknet/libdarknet.so")).exists()
DARKNET = pytest.mark.skipif(not HAS_DARKNET, reason="needs Debian's darknet")
CAFFE = pytest.mark.skipif(not os.environ.get("CAFFE_PYTHON"), reason="needs real Caffe: run .ci/real-caffe")


def record(folder):
    command = [sys.executable, MODELS / "record.py", folder, "--about", "A test."]
    return subprocess.run(command, capture_output=True, text=True)


def recorded(name, folder, without):
    shutil.copytree(MODELS / name, folder, ignore=shutil.ignore_patterns(*without), dirs_exist_ok=True)
    done = record(folder)
    assert done.returncode == 0, done.stderr
    return Case(folder)


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(f"darknet/{name}", marks=DARKNET) for name in ("yolo_single", "region_softmax", "detection")),
        pytest.param("caffe/batchnorm_factor", marks=CAFFE),
        "onnx/upsample9_symbolic_skip_concat",
    ],
)
def test_it_records_again_what_is_stored(name, tmp_path):
    case, stored = recorded(name, tmp_path, ["expected.npz"]), Case(MODELS / name)
    assert list(case.expected) == list(stored.expected)
    for name, want in stored.expected.items():
        assert_close(case.expected[name].squeeze(), want.squeeze())


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(f"darknet/{name}", marks=DARKNET) for name in ("yolo_two_heads", "connected")),
        pytest.param("caffe/batchnorm_factor", marks=CAFFE),
        "onnx/conv_same_lower_stride2",
    ],
)
def test_a_model_alone_becomes_a_case(name, tmp_path):
    case = recorded(name, tmp_path, ["*.npz", "*.json", "*.weights", "*.caffemodel"])
    assert case.info["about"] == "A test." and case.info["oracle"]
    assert_as_recorded(case.load().run(case.inputs), case)


@pytest.mark.parametrize(("without", "advice"), [("nothing", "Delete its expected.npz"), ("*.npz", "an input.npz")])
def test_a_refusal_changes_nothing(without, advice, tmp_path):
    folder = shutil.copytree(
        MODELS / "onnx/upsample9_symbolic_skip_concat", tmp_path / "case", ignore=shutil.ignore_patterns(without)
    )
    before, done = contents(folder), record(folder)
    assert (done.returncode, advice in done.stderr, contents(folder)) == (1, True, before)
