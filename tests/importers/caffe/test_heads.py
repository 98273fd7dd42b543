"""The forks' detection layers, against plain loops that follow each fork's source."""

import numpy as np
import pytest

import convchain
from convchain import ConvchainError
from tests.importers.caffe.nets import data, layer, load
from tests.support import IS_LONG, MODELS, ROUTES, SAMPLE, normal, opened

ANCHORS = np.array([[2, 3], [4, 2.5], [3, 5], [6, 4]])
BIASES = f"biases: {ANCHORS.ravel().tolist()}"


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def iou(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def survivors(candidates, threshold, eta=1):
    """Each is label, score and corners."""
    kept = []
    for row in sorted(candidates, key=lambda row: -row[1]):
        if all(iou(np.array(row[2:]), np.array(other[2:])) <= threshold for other in kept):
            kept.append(row)
            threshold *= eta if threshold > 0.5 else 1
    return kept


def assert_rows(found, wanted_by_image):
    wanted = [[image, *row] for image, rows in enumerate(wanted_by_image) for row in sorted(rows, key=lambda x: x[0])]
    assert len(wanted) > 3
    np.testing.assert_allclose(found[found[..., 1] >= 0], wanted, rtol=1e-4, atol=1e-5)


def yolo_candidates(x, anchors, is_v3):
    _, rows, columns = x.shape
    for row, column, index in np.ndindex(rows, columns, len(anchors)):
        t = x[8 * index :][:8, row, column].astype("f8")
        centre = (sigmoid(t[:2]) + np.array([column, row])) / [columns, rows]
        half = np.exp(t[2:4]) * anchors[index] / [columns, rows] / 2
        scores = sigmoid(t[4]) * (sigmoid(t[5:]) if is_v3 else np.exp(t[5:]) / np.exp(t[5:]).sum())
        for label in range(3) if is_v3 else [scores.argmax()]:
            if scores[label] > 0.2:
                yield [label + 1, scores[label], *centre - half, *centre + half]


def yolo(folder, is_v3, edit=("", ""), **options):
    fields = f"num_classes: 3 num_box: 2 confidence_threshold: 0.2 nms_threshold: 0.3 {BIASES}"
    fields += " mask: [2, 3, 1, 0] anchors_scale: [4, 2]" * is_v3
    type, block = ("Yolov3", "yolov3") if is_v3 else ("Yolo", "yolo")
    head = layer(f"{type}DetectionOutput", "small data", rest=f"{block}_detection_output_param {{ {fields} }}")
    small = layer("Pooling", top="small", rest="pooling_param { kernel_size: 2 stride: 2 }")
    return load(folder, data(2, 16, 4, 6), small, head.replace(*edit), **options)


@pytest.mark.parametrize(
    ("is_v3", "route", "size"),
    [
        (False, "reference", None),
        (True, "reference", None),
        (False, "onnx", None),
        (True, "onnx", "dynamic"),
        (True, "tvm", None),
    ],
)
def test_mobilenet_yolo(is_v3, route, size, tmp_path):
    x = normal(2, 16, 4, 6)
    small = x.reshape(2, 16, 2, 2, 3, 2).max((3, 5))
    anchors = [ANCHORS[[2, 3]] / 4, ANCHORS[[1, 0]] / 2] if is_v3 else [ANCHORS[:2]] * 2
    wanted = [
        survivors([*yolo_candidates(small[n], anchors[0], is_v3), *yolo_candidates(x[n], anchors[1], is_v3)], 0.3)
        for n in range(2)
    ]
    assert_rows(opened(yolo(tmp_path, is_v3, size=size), route, tmp_path).run({"data": x})["out"], wanted)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (("num_classes: 3", "num_classes: 20"), "need 50 channels, but it gets 16"),
        (("mask: [2", "mask: [7"), "uses 8 anchors"),
        (("[4, 2]", "4"), "as many anchors_scale"),
        (("nms_threshold: 0.3", "nms_threshold: 1"), "between 0 and 1"),
    ],
)
def test_a_yolo_head_that_does_not_fit(edit, words, tmp_path):
    with pytest.raises(ConvchainError, match=words):
        yolo(tmp_path, True, edit)


def test_a_yolo_head_labels_photos(tmp_path):
    conv = layer("Convolution", top="map", rest="convolution_param { num_output: 6 kernel_size: 4 }")
    head = layer(
        "YoloDetectionOutput", "map", rest="yolo_detection_output_param { num_classes: 1 num_box: 1 biases: [1, 1] }"
    )
    blobs = {"map": [np.zeros((6, 3, 4, 4)), np.zeros(6)]}
    model = load(tmp_path, data(1, 3, 4, 4), conv, head, blobs=blobs, names=["background", "cat"], scale=1)
    (found,) = convchain.Runner(model.to_onnx(tmp_path / "net.onnx")).detect(SAMPLE)
    assert (found.label, found.score) == ("cat", 0.5)


