from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from PIL import Image

import convchain
from convchain import ConvchainError, Runner
from tests.importers.onnx.files import built, loaded
from tests.support import SAMPLE, SHAPES, TWO_HEADS, assert_close, normal, opened, write_classifier

# Where models/shapes/train.py drew them.
DRAWN = {"circle": (40, 50, 190, 200), "square": (300, 60, 410, 170), "triangle": (190, 240, 350, 385)}
IMAGE = np.zeros((1, 3, 160, 160), "f4")


def converted(folder, cfg=SHAPES / "shapes.cfg", **options):
    return Runner(convchain.load(cfg, **options).to_onnx(folder / "model.onnx"))


def assert_finds_the_shapes(found):
    assert sorted(item.label for item in found) == sorted(DRAWN)
    for item in found:
        assert item.label == list(DRAWN)[item.class_id]
        assert item.box == pytest.approx(DRAWN[item.label], abs=15)


def test_detect_finds_the_shapes(shapes_artifact):
    found = Runner(str(shapes_artifact)).detect(SAMPLE)
    assert_finds_the_shapes(found)
    assert [item.score for item in found] == sorted((item.score for item in found), reverse=True)


@pytest.mark.parametrize(
    "options",
    [{"head": "packed"}, {"head": "nms"}, {"letterbox": True}, {"size": "192x160"}, {"batch": 2}, {"size": "dynamic"}],
    ids=str,
)
def test_boxes_are_in_the_photos_pixels_however_it_was_converted(tmp_path, options):
    assert_finds_the_shapes(converted(tmp_path, **options).detect(SAMPLE))


@pytest.mark.parametrize(("iou", "max_det"), [(0.45, 300), (0.9, 10), (0.0, 10)])
@pytest.mark.parametrize("head", ["packed", "nms"])
def test_heads_agree_on_a_crowded_picture(tmp_path, head, iou, max_det):
    options = {"size": 128, "conf": 0.02, "iou": iou, "max_det": max_det}
    want, got = (converted(tmp_path, TWO_HEADS, head=name, **options).detect(SAMPLE) for name in ("boxes", head))
    assert len(want) >= min(max_det, 20)
    assert [item.class_id for item in got] == [item.class_id for item in want]
    np.testing.assert_allclose([item.box for item in got], [item.box for item in want], atol=0.01, rtol=1e-4)


def test_thresholds_can_be_given_for_one_call(shapes_onnx):
    runner = Runner(shapes_onnx)
    assert runner.detect(SAMPLE, max_det=1) == runner.detect(SAMPLE)[:1]
    assert runner.detect(SAMPLE, conf=1) == []
    assert len(runner.detect(SAMPLE, iou=1, conf=0.001)) > len(runner.detect(SAMPLE, conf=0.001)) >= 3


def test_built_in_nms_cannot_be_loosened(tmp_path):
    runner = converted(tmp_path, head="nms")
    assert len(runner.detect(SAMPLE, conf=0.5, max_det=2)) == 2
    with pytest.raises(ConvchainError, match="does its own NMS"):
        runner.detect(SAMPLE, conf=0.1)


def test_a_raw_head_gives_no_detections(tmp_path):
    with pytest.raises(ConvchainError, match="Convert with --head boxes"):
        converted(tmp_path, head="raw").detect(SAMPLE)


def test_classify_gives_the_five_likeliest(tmp_path):
    found = converted(tmp_path, write_classifier(tmp_path)).classify(Image.new("RGB", (20, 12), "red"))
    assert [item.label for item in found] == [f"class {index}" for index in (6, 5, 4, 3, 2)]
    assert [item.score for item in found] == pytest.approx(np.exp([6, 5, 4, 3, 2]) / np.exp(range(7)).sum(), rel=1e-4)


