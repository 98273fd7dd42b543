"""`convchain run` on photos and arrays."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convchain
from convchain.tools.running.job import Job
from convchain.tools.running.outputs import PICTURES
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


def test_videos_in_a_folder_are_not_passed_over_in_silence(command, photos, shapes_onnx):
    Path("photos/clips").mkdir()
    Path("photos/clips/a.MP4").touch()
    assert "clips/a.MP4: a folder stands only for its photos" in command("run", shapes_onnx, photos).err
    assert "stands only for" not in command("run", shapes_onnx, photos, "photos/clips/a.MP4").err
    assert "if you name them: photos/clips/a.MP4" in command("run", shapes_onnx, "photos/clips").err


def test_pillows_warnings_are_not_shown(workspace, shapes_onnx):
    exif = Image.Exif()
    exif[271] = "make"
    Image.open("sample.png").save("a.png", exif=exif.tobytes()[:20])
    with pytest.warns(UserWarning, match="Corrupt EXIF"), Image.open("a.png") as photo:
        photo.getexif()
    words = [sys.executable, "-m", "convchain", "run", shapes_onnx, "a.png"]
    assert subprocess.run(words, capture_output=True, check=True).stderr == b""


def test_a_folder_gives_json(command, photos, shapes_onnx):
    assert "6 results in 3 photos" in command("run", shapes_onnx, photos, "-o", "found.json").out
    record = json.loads(Path("found.json").read_text())
    counts = {photo: len(found) for photo, found in record["photos"].items()}
    assert counts == {"photos/a.png": 3, "photos/b.JPG": 3, "photos/c.bmp": 0}
    assert list(record["photos"]["photos/a.png"][0]) == ["label", "class_id", "score", "box"]
    assert record["sizes"]["photos/c.bmp"] == {"width": 64, "height": 48}


@pytest.mark.parametrize("words", ["--json", "-o -", "--format json", "--json -o drawn"])
def test_standard_output_holds_the_json_and_nothing_else(command, photos, shapes_onnx, words):
    ending = command("run", shapes_onnx, photos, *words.split())
    command("run", shapes_onnx, photos, "-o", "found.json")
    assert (ending.code, json.loads(ending.out)) == (0, json.loads(Path("found.json").read_text()))


def test_a_folder_gives_a_folder_with_progress(photos, shapes_onnx):
    steps = []
    Job([photos], {Path("drawn"): PICTURES}).run(convchain.Runner(shapes_onnx), lambda *step: steps.append(step[1:]))
    assert sorted(contents(Path("drawn"))) == ["a.png", "b.JPG", "c.bmp.png"]
    assert steps == [(0, 3), (1, 3), (2, 3)]


def test_damaged_photos_are_named_and_the_others_are_written(command, photos, shapes_artifact):
    Path("photos/a2.jpg").write_bytes(Path("photos/b.JPG").read_bytes()[:900])
    Path("photos/empty.gif").touch()
    Image.new("F", (4, 4)).save("photos/floats.tif")
    ending = command("run", shapes_artifact, photos, "-o", "drawn", "-o", "drawn/found.json")
    record = json.loads(Path("drawn/found.json").read_text())
    assert (ending.code, list(record["photos"])) == (1, ["photos/a.png", "photos/b.JPG", "photos/c.bmp"])
    assert list(record["errors"]) == ["photos/a2.jpg", "photos/empty.gif", "photos/floats.tif"]
    assert [ending.err.count(name) for name in record["errors"]] == [1, 1, 1]
    assert sorted(contents(Path("drawn"))) == ["a.png", "b.JPG", "c.bmp.png", "found.json"]


def written(folder):
    return sorted(str(file.relative_to(folder)) for file in Path(folder).rglob("*") if file.is_file())


@pytest.mark.parametrize("inputs", ["set", "set/day set/night/late", "list.txt", "obj.data", "set ./set/day/a.png"])
def test_photos_of_one_name_keep_their_folders(command, workspace, shapes_onnx, inputs):
    for folder in ("set/day", "set/night/late"):
        Path(folder).mkdir(parents=True)
        shutil.copy("sample.png", f"{folder}/a.png")
    Path("list.txt").write_bytes(b"set/day/a.png\r\n\r\nset\\night\\late\\a.png\r\nset/day/a.png")
    Path("obj.data").write_text("valid = data/list.txt\n")
    assert "6 results in 2 photos" in command("run", shapes_onnx, *inputs.split(), "-o", "drawn").out
    assert written("drawn") == ["day/a.png", "night/late/a.png"]


def test_a_second_run_does_not_take_the_pictures_of_the_first(command, photos, shapes_onnx):
    endings = [command("run", shapes_onnx, photos, "-o", "photos/drawn") for _ in range(2)]
    assert [(ending.code, "not run" in ending.err) for ending in endings] == [(0, False), (0, True)]
    assert written("photos/drawn") == ["a.png", "b.JPG", "c.bmp.png"]


def test_names_and_photo_options_override_the_artifacts(command, workspace, shapes_onnx):
    Path("de.names").write_text("Kreis\nQuadrat\nDreieck\n")
    options = {"names": "de.names", "mean": "9,0,20", "scale": "0.0035", "channel_order": "bgr", "letterbox": True}
    wanted = convchain.Runner(convchain.load("shapes.cfg", **options).to_onnx("m.onnx")).detect("sample.png")
    words = "--names de.names --mean 9,0,20 --scale 0.0035 --channel-order bgr --letterbox --json"
    found = json.loads(command("run", shapes_onnx, "sample.png", *words.split()).out)["photos"]["sample.png"]
    assert [(item["label"], item["score"]) for item in found] == [(x.label, pytest.approx(x.score)) for x in wanted]
    assert {item["label"] for item in found} == {"Kreis", "Quadrat", "Dreieck"}


def test_one_photo_gives_a_picture_and_arrays_at_once(command, workspace, shapes_onnx):
    assert "Wrote a.jpg, b.npz." in command("run", shapes_onnx, "sample.png", "-o", "a.jpg", "-o", "b.npz").out
    assert (Image.open("a.jpg").size, list(np.load("b.npz"))) == (Image.open("sample.png").size, ["boxes", "scores"])


def test_a_classifier_gives_its_top_five(command, workspace):
    convchain.load(write_classifier(workspace)).to_onnx("classifier.onnx")
    lines = command("run", "classifier.onnx", "sample.png").out.splitlines()
    assert [line.split()[1] for line in lines[2:]] == ["6", "5", "4", "3", "2"]
    assert "is a classifier" in command("run", "classifier.onnx", "sample.png", "--format", "coco").err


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
        ("sample.png -o out.mp4", "is a photo"),
        ("photos -o a.json -o ./a.json", "given twice"),
        ("photos -o drawn -o missing/a.json", "there is no folder"),
        ("photos --format yolo -o photos", "they would be lost"),
        ("photos a.json", "as the only input"),
        ("photos --format voc", "must be one of"),
        ("photos --format yolo", "is written to a folder"),
        ("photos --format yolo -o a -o b", "Give -o one"),
        ("photos --format coco -o drawn", "is written to a .json"),
        ("photos --format coco --format json -o a.json", "Two formats"),
        ("photos --font shapes.cfg -o a.json", "--font does not apply"),
        ("photos --font shapes.cfg -o drawn", "is not a scalable font"),
        ("photos --names photos/a.txt", "1 names for 3 classes"),
        ("photos --mean 1,2", "for 2 channels"),
        ("objects.npy --mean 3", "--mean does not apply"),
        ("sample.png --names shapes.names -o y.npz", "--names does not apply"),
        ("a.jpg b.jpg -o drawn -o a.json", "None of the 2 files"),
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
        Job([photos], {Path("drawn"): PICTURES}).run(convchain.Runner(shapes_onnx))
    assert sorted(contents(Path("drawn"))) == ["a.png", "b.JPG", "c.bmp.png"]
