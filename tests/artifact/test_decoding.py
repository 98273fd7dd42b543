"""The metadata and the manual's formulas suffice to decode `--head raw`."""

import json

import numpy as np
import pytest

import convchain
from tests.importers.darknet.cfgs import write
from tests.support import SHAPES, cases, normal


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def decoded(raw, how, size):
    """Rows of centre and size in pixels, and scores, for one sample."""
    anchors, classes, scale = np.array(how["anchors"]), how["classes"], how["scale_x_y"]
    columns, rows = np.rint(np.divide(size, how["stride"])).astype(int)
    if how["rule"] == "detection":
        chances, objectness, boxes = np.split(raw.ravel(), np.cumsum([classes, len(anchors)]) * rows * columns)
        parts = [x.reshape(rows, columns, len(anchors), -1) for x in (boxes, objectness)]
        t = np.concatenate([*parts, chances.reshape(rows, columns, 1, -1).repeat(len(anchors), 2)], 3)
    else:
        t = raw.reshape(len(anchors), -1, rows, columns).transpose(2, 3, 0, 1)
    if how["rule"] == "yolor":
        t = np.concatenate([sigmoid(t[..., :5]), t[..., 5:]], 3)
    f, certainty = np.array if how["new_coords"] or how["rule"] == "detection" else sigmoid, 1
    if how["rule"] == "gaussian_yolo":
        t, certainty = np.delete(t, [1, 3, 5, 7], 3), 1 - f(t[..., 1:8:2]).mean(3, keepdims=True)

    cells = np.dstack(np.meshgrid(range(columns), range(rows)))[:, :, None]
    centres = (cells + f(t[..., :2]) * scale - (scale - 1) / 2) * how["stride"]
    if how["rule"] == "detection":
        sizes = t[..., 2:4] ** (1 + how["sqrt"]) * anchors
    else:
        sizes = ((2 * t[..., 2:4]) ** 2 if how["new_coords"] else np.exp(t[..., 2:4])) * anchors
    centres += sizes * {"center": 0, "left_top": 0.5, "right_bottom": -0.5}[how["yolo_point"]]
    objectness = f(t[..., 4:5])
    if how["min_objectness"]:
        objectness *= objectness >= how["min_objectness"]
    if how["class_activation"] == "softmax_with_background":
        scores = softmax(t[..., 4:])[..., 1:]
    else:
        activation = {"sigmoid": sigmoid, "softmax": softmax, "linear": np.array}[how["class_activation"]]
        scores = activation(t[..., 5:]) * objectness * certainty
    return np.concatenate([centres, sizes, scores], 3).reshape(-1, 4 + classes)


def assert_decodes_to(boxes, scores, raw_model, inputs):
    size = inputs["input"].shape[:1:-1]
    heads = zip(raw_model.run(inputs).values(), json.loads(raw_model.metadata.to_json())["decoding"], strict=True)
    got = np.vstack([decoded(raw[0], how, size) for raw, how in heads])
    np.testing.assert_allclose(got, np.hstack([boxes[0] * (size * 2), scores[0]]), rtol=1e-3, atol=1e-4)


@cases("darknet/yolo_*", "darknet/gaussian_yolo", "darknet/region_*softmax*", "darknet/detection*")
def test_it_gives_darknets_own_boxes(case):
    assert_decodes_to(case.expected["boxes"], case.expected["scores"], case.load(head="raw"), case.inputs)


@pytest.mark.parametrize(
    ("head", "channels"),
    [
        ("[Gaussian_yolo] yolo_point=left_top scale_x_y=1.2", 11),
        ("[Gaussian_yolo] yolo_point=right_bottom", 11),
        ("[route_lhalf] layers=0 [yolo]", 14),
        ("[region] softmax=1 classfix=-1", 7),
        ("[region] softmax=1 background=1", 7),
    ],
)
def test_rare_keys_and_strides_that_do_not_divide_the_size(head, channels, tmp_path):
    cfg = write(tmp_path, f"[maxpool] size=1 stride=2 {head} classes=2 anchors=1.5,2", (channels, 5, 8))
    inputs = {"input": normal(1, channels, 5, 8)}
    assert_decodes_to(*convchain.load(cfg).run(inputs).values(), convchain.load(cfg, head="raw"), inputs)


def test_caffe_files_hold_it_and_cuts_do_not(shapes, tmp_path):
    again = convchain.load(shapes.to_caffe(tmp_path / "m.prototxt", verify=False))
    assert again.metadata.decoding == shapes.metadata.decoding
    assert [head.stride for head in again.metadata.decoding] == [(32, 32), (16, 16)]
    assert convchain.load(SHAPES / "shapes.cfg", outputs="3").metadata.decoding == ()