def ssd(folder, fields, bottoms="loc conf priors"):
    shapes = {"loc": (2, 160), "conf": (2, 120), "priors": (1, 2, 160), "arm_conf": (2, 80), "arm_loc": (2, 160)}
    rng = np.random.default_rng(0)
    inputs = {name: rng.random(shapes[name], "f4") for name in bottoms.split()}
    inputs["priors"][0, 0] = (inputs["priors"][0, 0].reshape(40, 4) * 0.3 + [0, 0, 0.6, 0.6]).ravel()
    inputs["priors"][0, 1] *= 0.1
    head = layer("DetectionOutput", bottoms, rest=f"detection_output_param {{ num_classes: 3 {fields} }}")
    return load(folder, *(data(*x.shape, name=name) for name, x in inputs.items()), head), inputs


def ssd_rows(inputs, image, threshold, eta=1, least_objectness=0):
    """With the default code type, which adds the offsets to the corners."""
    boxes, variances = inputs["priors"].reshape(2, 40, 4)
    boxes = boxes + sum(inputs[name][image].reshape(40, 4) * variances for name in inputs if "loc" in name)
    scores = inputs["conf"][image].reshape(40, 3).copy()
    if least_objectness:
        scores[inputs["arm_conf"][image, 1::2] < least_objectness] = [1, 0, 0]
    for label in (1, 2):
        candidates = [[label, score, *box] for score, box in zip(scores[:, label], boxes, strict=True) if score > 0.3]
        yield from survivors(candidates, threshold, eta)


@pytest.mark.parametrize(
    ("eta", "route"), [(0.97, "reference"), (0.5, "reference"), *((0.85, x) for x in ROUTES[: 2 + IS_LONG])]
)
def test_adaptive_nms(eta, route, tmp_path):
    model, inputs = ssd(tmp_path, f"confidence_threshold: 0.3 nms_param {{ nms_threshold: 0.8 eta: {eta} }}")
    assert_rows(opened(model, route, tmp_path).run(inputs)["out"], [ssd_rows(inputs, n, 0.8, eta) for n in range(2)])


def test_the_limit_on_adaptive_steps(tmp_path):
    with pytest.raises(ConvchainError, match="over 128 steps"):
        ssd(tmp_path, "nms_param { nms_threshold: 0.8 eta: 0.999 }")


@pytest.mark.parametrize("bottoms", ["loc conf priors arm_conf", "loc conf priors arm_conf arm_loc"])
def test_refinedet(bottoms, tmp_path):
    model, inputs = ssd(
        tmp_path, "confidence_threshold: 0.3 objectness_score: 0.5 nms_param { nms_threshold: 0.6 }", bottoms
    )
    assert_rows(model.run(inputs)["out"], [ssd_rows(inputs, n, 0.6, least_objectness=0.5) for n in range(2)])
    model, inputs = ssd(tmp_path, "confidence_threshold: 0.3 nms_param { nms_threshold: 0.6 }", bottoms)
    inputs["arm_conf"] /= 50
    assert_rows(model.run(inputs)["out"], [ssd_rows(inputs, n, 0.6, least_objectness=0.01) for n in range(2)])


def test_a_module_shows_an_ssds_scores_to_verification(tmp_path, command):
    done = command("caffe", MODELS / "caffe/fork_ssd_detection/model.prototxt", "-o", tmp_path / "ssd.so")
    assert "Also checked: the boxes and scores before the NMS" in done.out


def test_a_background_between_other_classes(tmp_path):
    def found(background):
        model, inputs = ssd(tmp_path, f"background_label_id: {background}")
        return model.run(inputs)["out"][0, 0]

    every, without = found(-1), found(1)
    np.testing.assert_array_equal(without[without[:, 1] >= 0], every[np.isin(every[:, 1], (0, 2))])


@pytest.mark.parametrize(
    ("type", "fields", "boxes"),
    [
        ("PriorBoxClustered", "width: [2.5, 12] height: [1, 2]", [[3.75, 2, 6.25, 3], [-1, 1.5, 11, 3.5]]),
        ("PriorBox", "width: [2.5, 12] height: [1, 2]", [[3.75, 2, 6.25, 3], [0, 1.5, 10, 3.5]]),
        ("PriorBox", "min_size: 2.5 offset_w: 0.5 offset_h: 0.25", [[3.75, 0, 6.25, 2.5]]),
        ("PriorBox", "min_size: 2.5", [[4, 1.5, 6, 3.5]]),
    ],
)
def test_priors_in_pixels(type, fields, boxes, tmp_path):
    cell = layer("Pooling", top="cell", rest="pooling_param { global_pooling: true }")
    model = load(tmp_path, data(1, 1, 5, 10), cell, layer(type, "cell data", rest=f"prior_box_param {{ {fields} }}"))
    got = model.run({"data": normal(1, 1, 5, 10)})["out"][0, 0].reshape(-1, 4)
    np.testing.assert_allclose(got * [10, 5, 10, 5], boxes, atol=1e-5)