def test_a_detector_does_not_classify(shapes_onnx):
    with pytest.raises(ConvchainError, match="no classifier"):
        Runner(shapes_onnx).classify(SAMPLE)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"data": IMAGE}, r"inputs \['input'\], but got \['data'\]"),
        ({"input": IMAGE, "more": IMAGE}, "but got"),
        (IMAGE, "a bare ndarray"),
        ({"input": IMAGE[0]}, r"must have the shape \[1, 3, 160, 160\], not \[3, 160, 160\]"),
        ({"input": IMAGE.transpose(0, 2, 3, 1)}, "must have the shape"),
        ({"input": IMAGE.astype("u1")}, "must hold float32 values, not uint8"),
    ],
)
def test_wrong_inputs_are_explained(shapes_artifact, inputs, cause):
    with pytest.raises(ConvchainError, match=cause):
        Runner(shapes_artifact).run(inputs)


def test_any_layout_and_width_of_floats_is_taken(shapes, shapes_artifact):
    x = normal(1, 3, 160, 160)
    frozen = np.frombuffer(x.tobytes(), "f4").reshape(x.shape)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), "f4", offset=1).reshape(x.shape)
    for given in (x.astype("f8"), np.asfortranarray(x), x.astype(">f4"), frozen, unaligned):
        got = Runner(shapes_artifact).run({"input": given})
        for name, want in shapes.run({"input": x}).items():
            assert_close(got[name], want)


def test_a_size_that_the_network_cannot_take_names_one_that_it_can(dynamic_shapes_onnx):
    runner = Runner(dynamic_shapes_onnx)
    with pytest.raises(ConvchainError, match=r"cannot take .*height 48.* nearest size that works") as refusal:
        runner.run({"input": np.zeros((1, 3, 48, 64), "f4")})
    height = int(str(refusal.value).rpartition("height ")[2].split(",")[0])
    assert runner.run({"input": np.zeros((1, 3, height, 64), "f4")})["boxes"].shape[2] == 4
    with pytest.raises(ConvchainError, match="cannot take"):
        runner.detect(SAMPLE, size=(64, 48))


def test_a_fixed_artifact_takes_no_other_size(shapes_onnx):
    with pytest.raises(ConvchainError, match="takes only 160x160"):
        Runner(shapes_onnx).detect(SAMPLE, size=320)


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_share_one_runner(shapes_artifact, threads):
    runner = Runner(shapes_artifact, threads)
    inputs = [{"input": normal(1, 3, 160, 160, seed=seed)} for seed in range(8)] * 8
    want = [runner.run(x)["boxes"].copy() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(runner.run, inputs))
        found = list(pool.map(runner.detect, [SAMPLE] * 8))
    np.testing.assert_array_equal([outputs["boxes"] for outputs in got], want)
    assert found == [runner.detect(SAMPLE)] * 8


@pytest.mark.parametrize("suffix", [".onnx", ".so", ".cfg"])
@pytest.mark.parametrize("content", [None, b"", b"<html>"])
def test_what_is_no_artifact_is_refused(tmp_path, suffix, content):
    path = tmp_path / f"model{suffix}"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ConvchainError, match=path.name):
        Runner(path)


def test_an_onnx_file_cut_by_another_tool_has_its_own_signature(shapes_onnx, tmp_path):
    model = onnx.load(shapes_onnx)
    del model.graph.output[0]
    onnx.save(model, tmp_path / "cut.onnx")
    assert list(Runner(tmp_path / "cut.onnx").run({"input": IMAGE})) == ["scores"]


def test_an_onnx_file_fixed_in_size_by_another_tool_still_detects(dynamic_shapes_onnx, tmp_path):
    model = onnx.load(dynamic_shapes_onnx)
    for dim, extent in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 3, 160, 192), strict=True):
        dim.dim_value = extent
    onnx.save(model, tmp_path / "fixed.onnx")
    assert_finds_the_shapes(Runner(tmp_path / "fixed.onnx").detect(SAMPLE))


@pytest.mark.parametrize("shape", [(1, 6, 8, 3), ("n", "h", "w", 3)])
def test_a_model_with_its_channels_last_takes_photos(tmp_path, shape):
    model = loaded(built("y = Neg(x)", shape), tmp_path, mean=(1, 2, 3), scale=0.5, channel_order="bgr")
    path, photo = model.to_onnx(tmp_path / "m.onnx"), np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype="u1")
    assert_close(Runner(path).run_photo(photo, size=(8, 6))["y"], (photo[None, ..., ::-1] - [1, 2, 3]) * -0.5)
    assert convchain.bench(path, size=(8, 6), seconds=0).shapes == {"x": (1, 6, 8, 3)}


