import hashlib
import json
from dataclasses import replace

import pytest

import convchain
from convchain import ConvchainError
from convchain.metadata import Metadata
from tests.support import SHAPES


def test_json_keeps_everything():
    metadata = convchain.load(SHAPES / "shapes.cfg", size="dynamic", batch="dynamic", head="nms").metadata
    assert Metadata.from_json(metadata.to_json(), "m.onnx") == metadata


def test_an_artifact_describes_itself(shapes, shapes_artifact):
    metadata = convchain.Runner(shapes_artifact).metadata
    assert replace(metadata, target={}) == shapes.metadata
    assert metadata.sources["shapes.weights"] == hashlib.sha256((SHAPES / "shapes.weights").read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format_version": 99}, "Upgrade convchain"), ({"inputs": 3}, "damaged"), ({"multiply_adds": "f(1)"}, "damaged")],
)
def test_metadata_that_cannot_be_read_is_refused(shapes, change, cause):
    with pytest.raises(ConvchainError, match=cause):
        Metadata.from_json(json.dumps(json.loads(shapes.metadata.to_json()) | change), "m.onnx")
