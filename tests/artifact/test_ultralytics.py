"""Ultralytics' keys in ONNX files, written and read. The values are as its release 8.4 writes and parses them."""

import ast
from dataclasses import replace

import numpy as np
import onnx
import pytest

import convchain
from convchain import ConvchainError
from convchain.artifact.preprocessing import Preprocessing
from convchain.artifact.ultralytics import keys_for
from tests.importers.darknet.cfgs import write
from tests.support import MODELS, SAMPLE, SHAPES, write_classifier

CFG = SHAPES / "shapes.cfg"
KEYS = {
    "description": "Ultralytics YOLOv8n model ",
    "task": "detect",
    "stride": "32",
    "batch": "1",
    "imgsz": "[128, 192]",
    "names": "{0: 'ring', 1: \"miner's lamp\", 2: '三角'}",
    "args": "{'batch': 1, 'nms': None}",
}
NAMES = ["ring", "miner's lamp", "三角"]


def export(folder, head="packed", size=(192, 128), changes=()):
    """The README's detector as Ultralytics would have written it."""
    path = convchain.load(CFG, head=head, size=size).to_onnx(folder / "export.onnx", verify=False)
    return rewritten(path, KEYS | dict(changes))


def rewritten(path, keys):
    model = onnx.load(path)
    model.graph.node[-1].output[0] = model.graph.output[0].name = "output0"
    onnx.helper.set_model_props(model, keys)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("head", ["packed", "nms"])
def test_the_keys_are_written(head, tmp_path):
    path = convchain.load(CFG, head=head, size=(192, 128), names=NAMES).to_onnx(tmp_path / "m.onnx", verify=False)
    keys = {entry.key: entry.value for entry in onnx.load(path).metadata_props if entry.key != "convchain"}
    assert keys.pop("task") == "detect"
    assert {key: ast.literal_eval(value) for key, value in keys.items()} == {
        "names": dict(enumerate(NAMES)),
        "imgsz": [128, 192],
        "stride": 32,
        "batch": 1,
        "channels": 3,
        "end2end": head == "nms",
    }


@pytest.mark.parametrize(
    "options",
    [{}, {"head": "raw"}, {"head": "rows"}, {"head": "packed", "channel_order": "bgr"}, {"head": "packed", "mean": 9}],
    ids=str,
)
def test_a_model_that_it_would_misread_gets_none(options):
    assert keys_for(convchain.load(CFG, **options).metadata) == {}


def test_a_classifier_gets_them_and_classes_without_names_are_numbered(tmp_path):
    assert keys_for(convchain.load(write_classifier(tmp_path)).metadata)["task"] == "classify"
    keys = keys_for(convchain.load(MODELS / "darknet/yolo_single/model.cfg", head="packed").metadata)
    assert ast.literal_eval(keys["names"])[1] == "1"


@pytest.mark.parametrize(
    ("options", "stride"),
    [({}, 2), ({"size": (16, 15)}, 1), ({"batch": "dynamic"}, 16), ({"size": "dynamic"}, 4)],
    ids=str,
)
def test_the_stride_leads_only_to_sizes_that_the_model_takes(options, stride, tmp_path):
    down, head = "[maxpool] size=2 stride=2", "[convolutional] filters=6 size=1 [yolo] classes=1 anchors=1,1"
    cfg = write(tmp_path, f"{down} {down} [upsample] [route] layers=-1,0 {head}", (3, 16, 16))
    assert keys_for(convchain.load(cfg, head="packed", random_weights=True, **options).metadata)["stride"] == str(
        stride
    )


@pytest.mark.parametrize(
    ("head", "size"), [("packed", (192, 128)), ("packed", "dynamic"), ("nms", (192, 128))], ids=str
)
def test_an_export_gives_labelled_boxes_with_no_options(head, size, tmp_path):
    source = export(tmp_path, head, size)
    model, how = convchain.load(CFG, size=(192, 128)), Preprocessing("letterbox", scale=(1 / 255,), letterbox_grey=114)
    model = replace(model, metadata=replace(model.metadata, preprocessing=how))
    plain = model.to_onnx(tmp_path / "plain.onnx", verify=False)
    want = sorted(convchain.Runner(plain).detect(SAMPLE), key=lambda x: x.class_id)
    for path in (source, convchain.load(source).to_onnx(tmp_path / "converted.onnx")):
        runner = convchain.Runner(path)
        found = sorted(runner.detect(SAMPLE), key=lambda x: x.class_id)
        assert [x.label for x in found] == NAMES
        np.testing.assert_allclose([x.box for x in found], [x.box for x in want], atol=0.01)
        assert runner.run_photo(SAMPLE)["output0"].shape == {"packed": (1, 7, 240), "nms": (1, 300, 6)}[head]


def test_an_exported_classifier_gives_names(tmp_path):
    path = convchain.load(write_classifier(tmp_path, 3)).to_onnx(tmp_path / "m.onnx", verify=False)
    runner = convchain.Runner(rewritten(path, KEYS | {"task": "classify"}))
    assert runner.classify(SAMPLE)[0].label == NAMES[2]
    assert runner.metadata.preprocessing == Preprocessing("crop", "antialias", scale=(1 / 255,))


def test_an_exports_own_nms_cannot_be_loosened(tmp_path):
    runner = convchain.Runner(export(tmp_path, "nms", changes={"args": "{'nms': True}"}))
    for option in ({"conf": 0.1}, {"iou": 0.5}, {"max_det": 301}):
        with pytest.raises(ConvchainError, match="Export it from Ultralytics"):
            runner.detect(SAMPLE, **option)
    with pytest.raises(ConvchainError, match="again without nms=True"):
        convchain.evaluate(runner.path, tmp_path)


def test_given_names_replace_its_own_if_they_are_as_many(tmp_path):
    source = export(tmp_path)
    assert convchain.load(source, names=list("abc")).names == tuple("abc")
    with pytest.raises(ConvchainError, match="3"):
        convchain.load(source, names=list("ab"))


@pytest.mark.parametrize(
    "change",
    [
        {"task": "pose"},
        {"head": "RTDETRDecoder"},
        {"names": "{0: 'a', 1: 'b'}"},
        {"names": "{0: 'a', 1: 'b', 5: 'c'}"},
        {"names": "a, b, c"},
        {"names": "-" * 10**5 + "1"},
        {"args": "3"},
    ],
    ids=lambda change: str(change)[:40],
)
def test_keys_that_do_not_describe_a_yolos_boxes_give_none(change, tmp_path):
    source = export(tmp_path, changes=change)
    for described in (convchain.load(source), convchain.Runner(source)):
        assert (described.metadata.head, described.names) == (None, ())
