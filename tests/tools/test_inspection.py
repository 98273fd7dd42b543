import json
import subprocess
import sys

import pytest

import convchain
from convchain import ConvchainError
from tests.support import MODELS, SHAPES

SMALL = """[net]
width=16
height=8
channels=3
[convolutional]
filters=4
size=3
pad=1
batch_normalize=1
activation=leaky
[convolutional]
filters=4
size=3
pad=1
groups=2
activation=linear
[shortcut]
from=-2
[maxpool]
size=2
stride=2
[connected]
output=10
activation=linear
"""
MAP_BYTES = 4 * 8 * 16 * 4


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small.cfg").write_text(SMALL)
    return tmp_path / "small.cfg"


def test_counts_need_no_weights(small):
    inspection = convchain.inspect(str(small))
    rows = [(x.origin.line, x.shape, x.parameters, x.macs, x.output_bytes) for x in inspection.layers[1:]]
    assert rows == [
        (5, (1, 4, 8, 16), 4 * 27 + 4, 128 * 4 * 27, MAP_BYTES),
        (11, (1, 4, 8, 16), 4 * 18 + 4, 128 * 4 * 18, MAP_BYTES),
        (17, (1, 4, 8, 16), 0, 0, MAP_BYTES),
        (19, (1, 4, 4, 8), 0, 0, MAP_BYTES // 4),
        (22, (1, 10, 1, 1), 1290, 1280, 40),
    ]
    assert vars(inspection.totals) == {"parameters": 1478, "macs": 24320, "peak_activation_bytes": 3 * MAP_BYTES}
    assert not inspection.metadata.random_weights


def test_counts_follow_the_options(small):
    assert convchain.inspect(small, batch=3).totals.macs == 3 * 24320


def test_symbolic_sizes_are_counted_at_the_models_own():
    fixed, dynamic = (convchain.inspect(SHAPES / "shapes.cfg", size=size) for size in (None, "dynamic"))
    assert dynamic.totals.macs == fixed.totals.macs
    assert json.loads(dynamic.to_json())["layers"][0]["shape"] == [1, 3, "height", "width"]


def test_every_format_of_a_model_costs_the_same(shapes, shapes_onnx, tmp_path):
    sources = [SHAPES / "shapes.cfg", shapes_onnx, shapes.to_caffe(tmp_path / "shapes.prototxt")]
    (tmp_path / "shapes.caffemodel").unlink()
    upsampling = 32 * 10 * 10  # Caffe does it with a deconvolution
    assert [convchain.inspect(source).totals.macs for source in sources] == [13_260_800] * 2 + [13_260_800 + upsampling]


def test_every_recorded_model_can_be_inspected():
    for case in convchain.zoo.cases.find_cases(MODELS):
        if "refuse" not in case.info and not case.may_refuse("reference"):
            inspection = convchain.inspect(case.model_file, **case.options)
            assert json.loads(inspection.to_json())["totals"]["peak_activation_bytes"] > 0, case


def test_a_module_is_described_without_being_loaded(shapes_so):
    script = (
        "import sys, pathlib, convchain\n"
        "print(convchain.inspect(sys.argv[1]).metadata.names, 'tvm' in sys.modules)\n"
        "print(sys.argv[1] in pathlib.Path('/proc/self/maps').read_text())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, shapes_so], text=True)
    assert printed == "('circle', 'square', 'triangle') False\nFalse\n"
    with pytest.raises(ConvchainError, match="--size does not apply"):
        convchain.inspect(shapes_so, size=320)


@pytest.mark.parametrize("kind", ["default", "diounms"])  # the second is a Loop, which cannot be imported
def test_an_artifact_with_nms_is_described(tmp_path, kind):
    (cfg := tmp_path / "m.cfg").write_text((SHAPES / "shapes.cfg").read_text() + f"\nnms_kind={kind}\n")
    path = convchain.load(cfg, SHAPES / "shapes.weights", head="nms", max_det=9).to_onnx(tmp_path / "nms.onnx")
    metadata = convchain.inspect(path).metadata
    assert (metadata.head, metadata.outputs["detections"].shape) == ("nms", (1, 9, 6))


def test_random_weights_in_an_artifact_show(small, tmp_path, command):
    path = convchain.load(small, random_weights=True).to_onnx(tmp_path / "random.onnx")
    assert "weights      random" in command("inspect", path).out


def test_relay_text_is_described(shapes, tmp_path):
    metadata = convchain.inspect(shapes.to_relay(tmp_path / "m.relay", verify=False)).metadata
    assert (metadata.outputs, metadata.names, metadata.sources) == (
        shapes.outputs,
        shapes.names,
        shapes.metadata.sources,
    )


def test_a_plain_relu_is_not_called_leaky(tmp_path):
    (tmp_path / "m.cfg").write_text("[net]\nwidth=4\nheight=4\nchannels=1\n[activation]\nactivation=relu\n")
    assert convchain.inspect(tmp_path / "m.cfg").layers[-1].ops == ["Relu"]
