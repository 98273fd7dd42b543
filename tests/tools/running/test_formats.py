"""`convchain run --format coco` and `yolo`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convchain
from convchain.artifact.metadata import Metadata
from convchain.tools.running.coco_ids import ids_by_convention
from convchain.tools.running.sources import Source
from tests.support import MODELS, contents

WIDTH, HEIGHT = 385, 365


@pytest.fixture
def clipped(workspace, shapes_onnx):
    """Writes images/7.png, whose shapes reach past its edges, and a blank photo. Gives the detections, clipped."""
    Path("images").mkdir()
    Image.open("sample.png").crop((0, 0, WIDTH, HEIGHT)).save("images/7.png")
    Image.new("RGB", (9, 9), "white").save("images/012.png")
    found = convchain.Runner(shapes_onnx).detect("images/7.png")
    boxes = np.array([item.box for item in found])
    assert (boxes > [WIDTH, HEIGHT] * 2).any()
    return found, boxes.clip(0, [WIDTH, HEIGHT] * 2)


def test_coco_results_hold_clipped_boxes_by_corner_and_size(command, shapes_onnx, clipped):
    assert command("run", shapes_onnx, "images", "--format", "coco", "-o", "results.json").code == 0
    assert json.loads(Path("results.json").read_text()) == [
        {
            "image_id": 7,
            "category_id": item.class_id,
            "bbox": pytest.approx([left, top, right - left, bottom - top]),
            "score": pytest.approx(item.score),
        }
        for item, (left, top, right, bottom) in zip(*clipped, strict=True)
    ]
    assert json.loads(command("run", shapes_onnx, "images/012.png", "--format", "coco").out) == []


def test_an_annotation_file_gives_the_photos_and_their_ids(command, shapes_onnx, clipped):
    """It numbers and orders the classes its own way, and lacks one."""
    ids = {"triangle": 3, "circle": 40}
    annotations = {
        "images": [{"id": 55, "file_name": "7.png"}, {"id": 7, "file_name": "012.png"}],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [{"id": 1, "image_id": 55, "category_id": 3, "bbox": [0, 0, 5, 5]}],
    }
    Path("truth.json").write_text(json.dumps(annotations))
    results = json.loads(command("run", shapes_onnx, "truth.json", "--format", "coco").out)
    wanted = [(55, ids[item.label]) for item in clipped[0] if item.label in ids]
    assert ([(x["image_id"], x["category_id"]) for x in results], len(wanted)) == (wanted, 2)
    assert "is one of the inputs" in command("run", shapes_onnx, "truth.json", "-o", "truth.json").err


def test_the_photos_own_labels_are_never_replaced(command, shapes_onnx, clipped):
    Path("labels").mkdir()
    Path("labels/7.txt").write_text("by hand")
    codes = [
        command("run", shapes_onnx, "images", "--format", "yolo", "-o", to).code for to in ("new", "new", "labels")
    ]
    assert (codes, contents(Path("labels"))) == ([0, 0, 1], {"7.txt": b"by hand"})


def test_yolo_labels_hold_clipped_boxes_in_fractions(command, shapes_onnx, clipped):
    assert command("run", shapes_onnx, "images", "--format", "yolo", "-o", "found").code == 0
    rows, (found, boxes) = np.loadtxt("found/7.txt"), clipped
    assert rows[:, 0].tolist() == [item.class_id for item in found]
    centres, sizes = rows[:, 1:3] * [WIDTH, HEIGHT], rows[:, 3:] * [WIDTH, HEIGHT]
    np.testing.assert_allclose(np.hstack([centres - sizes / 2, centres + sizes / 2]), boxes, atol=1e-3)
    assert Path("found/012.txt").read_text() == ""


def test_yolo_labels_do_not_count_an_ssds_background(command, workspace):
    convchain.load(MODELS / "caffe/fork_ssd_detection/model.prototxt", mean=128, scale=0.01).to_onnx("m.onnx")
    ending = command("run", "m.onnx", "sample.png", "--json", "--format", "yolo", "-o", "found")
    classes = {item["class_id"] - 1 for item in json.loads(ending.out)["photos"]["sample.png"]}
    assert set(np.loadtxt("found/sample.txt")[:, 0]) == classes


def test_two_photos_cannot_share_a_label_file(command, workspace, shapes_onnx):
    Image.open("sample.png").save("sample.jpg")
    before = contents(workspace)
    assert "would both be written" in command("run", shapes_onnx, ".", "--format", "yolo", "-o", "found").err
    assert contents(workspace) == before


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["000000000139.jpg", "COCO_val2014_000000000042.jpg"], [139, 42]),
        (["1.jpg", "dog.jpg"], ["1", "dog"]),
        (["1.jpg", "01.jpg"], ["1", "01"]),
        (["a/1.jpg", "b/1.jpg"], ["a/1.jpg", "b/1.jpg"]),
    ],
)
def test_each_photo_has_its_own_image_id(names, ids):
    sources = [Source(Path(name), name, is_video=False) for name in names]
    assert list(ids_by_convention(sources, Metadata("darknet"), []).images.values()) == ids


@pytest.mark.parametrize(("head", "background"), [("boxes", []), ("ssd", ["background"])])
def test_cocos_own_classes_get_its_category_ids(head, background):
    known = {0: ("person", 1), 11: ("stop sign", 13), 16: ("dog", 18), 60: ("table", 67), 79: ("toothbrush", 90)}
    names = [known.get(index, ["other"])[0] for index in range(80)]
    ids = ids_by_convention([], Metadata("darknet", head=head, names=(*background, *names)), [])
    assert [ids.category(index + len(background)) for index in known] == [number for _, number in known.values()]
