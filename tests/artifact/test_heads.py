"""A head is one record: composing, reading and comparing its outputs follow from it."""

import numpy as np
import pytest

import convchain
from convchain.artifact.heads import DARKNET_HEADS, Head
from convchain.verification import Mismatch, verify
from tests.support import SAMPLE, SHAPES

NEW = {
    "apart": Head({"labels": ("class", "score"), "where": ("box",)}, transposed=True),
    "scores_first": Head({"output": ("scores", "box")}, corners=True),
}


@pytest.fixture(autouse=True)
def new_heads(monkeypatch):
    for name, head in NEW.items():
        monkeypatch.setitem(DARKNET_HEADS, name, head)


@pytest.mark.parametrize("head", [*(name for name, head in DARKNET_HEADS.items() if head.outputs), *NEW])
def test_every_head_finds_the_same_objects(tmp_path, shapes_onnx, head):
    path = convchain.load(SHAPES / "shapes.cfg", head=head).to_onnx(tmp_path / "m.onnx")
    got, want = (convchain.Runner(artifact).detect(SAMPLE) for artifact in (path, shapes_onnx))
    assert [item.label for item in got] == [item.label for item in want] != []
    np.testing.assert_allclose([(x.score, *x.box) for x in got], [(x.score, *x.box) for x in want], rtol=1e-4)


@pytest.mark.parametrize(("column", "change"), [(0, 1), (4, 0.01), (5, 1)], ids=["box", "score", "class"])
def test_each_column_is_judged_on_its_own_scale(column, change):
    model = convchain.load(SHAPES / "shapes.cfg", head="rows")

    def run(inputs):
        outputs = model.run(inputs)
        outputs["output"][..., column] += change
        return outputs

    with pytest.raises(Mismatch, match="output 'output' is off by"):
        verify(model.graph, model.metadata, run)
