import hashlib
import json
from dataclasses import replace

import pytest

import convchain
from convchain import ConvchainError
from convchain.artifact.metadata import Metadata
from tests.support import SHAPES


def test_json_keeps_everything():
    metadata = convchain.load(SHAPES / "shapes.cfg", size="dynamic", batch="dynamic", head="nms").metadata
    assert Metadata.from_json(metadata.to_json(), "m.onnx") == metadata


# As released. Every later version must read it, so never regenerate it.
VERSION_1 = """{
"format_version": 1, "source_format": "darknet",
"preprocessing": {"fit": "letterbox", "sampling": "darknet", "channel_order": "bgr", "mean": [1.0], "scale": [0.5]},
"head": "nms", "nms": {"conf": 0.3, "iou": 0.5, "max_det": 9, "distance_power": 0.6},
"class_parents": [-1, 0], "default_sizes": {"height": 160}, "names": ["animal", "dog"],
"sources": {"m.cfg": "f7fe"}, "random_weights": true, "options": {"head": "nms", "size": "dynamic"},
"inputs": [{"name": "input", "shape": [1, 3, "height", 96], "dtype": "float32"}],
"outputs": [{"name": "detections", "shape": [1, 9, 6], "dtype": "float32"}],
"size_rules": {"equal": [["2*((height + 31)//32)", "((height + 15)//16)"]], "positive": ["height"]},
"multiply_adds": "216*((height + 1)//2)", "precision": "fp16",
"target": {"kind": "cuda", "arch": "sm_87", "machine": "aarch64", "cpu": "generic", "extensions": []},
"producer": "convchain 0.1.0"
}"""


def test_version_1_opens_whole():
    metadata = Metadata.from_json(VERSION_1, "m.so")
    want = json.loads(VERSION_1)
    want["preprocessing"] |= {"mean_image": None, "crop_fraction": [1.0, 1.0], "letterbox_grey": 127.5}
    want |= {"format_version": 2, "graph_nms": want["nms"], "dialect": None, "decoding": [], "quantization": None}
    assert json.loads(metadata.to_json()) == want
    assert [metadata.size_rules.allow({"height": height}) for height in (160, 170)] == [True, False]


def test_an_artifact_describes_itself(shapes, shapes_artifact):
    metadata = convchain.Runner(shapes_artifact).metadata
    assert replace(metadata, target={}) == shapes.metadata
    assert metadata.sources["shapes.weights"] == hashlib.sha256((SHAPES / "shapes.weights").read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99}, "Upgrade convchain"),
        ({"head": "masks"}, "the head 'masks', which is unknown. Upgrade convchain"),
        ({"precision": "fp4"}, "the precision 'fp4', which is unknown. Upgrade convchain"),
        ({"inputs": 3}, "damaged"),
        ({"multiply_adds": "f(1)"}, "damaged"),
    ],
)
def test_metadata_that_cannot_be_read_is_refused(shapes, change, cause):
    with pytest.raises(ConvchainError, match=cause):
        Metadata.from_json(json.dumps(json.loads(shapes.metadata.to_json()) | change), "m.onnx")
