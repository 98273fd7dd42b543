"""A CPU module prepares photos, and reads its outputs, as NumPy does for other artifacts."""

from ctypes import byref, c_int
from dataclasses import replace

import numpy as np
import pytest

from convchain import Runner
from convchain.artifact.c_interface import Status
from convchain.artifact.preprocessing import MeanImage, Preprocessing
from convchain.ir import ops
from convchain.ir.detection import NmsRule
from convchain.ir.dims import symbol
from convchain.options import Options
from convchain.runtime import c_library, photos, results
from convchain.runtime.photo_inputs import photo_inputs
from convchain.runtime.photos import read_photo
from tests.support import before_a_gap, model_of, normal, placeholder

RGBA = before_a_gap(np.random.default_rng(0).integers(256, size=(23, 37, 4), dtype=np.uint8))
RGB = before_a_gap(RGBA[..., :3])
WITH_ALPHA = [RGBA, RGBA[::-1], RGBA[2:20, 3:9], RGBA[:, ::2], RGBA[..., ::-1], RGBA[:1], RGBA[:, :1], RGBA[:1, :1]]
PHOTOS = [*WITH_ALPHA, RGB, RGB[..., ::-1], RGBA[..., 1:], RGBA[..., 2::-1], RGB.transpose(1, 0, 2), RGB[..., 0].copy()]
HEIGHT, WIDTH = symbol("height"), symbol("width")


def compiled(folder, x, outputs, **metadata):
    model = model_of([x], outputs, {"height": 12, "width": 14})
    return Runner(replace(model, metadata=replace(model.metadata, **metadata)).to_tvm(folder / "m.so", verify=False))


@pytest.mark.parametrize(
    ("shape", "dtype", "how"),
    [
        ((1, 3, HEIGHT, WIDTH), "float32", Preprocessing("letterbox", "darknet", scale=(1 / 255,))),
        ((2, 3, HEIGHT, WIDTH), "float32", Preprocessing("crop", "half_pixel", "bgr", (1, 2, 3), (0.5, 1, 2))),
        ((1, 4, HEIGHT, WIDTH), "float32", Preprocessing("crop", "antialias", "bgr", crop_fraction=(0.875, 0.8))),
        ((1, 1, HEIGHT, WIDTH), "float32", Preprocessing("letterbox", "antialias", letterbox_grey=114)),
        ((1, HEIGHT, WIDTH, 3), "uint8", Preprocessing()),
        ((1, 3, HEIGHT, WIDTH), "float32", Preprocessing().with_mean_image(99 * normal(3, 15, 16), 12, 14)),
    ],
    ids=["darknet", "bgr", "rgba", "grey", "bytes", "mean image"],
)
def test_a_photo_becomes_the_same_input(shape, dtype, how, tmp_path, monkeypatch):
    x = placeholder(*shape, dtype=dtype)
    runner, has_alpha = compiled(tmp_path, x, [x], preprocessing=how), shape[1] == 4
    monkeypatch.setattr("convchain.runtime.photo_inputs.prepare", pytest.fail)
    for photo in WITH_ALPHA if has_alpha else PHOTOS:
        for size in (None, (37, 23), (61, 50), (1, 7)):
            for letterbox in (None, True, False):
                got = runner.run_photo(photo, size=size, letterbox=letterbox)["y0"]
                planes = (shape[1] if dtype == "float32" else 3, *(size or (14, 12))[::-1])
                want = photos.prepare(read_photo(photo, has_alpha), planes, how.with_letterbox(letterbox))[0]
                if dtype == "uint8":
                    np.testing.assert_allclose(got[0].transpose(2, 0, 1), want, atol=0.501)
                else:
                    np.testing.assert_allclose(got, [want] * shape[0], atol=2e-3 * max(how.scale))


def test_only_the_crop_of_a_thin_photo_is_resized(tmp_path, monkeypatch):
    """All of it would take 200 GB."""
    x, line = placeholder(1, 3, 224, 224), np.zeros((1, 1_400_000), np.uint8)
    line[0, 699_998:700_002] = 200
    runner = compiled(tmp_path, x, [x], preprocessing=Preprocessing("crop", "antialias"))
    monkeypatch.setattr("convchain.runtime.photo_inputs.prepare", pytest.fail)
    assert (runner.run_photo(line)["y0"] == 200).all()


def test_another_preparation_than_the_modules_own_is_followed(shapes_so):
    runner = Runner(shapes_so)
    how = replace(runner.metadata.preprocessing, mean_image=MeanImage.of(normal(3, 2, 2) * 50))
    other = runner.with_metadata(replace(runner.metadata, preprocessing=how))
    want = runner.run(photo_inputs(other.metadata, RGB, Options())[0])["scores"]
    np.testing.assert_array_equal(other.run_photo(RGB)["scores"], want)
    assert [x.score for x in other.detect(RGB, conf=0, iou=1)] == sorted(want.ravel(), reverse=True)[:300]


def crowd(rows, classes):
    """Centres and sizes, and scores with many ties."""
    rng = np.random.default_rng(1)
    boxes = np.hstack([rng.random((rows, 2)), np.exp(rng.normal(-2, 0.5, (rows, 2)))]).astype("f4")
    boxes[rng.integers(rows, size=8), rng.integers(4, size=8)] = [np.nan, np.inf, 0, -0.1] * 2
    scores = (rng.random((rows, classes)) ** 3).round(2).astype("f4")
    scores[3, 0] = np.nan
    return boxes, scores


