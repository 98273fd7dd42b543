"""Shapes, cuts and photos for Caffe nets."""

import numpy as np
import pytest
from PIL import Image

import convchain
from convchain import ConvchainError
from tests.importers.caffe.nets import data, layer, load, run
from tests.support import ROUTES, assert_close, cases, normal, opened

GLOBAL_MEAN = layer("Pooling", rest="pooling_param { pool: AVE global_pooling: true }")


@pytest.mark.parametrize("route", ROUTES)
@cases("caffe/pool_ave_divisor", "caffe/pool_last_window_dropped", "caffe/fork_priorbox", "caffe/fork_interp")
def test_a_dynamic_model_is_the_fixed_one_at_each_size(case, route, tmp_path):
    dynamic = opened(case.load(size="dynamic", batch="dynamic"), route, tmp_path)
    (name,) = case.inputs
    _, channels, height, width = case.inputs[name].shape
    for batch, more in ((1, 0), (3, 1), (2, 5)):
        inputs = {name: normal(batch, channels, height + more, width + 2 * more)}
        fixed = case.load(batch=batch, size=(width + 2 * more, height + more)).run(inputs)
        for key, got in dynamic.run(inputs).items():
            assert_close(got, fixed[key])


def test_a_data_layer_needs_its_shape(tmp_path):
    lines = layer("HDF5Data", "", "data label"), layer("ReLU"), layer("SoftmaxWithLoss", "out label", "loss")
    with pytest.raises(ConvchainError, match="--input-shape data="):
        load(tmp_path, *lines)
    assert run(load(tmp_path, *lines, input_shapes={"data": (1, 2)}), [[-1, 2]]) == {"out": [[0, 2]]}


def test_outputs_cut_before_a_layer_that_is_refused(tmp_path):
    lines = data(2), layer("AbsVal", top="blob", name="first"), layer("Python", "blob")
    for name in ("blob", "first"):
        assert run(load(tmp_path, *lines, outputs=[name]), [-1, 2]) == {name: [1, 2]}
    with pytest.raises(ConvchainError, match="Python"):
        load(tmp_path, *lines, outputs=["out"])


@pytest.mark.parametrize(
    ("transform", "options", "expected"),
    [
        ("mean_value: [1, 2, 3] scale: 0.5", {}, [14.5, 9, 3.5]),
        ("mean_value: [1, 2, 3] scale: 0.5", {"scale": 2, "channel_order": "rgb"}, [18, 36, 54]),
        ('mean_file: "mean.binaryproto"', {"mean": 5}, [25, 15, 5]),
    ],
)
def test_photos_are_prepared_as_transform_param_says(transform, options, expected, tmp_path, command):
    source = layer("ImageData", "", "data label", f"transform_param {{ crop_size: 4 {transform} }}")
    path = load(tmp_path, source, GLOBAL_MEAN, **options).to_onnx(tmp_path / "net.onnx")
    Image.new("RGB", (9, 6), (10, 20, 30)).save(tmp_path / "photo.png")
    assert command("run", path, tmp_path / "photo.png", "-o", tmp_path / "out.npz").code == 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["out"].ravel(), expected, rtol=1e-5)


def test_an_ssd_boxes_a_photo(tmp_path):
    """One prior, half as wide as the photo, and a score that is the mean of its red."""
    lines = [
        data(1, 3, 8, 8),
        GLOBAL_MEAN,
        layer("Flatten", "out", "scores"),
        layer("DummyData", "", "offsets", "dummy_data_param { shape { dim: [1, 4] } }"),
        layer("PriorBox", "out data", "priors", "prior_box_param { min_size: 4 }"),
        layer("DetectionOutput", "offsets scores priors", "rows", "detection_output_param { num_classes: 3 }"),
    ]
    (tmp_path / "net.names").write_text("background\ngreen\nred\n")
    path = load(tmp_path, *lines, scale=1 / 255).to_onnx(tmp_path / "net.onnx")
    Image.new("RGB", (40, 20), (204, 0, 0)).save(tmp_path / "photo.png")
    (found,) = convchain.Runner(path).detect(tmp_path / "photo.png")
    assert (found.label, found.class_id) == ("red", 2)
    np.testing.assert_allclose([found.score, *found.box], [0.8, 10, 5, 30, 15], rtol=1e-5)


@pytest.mark.parametrize("options", [{"scale": 0.5}, {"channel_order": "bgr"}])
def test_a_mean_file_is_never_taken_for_a_mean_of_zero(options, tmp_path):
    source = layer("ImageData", "", "data label", 'transform_param { crop_size: 4 mean_file: "mean.binaryproto" }')
    with pytest.raises(ConvchainError, match="give it with --mean too"):
        load(tmp_path, source, GLOBAL_MEAN, **options)
