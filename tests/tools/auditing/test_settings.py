"""`convchain verify` compares class names, photo preparation and the NMS rule too."""

from dataclasses import replace
from pathlib import Path

import pytest

import convchain
from convchain import ConvchainError, audit
from tests.faults import SETTING_EDITS, edit
from tests.support import MODELS, SAMPLE


@pytest.mark.parametrize(("file", "old", "new", "setting"), SETTING_EDITS)
def test_a_changed_setting_fails_until_the_model_is_converted_again(workspace, shapes_onnx, file, old, new, setting):
    edit(file, old, new)
    with pytest.raises(ConvchainError, match=f"but its {setting} is .*Convert the model again"):
        audit("shapes.cfg", against=shapes_onnx)
    assert audit("shapes.cfg", against=convchain.load("shapes.cfg").to_onnx("new.onnx")).notes == []


def test_a_preparation_that_an_option_chose_is_noted(workspace):
    path = convchain.load("shapes.cfg", letterbox=True).to_onnx("m.onnx")
    (note,) = audit("shapes.cfg", against=path).notes
    assert note.endswith('its preprocessing.fit is "letterbox", not "stretch"')
    assert audit("shapes.cfg", against=path, letterbox=True).notes == []
    with pytest.raises(ConvchainError, match=r"preprocessing\.fit"):
        audit("shapes.cfg", against=path, letterbox=False)


def test_names_that_an_option_chose_pass_with_that_option(workspace):
    path = convchain.load("shapes.cfg", names=["a", "b", "c"]).to_onnx("m.onnx")
    with pytest.raises(ConvchainError, match="--names"):
        audit("shapes.cfg", against=path)
    assert audit("shapes.cfg", against=path, names=["a", "b", "c"]).notes == []
    Path("shapes.names").unlink()
    assert audit("shapes.cfg", against=path).notes == []


def test_a_photo_is_prepared_as_the_artifact_says(tmp_path):
    source = MODELS / "onnx/onnx_uint8_unverified/model.onnx"
    path = convchain.load(source, scale=1).to_onnx(tmp_path / "m.onnx")
    assert audit(source, against=path, inputs=SAMPLE).verification.errors


@pytest.mark.parametrize("suffix", [".onnx", ".prototxt"])
def test_thresholds_that_an_earlier_release_recorded_for_a_raw_head_do_no_harm(workspace, monkeypatch, suffix):
    model = convchain.load("shapes.cfg", head="raw")
    model = replace(model, metadata=replace(model.metadata, options={"conf": 0.5, "max_det": 10}))
    with monkeypatch.context() as patch:
        patch.setattr("convchain.model.DETECTION_OPTIONS", ())
        path = model.save(f"m{suffix}").path
    assert list(audit("shapes.cfg", against=path).verification.errors) == ["raw_0", "raw_1"]
