"""`convchain run`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convchain
from convchain.tools.running import run_files
from tests.support import assert_close, contents, normal, write_classifier


@pytest.fixture
def photos(workspace):
    """A folder of three photos, of which one is blank, beside files that are not photos."""
    Path("photos").mkdir()
    shutil.copy("sample.png", "photos/a.png")
    Image.open("sample.png").save("photos/b.JPG")
    Image.new("RGB", (64, 48), "white").save("photos/c.bmp")
    Path("photos/a.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    Path("photos/._a.png").write_bytes(b"\0\5")
    return Path("photos")


def test_a_photo_gives_a_table(command, workspace, shapes_onnx):
    lines = command("run", shapes_onnx, "sample.png").out.splitlines()
    assert lines[1].split() == ["label", "score", "left", "top", "right", "bottom"]
    assert sorted(line.split()[0] for line in lines[2:]) == ["circle", "square", "triangle"]


def test_a_photo_gives_a_picture_with_boxes(command, workspace, shapes_onnx):
    assert command("run", shapes_onnx, "sample.png", "-o", "boxes.png").code == 0
    drawn_on = (np.asarray(Image.open("boxes.png")) != np.asarray(Image.open("sample.png"))).any(axis=2)
    for found in convchain.Runner(shapes_onnx).detect("sample.png"):
        left, top, _, bottom = map(int, found.box)
        assert drawn_on[top:bottom, left].all()
    assert drawn_on.mean() < 0.1


def test_a_folder_gives_json(command, photos, shapes_onnx):
    assert "6 results in 3 photos" in command("run", shapes_onnx, photos, "-o", "found.json").out
    record = json.loads(Path("found.json").read_text())
    counts = {photo: len(found) for photo, found in record["photos"].items()}
    assert counts == {"photos/a.png": 3, "photos/b.JPG": 3, "photos/c.bmp": 0}
    assert list(record["photos"]["photos/a.png"][0]) == ["label", "class_id", "score", "box"]


def test_a_folder_gives_a_folder_with_progress(photos, shapes_onnx):
    steps = []
    run_files(convchain.Runner(shapes_onnx), [photos], Path("drawn"), lambda *step: steps.append(step[1:]))
    assert sorted(contents(Path("drawn"))) == ["a.png", "b.JPG", "c.bmp.png"]
    assert steps == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.parametrize("output", ["drawn", "found.json"])
def test_a_broken_photo_among_many_leaves_nothing(command, workspace, photos, shapes_onnx, output):
    Path("photos/d.png").write_bytes(Path("sample.png").read_bytes()[:900])
    before = contents(workspace)
    ending = command("run", shapes_onnx, photos, "-o", output)
    assert (ending.code, "photos/d.png" in ending.err) == (1, True)
    assert contents(workspace) == before


def test_a_classifier_gives_its_top_five(command, workspace):
    convchain.load(write_classifier(workspace)).to_onnx("classifier.onnx")
    lines = command("run", "classifier.onnx", "sample.png").out.splitlines()
    assert [line.split()[1] for line in lines[2:]] == ["6", "5", "4", "3", "2"]


@pytest.mark.parametrize("file", ["x.npy", "x.npz"])
def test_arrays_in_and_out(command, workspace, shapes, shapes_onnx, file):
    x = normal(1, 3, 160, 160)
    np.save("x.npy", x)
    np.savez("x.npz", input=x)
    assert "boxes: float32[1, 250, 4]" in command("run", shapes_onnx, file, "-o", "y.npz").out
    assert_close(np.load("y.npz")["boxes"], shapes.run({"input": x})["boxes"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("sample.png -o sample.png", "is one of the inputs"),
        ("photos -o photos", "is one of the inputs"),
        ("photos -o one.png", "For several"),
        ("sample.png -o out.txt", "must be a folder or end in"),
        ("objects.npy", "plain NumPy arrays"),
        ("objects.npy -o out.json", "must be an .npz"),
        ("objects.npy --conf 0.5", "--conf does not apply"),
        ("sample.png --conf 50", "a number from 0 to 1"),
        ("shapes.cfg", "is not a photo"),
        ("empty", "holds no photos"),
    ],
)
def test_mistakes_are_explained_and_lose_nothing(command, workspace, photos, shapes_onnx, words, cause):
    np.save("objects.npy", np.array([{}]))
    Path("empty").mkdir()
    before = contents(workspace)
    ending = command("run", shapes_onnx, *words.split())
    assert (ending.code, ending.out) == (1, "")
    assert cause in ending.err
    assert contents(workspace) == before


def test_a_jpeg_under_the_name_that_windows_gives_it_is_not_passed_over(shapes_onnx, workspace, command):
    Image.open("sample.png").convert("RGB").save("saved.jfif", "JPEG")
    assert "saved.jfif" in command("run", shapes_onnx, ".").out


def test_a_signal_after_the_pictures_moved_in_ends_the_run_cleanly(photos, shapes_onnx, monkeypatch):
    remove = shutil.rmtree

    def interrupted_once(*arguments, **keywords):
        monkeypatch.setattr(shutil, "rmtree", remove)
        raise SystemExit(143)

    monkeypatch.setattr(shutil, "rmtree", interrupted_once)
    with pytest.raises(SystemExit):
        run_files(convchain.Runner(shapes_onnx), [photos], Path("drawn"))
    assert sorted(contents(Path("drawn"))) == ["a.png", "b.JPG", "c.bmp.png"]