def test_a_photo_does_not_wrap_around_in_an_input_of_bytes(tmp_path):
    proto, photo = built("y = Cast <to = 1> (x)", (1, 3, 2, 2)), np.full((2, 2, 3), 100, "u1")
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8

    def outputs(mean):
        return Runner(loaded(proto, tmp_path, mean=mean).to_onnx(tmp_path / "m.onnx")).run_photo(photo)["y"]

    assert (outputs(30) == 70).all()
    with pytest.raises(ConvchainError, match="uint8, which cannot hold"):
        outputs(128)


def test_a_mean_for_each_channel_fits_an_export_with_every_axis_dynamic(tmp_path):
    proto = built("y = Conv(x, w)", ("n", "c", "h", "w"), w=np.eye(3, dtype="f4")[..., None, None])
    runner = Runner(loaded(proto, tmp_path, mean=(1, 2, 3)).to_onnx(tmp_path / "m.onnx"))
    photo = np.full((1, 1, 3), 10, "u1")
    assert runner.run_photo(photo, size=1)["y"].ravel().tolist() == [9, 8, 7]
    with pytest.raises(ConvchainError, match="must be numbers"):
        runner.run_photo(photo, size="dynamic")


def test_a_model_that_takes_any_channels_gets_a_photos_colours(tmp_path):
    model = loaded(built("y = Relu(x)", ("n", "c", "h", "w")), tmp_path, mean=(1, 2, 3))
    outputs = Runner(model.to_onnx(tmp_path / "m.onnx")).run_photo(np.array([[[10, 20, 30]]], "u1"), size=1)
    assert outputs["y"].ravel().tolist() == [9, 18, 27]


@pytest.mark.parametrize(("x", "cause"), [([2**32 + 5, 1], "do not fit in int32"), ([[1], [2, 3]], "is no array")])
def test_values_that_an_input_cannot_hold_are_refused(tmp_path, x, cause):
    proto = built("y = Cast <to = 1> (x)", (2,))
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    runner = Runner(loaded(proto, tmp_path).to_onnx(tmp_path / "m.onnx"))
    assert runner.run({"x": [-7, 1]})["y"].tolist() == [-7, 1]
    with pytest.raises(ConvchainError, match=cause):
        runner.run({"x": x})


def test_a_trace_holds_the_layers_that_were_asked_for(shapes_artifact):
    runner, inputs = Runner(shapes_artifact), {"input": normal(1, 3, 160, 160)}
    want = convchain.load(SHAPES / "shapes.cfg", outputs="route_16").run(inputs)["route_16"]
    ((name, got),) = runner.trace(inputs, ["route_16"])
    assert name == "route_16"
    assert_close(got, want)
    assert {"conv_0", "route_16", "conv_18"} < {name for name, _ in runner.trace(inputs)}
    assert runner.trace(inputs, ["absent"]) == []


@pytest.mark.parametrize("route", ["onnx", "tvm"])
def test_a_model_of_four_channels_takes_a_photos_alpha_plane(tmp_path, route):
    model = loaded(built("y = Neg(x)", (1, 4, 4, 6)), tmp_path, channel_order="bgr", letterbox=True)
    runner, photo = opened(model, route, tmp_path), np.random.default_rng(0).integers(256, size=(4, 4, 4), dtype="u1")
    want = np.pad(
        photo[..., [2, 1, 0, 3]].transpose(2, 0, 1).astype("f4"), [(0, 0), (0, 0), (1, 1)], constant_values=127.5
    )
    assert_close(runner.run_photo(Image.fromarray(photo))["y"], -want[None])
    with pytest.raises(ConvchainError, match="has no alpha plane"):
        runner.run_photo(photo[..., :3])
