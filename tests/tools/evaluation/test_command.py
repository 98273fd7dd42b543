import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import convchain
from convchain import ConvchainError
from tests.support import MODELS, write_classifier

# Where models/shapes/train.py draws the circle, the square and the triangle of its sample, which is 480x420.
DRAWN = [(40, 50, 150, 150), (300, 60, 110, 110), (190, 240, 160, 145)]


@pytest.fixture
def project(workspace):
    """Two copies of the sample. The second's square is not labelled, and its circle is labelled elsewhere."""
    Path("data/obj").mkdir(parents=True)
    lines = [
        f"{k} {(x + w / 2) / 480} {(y + h / 2) / 420} {w / 480} {h / 420}\n" for k, (x, y, w, h) in enumerate(DRAWN)
    ]
    for name, text in (("1", "".join(lines)), ("2", f"0 0.9 0.9 0.1 0.1\n{lines[2]}")):
        shutil.copy("sample.png", f"data/obj/{name}.png")
        Path(f"data/obj/{name}.txt").write_text(text)
    shutil.copy("shapes.names", "data/obj.names")
    Path("data/test.txt").write_text("C:\\darknet\\data\\obj\\1.png\r\nC:\\darknet\\data\\obj\\2.png\r\n")
    Path("data/obj.data").write_text("classes = 3\nvalid = data/test.txt\nnames = data/obj.names\n")
    return "data/obj.data"


def as_coco(category_ids):
    """The project's labels."""
    boxes = [(1, 0, DRAWN[0]), (1, 1, DRAWN[1]), (1, 2, DRAWN[2]), (2, 0, (408, 357, 48, 42)), (2, 2, DRAWN[2])]
    return {
        "images": [{"id": photo, "file_name": f"obj/{photo}.png", "width": 480, "height": 420} for photo in (1, 2)],
        "categories": [{"id": category_ids[k], "name": x} for k, x in enumerate(["circle", "square", "triangle"])],
        "annotations": [
            {"id": number, "image_id": photo, "category_id": category_ids[k], "bbox": box, "area": 1, "iscrowd": 0}
            for number, (photo, k, box) in enumerate(boxes, start=1)
        ],
    }


def test_sources_and_artifacts_side_by_side(command, project, shapes_onnx, shapes_so):
    models = ["shapes.cfg", str(shapes_onnx), str(shapes_so)]
    ending = command("eval", *models, "--data", project, "--json", "--max-drop", "0")
    report = json.loads(ending.out)
    assert (ending.code, ending.err, report["format_version"], report["photos"]) == (0, "", 1, 2)
    assert [result["artifact"] for result in report["results"]] == models
    for result in report["results"]:
        assert [item["ap50"] for item in result["classes"]] == [0.5, 1, 1]
        assert [result[key] for key in ("map50", "precision", "recall")] == pytest.approx([2.5 / 3, 4 / 6, 4 / 5])
        assert 0.4 < result["map"] < result["map50"]


def test_a_checkpoint_that_is_worse_fails(command, project):
    weights = np.fromfile("shapes.weights", "f4")
    weights[5:] = 0
    weights.tofile("last $1$.weights")
    words = ["shapes.cfg", "shapes.weights", "last $1$.weights", "--data", project, "--max-drop", "50", "-o", "pr.svg"]
    ending = command("eval", *words)
    assert ending.code == 1
    assert re.search(r"^circle +2 +50.00 +\d.\d\d \(-\d\d.\d\d\)$", ending.out, re.MULTILINE)
    worse, drop = re.search(r"^last \$1\$.weights +(\S+) \(-(\S+)\)", ending.out, re.MULTILINE).groups()
    assert float(worse) + float(drop) == pytest.approx(83.33, abs=0.011)
    assert f"mAP@0.5 of last $1$.weights is {drop} points below that of shapes.weights" in ending.err
    assert f"last $1$.weights: mAP {worse}" in Path("pr.svg").read_text()


def test_every_form_of_the_labels_gives_the_same(project, shapes_onnx):
    Path("data/coco.json").write_text(json.dumps(as_coco([9, 8, 7])))
    forms = (project, "data/test.txt", "data", "data/coco.json")
    first, *others = (convchain.evaluate(shapes_onnx, form).results[0] for form in forms)
    assert [(other.map50, other.map) for other in others] == [pytest.approx((first.map50, first.map))] * 3

    Image.open("sample.png").reduce(2).save("data/obj/2.png")
    with pytest.raises(ConvchainError, match=r"a photo of 480x420, but data/obj/2.png is 240x210"):
        convchain.evaluate(shapes_onnx, "data/coco.json")


