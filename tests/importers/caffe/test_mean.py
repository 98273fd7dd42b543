"""Mean images, and the crop that goes with them."""

import numpy as np
import pytest

import convchain
from convchain import ConvchainError, Runner
from convchain.zoo.cases import Case
from tests.importers.caffe.nets import data, layer, load
from tests.support import MODELS, assert_as_recorded, assert_close, normal, opened

RECORDED = Case(MODELS / "caffe/mean_file")
MEAN = 100 + 20 * normal(3, 8, 8)
PHOTO = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype="u1")
PLANES = PHOTO.transpose(2, 0, 1)[::-1].astype("f4")
DEPLOY = 'input: "data" input_shape { dim: [1, 3, 6, 6] }'


def prepared(folder, source, photo=PHOTO, **options):
    """What a net that computes nothing makes of the photo."""
    (folder / "net.prototxt").write_text(source + ' layer { name: "y" type: "Power" bottom: "data" top: "y" }')
    return Runner(convchain.load(folder / "net.prototxt", **options).to_onnx(folder / "net.onnx")).run_photo(photo)[
        "y"
    ][0]


def mean_file(folder):
    """Protobuf's wire format for the four legacy axes, and 768 bytes of packed floats."""
    (folder / "mean.binaryproto").write_bytes(bytes([8, 1, 16, 3, 24, 8, 32, 8, 42, 0x80, 6]) + MEAN.tobytes())
    return folder / "mean.binaryproto"


def data_layer(transform, reading=""):
    blocks = f"transform_param {{ {transform} }} image_data_param {{ {reading} }}"
    return f'layer {{ name: "d" type: "ImageData" top: "data" {blocks} }}'


@pytest.mark.parametrize("route", ["onnx", "tvm"])
def test_a_photo_gives_what_it_gave_in_caffe(tmp_path, route):
    outputs = opened(RECORDED.load(), route, tmp_path).run_photo(RECORDED.folder / "photo.png")
    assert_as_recorded(outputs, RECORDED)


def test_the_mean_image_survives_a_chain_of_formats(tmp_path):
    model = RECORDED.load()
    again = convchain.load(convchain.load(model.to_caffe(tmp_path / "m.prototxt")).to_onnx(tmp_path / "m.onnx"))
    assert "minus the mean image" in (tmp_path / "m.prototxt").read_text()
    assert again.metadata.preprocessing == model.metadata.preprocessing
    assert again.metadata.preprocessing.mean_image.shape == (3, 6, 6)


def test_a_compiled_module_holds_a_mean_image_of_imagenets_size(tmp_path):
    mean, photo = 100 + 20 * normal(3, 256, 256), np.tile(PHOTO, (32, 32, 1))
    np.save(tmp_path / "mean.npy", mean)
    model = load(tmp_path, data(1, 3, 227, 227), layer("AbsVal"), mean=tmp_path / "mean.npy")
    want = abs(np.tile(PLANES, (1, 32, 32)) - mean)[:, 14:241, 14:241]
    assert_close(opened(model, "tvm", tmp_path).run_photo(photo)["out"][0], want)


@pytest.mark.parametrize("written", ["mean.binaryproto", "/home/trainer/data/mean.binaryproto"])
def test_a_mean_file_beside_the_prototxt_is_read_unasked(tmp_path, written):
    mean_file(tmp_path)
    got = prepared(tmp_path, data_layer(f'mean_file: "{written}" crop_size: 5 scale: 0.5'))
    assert_close(got, (PLANES - MEAN)[:, 1:6, 1:6] * 0.5)


def test_a_missing_mean_file_is_given_as_the_refusal_says(tmp_path):
    source = data_layer('mean_file: "gone.binaryproto" crop_size: 6')
    with pytest.raises(ConvchainError, match="Convert with --mean"):
        prepared(tmp_path, source)
    assert_close(prepared(tmp_path, source, mean=mean_file(tmp_path)), (PLANES - MEAN)[:, 1:7, 1:7])


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x[None].astype("f8"), lambda x: x.transpose(1, 2, 0)])
def test_a_deploy_net_takes_an_npy(tmp_path, layout):
    np.save(tmp_path / "mean.npy", layout(MEAN))
    assert_close(prepared(tmp_path, DEPLOY, mean=str(tmp_path / "mean.npy")), (PLANES - MEAN)[:, 1:7, 1:7])


def test_an_npy_may_hold_one_value_for_each_channel(tmp_path):
    np.save(tmp_path / "mean.npy", [1, 2, 3])
    assert_close(
        prepared(tmp_path, DEPLOY, PHOTO[:6, :6], mean=tmp_path / "mean.npy"), PLANES[:, :6, :6] - [[[1]], [[2]], [[3]]]
    )


def test_at_another_size_each_channels_average_stands_in(tmp_path):
    got = prepared(tmp_path, DEPLOY, PHOTO[:4, :4], mean=mean_file(tmp_path), size=4)
    assert_close(got, PLANES[:, :4, :4] - MEAN.mean(axis=(1, 2), keepdims=True))


def test_the_crop_is_taken_from_the_size_that_the_data_layer_reads(tmp_path):
    got = prepared(tmp_path, data_layer("crop_size: 4", "new_height: 8 new_width: 6"), PHOTO[:, :6])
    assert_close(got, PLANES[:, 2:6, 1:5])


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((2, 3, 8, 8)), r"a mean is \[C, H, W\]"),
        (np.full((3, 8, 8), np.nan), "NaN"),
        (np.ones((2, 8, 8)), "2 channels"),
    ],
)
def test_an_array_that_is_no_mean_is_refused(tmp_path, array, cause):
    np.save(tmp_path / "mean.npy", array)
    with pytest.raises(ConvchainError, match=cause):
        prepared(tmp_path, DEPLOY, mean=tmp_path / "mean.npy")


@pytest.mark.parametrize("length", [0, 9, 300])
def test_a_cut_binaryproto_is_refused(tmp_path, length):
    (tmp_path / "mean.binaryproto").write_bytes(mean_file(tmp_path).read_bytes()[:length])
    with pytest.raises(ConvchainError, match="not a valid binaryproto"):
        prepared(tmp_path, DEPLOY, mean=tmp_path / "mean.binaryproto")