def outputs_of(head):
    boxes, scores = crowd(501, 11)
    with np.errstate(invalid="ignore"):
        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    score, label, image = scores[:, :1], np.arange(501)[:, None] % 3, np.arange(501)[:, None] % 2
    return {
        "boxes": {"boxes": boxes, "scores": scores},
        "packed": {"output": np.hstack([boxes * 14, scores]).T},
        "rows": {"output": np.hstack([corners * 14, score, label])},
        "ssd": {"detection_out": np.hstack([image, label, score, corners])[None]},
    }[head]


@pytest.mark.parametrize(("head", "power"), [("boxes", 0.6), ("packed", None), ("rows", None), ("ssd", None)])
def test_outputs_become_the_same_detections(head, power, tmp_path, monkeypatch):
    x, outputs = placeholder(1, 3, 12, 14), {name: y[None].astype("f4") for name, y in outputs_of(head).items()}
    model = model_of([x], [x])
    graph = replace(model.graph, outputs={name: ops.Constant(y)() for name, y in outputs.items()})
    how, own = Preprocessing("letterbox", "darknet"), NmsRule(distance_power=power)
    metadata = replace(model.metadata, head=head, nms=own, preprocessing=how).describing(graph)
    runner = Runner(replace(model, graph=graph, metadata=metadata).to_tvm(tmp_path / "m.so", verify=False))
    in_numpy, placement = results.detections, photo_inputs(metadata, RGB, Options())[1]
    monkeypatch.setattr(results, "detections", pytest.fail)
    for given in ({}, {"conf": 0, "max_det": 9000}, {"iou": 0}, {"iou": 1, "max_det": 7}, {"conf": 1}):
        got = runner.detect(RGB, **given)
        with np.errstate(all="ignore"):
            want = in_numpy(outputs, metadata, replace(own, **given), (14, 12), placement, (37, 23))
        assert [(x.class_id, x.score) for x in got] == [(x.class_id, x.score) for x in want]
        assert bool(got) == (given != {"conf": 1})
        np.testing.assert_allclose(np.reshape([x.box for x in got], (-1, 4)), want.boxes, atol=1e-4)


def test_scores_become_the_same_classes(tmp_path, monkeypatch):
    scores = np.array([[0.5, -2, 0.5, np.nan, 0.0, -0.0, 3, -np.inf, 0.25, -1e-40]], "f4")
    parents, x = (-1, -1, -1, -1, -1, -1, 0, -1, 6), placeholder(1, 3, 12, 14)
    runner = compiled(tmp_path, x, [ops.Constant(scores)()], preprocessing=Preprocessing(), class_parents=parents)
    want = results.predictions({"y0": scores}, runner.metadata, 10)
    monkeypatch.setattr(results, "predictions", pytest.fail)
    assert runner.classify(RGB, top=3) == want[:3]
    assert [x.class_id for x in runner.classify(RGB, top=10**12)] == [x.class_id for x in want]


@pytest.mark.parametrize("length", [3, 6])
def test_c_gives_an_rcnn_its_size_and_its_second_input(length, tmp_path):
    """The only box spells out `im_info`."""
    x, info = placeholder(1, 3, HEIGHT, WIDTH), placeholder(1, length, name="im_info")
    columns = [1, 0, 2, length - 1, 2, 2]
    row = ops.Reshape((1, 1, 6))(ops.Gather(axis=1)(info, ops.Constant(np.array(columns))()))
    model = model_of([x, info], [x], {"height": 12, "width": 14})
    graph = replace(model.graph, outputs={"rois": x, "candidates": row})
    metadata = replace(model.metadata, head="rcnn", nms=NmsRule(), preprocessing=Preprocessing("short_side"))
    path = replace(model, graph=graph, metadata=metadata.describing(graph)).to_tvm(tmp_path / "m.so", verify=False)
    context, found = c_library.Context(c_library.Library(path), 1), np.zeros(1, c_library.DETECTION)
    for photo, size in [((37, 23), (965, 600)), ((3, 23), (130, 1000))]:
        pixels = c_library.Photo(RGB.ctypes.data, *photo, RGB.strides[0])
        assert context.call("detect", byref(pixels), None, found.ctypes.data, 1, byref(c_int())) == Status.OK
        want = photo_inputs(metadata, RGB[:, : photo[0]], Options())[0]["im_info"][0, columns]
        assert tuple(want[:2]) == size
        np.testing.assert_allclose(found["box"][0], want[:4] / (size * 2) * (photo * 2), rtol=1e-6)


def test_a_module_with_a_second_input_says_why_it_takes_no_photos(tmp_path):
    x, other = placeholder(1, 3, 12, 14), placeholder(1, 3, name="other")
    model = model_of([x, other], [x, other])
    model = replace(model, metadata=replace(model.metadata, preprocessing=Preprocessing()))
    library = c_library.Library(model.to_tvm(tmp_path / "m.so", verify=False))
    functions = library.functions
    assert functions["prepare"](None, None, None, None) == Status.CANNOT_PREPARE
    assert functions["detect"](None, None, None, None, 1, byref(c_int())) == Status.CANNOT_DETECT
    assert b"its input is not one image" in functions["message"](Status.CANNOT_DETECT)
