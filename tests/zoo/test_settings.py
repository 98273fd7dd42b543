"""Baselines guard class names, photo preparation and the NMS rule."""

import json
from pathlib import Path

import numpy as np
import pytest

from convchain import zoo
from tests.faults import SETTING_EDITS, edit


def describe(**info):
    Path("case.json").write_text(json.dumps(info))


def checked(to="reference"):
    return [(result.status, result.detail) for result in zoo.run(".", to).results]


def recorded():
    (result,) = zoo.run(".", record=True).results
    return result


@pytest.mark.parametrize(("file", "old", "new", "setting"), SETTING_EDITS)
def test_a_changed_setting_is_a_regression_until_it_is_recorded(workspace, file, old, new, setting):
    recorded()
    edit(file, old, new)
    ((status, detail),) = checked()
    assert (status, detail.split()[0]) == ("wrong", setting.replace("\\", ""))
    recorded()
    assert checked() == [("right", "")]


def test_the_owners_keys_are_kept(workspace):
    own = {"about": "Für die Halle", "preprocessing": "see the wiki", "tolerance": 0.001, "options": {"size": 64}}
    describe(format_version=1, **own)
    recorded()
    info = json.loads(Path("case.json").read_bytes())
    assert (info.pop("format_version"), info.pop("recorded_settings")["names"][0], info) == (2, "circle", own)


@pytest.mark.parametrize("options", [{"conf": 0.3}, {"head": "raw", "conf": 0.3}, {"outputs": "conv_4", "iou": 0.3}])
def test_a_baseline_of_version_1_works_unchanged(workspace, options):
    describe(options=options)
    recorded()
    describe(format_version=1, options=options)
    edit(*SETTING_EDITS[0][:3])
    assert checked("onnx,caffe") == [("right", "")] * 2


def test_a_mean_file_is_found_in_the_folder_and_guarded(workspace, monkeypatch):
    np.save("mean.npy", np.full((3, 160, 160), 7, "f4") + np.eye(160, dtype="f4"))
    describe(options={"mean": "mean.npy", "names": ["a", "b", "c"]})
    monkeypatch.chdir(workspace.parent)
    assert zoo.run(workspace, record=True).counts == {"recorded": 1}
    np.save(workspace / "mean.npy", np.full((3, 160, 160), 8, "f4") + np.eye(160, dtype="f4"))
    assert zoo.run(workspace, "reference").failures[0].detail.startswith("preprocessing.mean_image is")


def test_a_photo_must_give_the_baseline_too(workspace):
    describe(run_photo="sample.png", options={"size": "96x64"})
    recorded()
    assert checked("reference,onnx,caffe") == [("right", "")] * 3

    describe(run_photo="sample.png", options={"size": "96x64", "letterbox": True})
    assert [detail.startswith("on sample.png, ") for _, detail in checked("reference,onnx")] == [True] * 2
    assert "Delete it" in recorded().detail
    Path("input.npz").unlink()
    assert (recorded().status, checked()) == ("recorded", [("right", "")])


def test_the_remedy_for_a_lost_file_of_a_real_framework_works(workspace):
    recorded()
    describe(oracle="Darknet")
    Path("input.npz").unlink()
    assert 'remove "oracle"' in checked()[0][1]
    describe()
    assert (recorded().status, checked()) == ("recorded", [("right", "")])