def test_pycocotools_gives_the_same_for_the_output_of_run(command, project, shapes_onnx):
    Path("data/coco.json").write_text(json.dumps(as_coco([0, 1, 2])))
    assert command("run", shapes_onnx, project, "--format", "coco", "--conf", "0.005", "-o", "found.json").code == 0
    truth = COCO("data/coco.json")
    theirs = COCOeval(truth, truth.loadRes("found.json"), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    assert convchain.evaluate(shapes_onnx, project).results[0].map == pytest.approx(theirs.stats[0], abs=1e-12)


def test_damaged_and_unlabelled_photos_are_reported(command, project, shapes_onnx):
    Path("data/obj/2.png").write_bytes(Path("sample.png").read_bytes()[:200])
    Image.new("RGB", (64, 48), "white").save("data/obj/3.png")
    ending = command("eval", shapes_onnx, "--data", "data/obj", "--json")
    report = json.loads(ending.out)
    assert (ending.code, list(report["damaged"]), report["results"][0]["map50"]) == (1, ["data/obj/2.png"], 1)
    assert "No label file was found for 1 of the 3 photos" in ending.err and "data/obj/2.png" in ending.err


def test_an_nms_that_cuts_the_curve_is_refused_and_the_remedy_works(project):
    with pytest.raises(ConvchainError, match=r"drops scores up to 0.25 .* with --conf 0.005"):
        convchain.evaluate(convchain.load("shapes.cfg", head="nms"), project)
    evaluation = convchain.evaluate(convchain.load("shapes.cfg", head="nms", conf=0.005, max_det=3), project)
    assert evaluation.results[0].map50 == pytest.approx(2.5 / 3)
    assert "reached its limit of 3 detections in 2 of the photos" in str(evaluation.notes[0])
    with pytest.raises(ConvchainError, match=r"Set confidence_threshold: 0.005"):
        convchain.evaluate(MODELS / "caffe/fork_ssd_detection/model.prototxt", project, scale=1)


def test_options_reach_an_artifact(project, shapes_onnx):
    def result(**options):
        return convchain.evaluate(shapes_onnx, project, **options).results[0]

    assert result(conf=1).true_positives == 0
    assert result(iou=1).detections > result().detections
    assert result(scale=0.0).true_positives == 0
    assert [item.ap50 for item in result(names=["square", "circle", "triangle"]).classes] == [0, 0, 1]


def test_a_classifier(command, workspace):
    """It ranks its classes from 6 down to 0 for any photo with some red."""
    for folder, count in (("class_6", 2), ("Class 2", 1), ("class 1", 1)):
        Path("val", folder).mkdir(parents=True)
        for index in range(count):
            shutil.copy("sample.png", f"val/{folder}/{index}.png")
    cfg = write_classifier(workspace).name
    rows = [line.split() for line in command("eval", cfg, "--data", "val").out.splitlines()]
    assert ["class_6", "2", "100.00"] in rows and ["Class", "2", "1", "0.00"] in rows
    assert [cfg, "50.00", "75.00"] in rows
    assert "-o does not apply" in command("eval", cfg, "--data", "val", "-o", "curves.png").err
    assert "cannot be compared" in command("eval", cfg, "shapes.cfg", "--data", "val").err


@pytest.mark.parametrize(
    ("models", "options", "cause"),
    [
        ([], {}, "at least one model"),
        (["gone.onnx"], {}, "Cannot read gone.onnx"),
        (["shapes.weights", "shapes.cfg"], {}, "Put the model's .cfg or .prototxt directly before it"),
        (["shapes.cfg"], {"max_drop": 1}, "compares each model with the first"),
        (["shapes.cfg"] * 2, {"max_drop": float("nan")}, "from 0 to 100 points"),
        (["shapes.cfg"], {"output": "report.json"}, "use --json"),
        (["shapes.cfg"], {"output": "data/obj/1.png"}, "is one of the inputs"),
        (["shapes.cfg"], {"head": "nms"}, "--head does not apply"),
        (["shapes.cfg"], {"conf": 0.001}, "--conf must be at least 0.005"),
    ],
)
def test_refusals(project, models, options, cause):
    with pytest.raises(ConvchainError, match=cause):
        convchain.evaluate(models, project, **options)
