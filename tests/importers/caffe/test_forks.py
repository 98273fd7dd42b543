"""Layers whose name is BVLC's, though another fork trained them."""

import numpy as np
import pytest

from convchain import ConvchainError
from tests.importers.caffe.nets import data, layer, load, run

MEAN, VARIANCE, SCALE, BIAS = [1, 2], [4, 16], [2, 3], [10, 20]
X = [[[[5]], [[6]]]]
STANDARDISED, AFFINE = [2, 1], [14, 23]
OLD_INPUT = 'input: "data" input_dim: [1, 1, 1, 2]'


def as_planes(*blobs):
    return [np.reshape(blob, (1, -1, 1, 1)) for blob in blobs]


@pytest.mark.parametrize(
    ("fields", "blobs", "expected"),
    [
        ("", [[2, 4], [8, 32], [2]], STANDARDISED),
        ("", [MEAN, VARIANCE, [0]], STANDARDISED),
        ("eps: 1", [[0, 0], [0, 0], [0]], [5, 6]),
        ("scale_bias: false", [MEAN, VARIANCE, [7]], STANDARDISED),
        ("", [SCALE, BIAS, MEAN, VARIANCE, [0]], AFFINE),
        ("scale_filler { value: 1 }", as_planes(SCALE, BIAS, MEAN, VARIANCE, [5]), AFFINE),
        ("", [MEAN, VARIANCE, [1], SCALE, BIAS], AFFINE),
        ("scale_bias: true use_global_stats: false", [MEAN, VARIANCE, [0], SCALE, BIAS], AFFINE),
    ],
    ids=["bvlc", "factor 0", "untrained", "0.16 plain", "0.15", "0.15 in four axes", "0.16", "0.16 ignores the flag"],
)
def test_each_forks_batch_norm(fields, blobs, expected, tmp_path):
    norm = layer("BatchNorm", rest=f"batch_norm_param {{ {fields} }}")
    model = load(tmp_path, data(1, 2, 1, 1), norm, blobs={"out": blobs})
    np.testing.assert_allclose(np.ravel(run(model, X)["out"]), expected, rtol=1e-5)


def test_five_blobs_in_an_unclear_order_need_scale_bias(tmp_path):
    def loaded(fields):
        return load(tmp_path, data(1, 1), layer("BatchNorm", rest=fields), blobs={"out": [[1], [4], [1], [2], [0]]})

    with pytest.raises(ConvchainError, match="add scale_bias: true"):
        loaded("")
    np.testing.assert_allclose(run(loaded("batch_norm_param { scale_bias: true }"), [[5]])["out"], [[4]], rtol=1e-5)


def padded(folder, source, kernel, crop="Crop", rest=""):
    """A convolution that copies the image to 1 cell from the corner, and a crop back to its size."""
    fields = f"num_output: 1 kernel_size: {kernel} pad: {kernel // 2 + 1}"
    copy = layer("Convolution", top="wide", rest=f"convolution_param {{ {fields} }}")
    weights = [np.pad([[1]], kernel // 2)[None, None], [0]]
    return load(folder, source, copy, layer(crop, "wide data", rest=rest), blobs={"wide": weights})


@pytest.mark.parametrize(
    ("source", "kernel", "crop", "rest", "row"),
    [
        (OLD_INPUT, 1, "Crop", "", [3, 4]),
        (OLD_INPUT, 1, "Crop", "crop_param { axis: 2 }", [0, 0]),
        (OLD_INPUT, 3, "AutoCrop", "", [3, 4]),
        (data(1, 1, 1, 2), 3, "Crop", "", [0, 0]),
    ],
    ids=["hed pads to crop", "only bvlc has crop_param", "rcf", "only bvlc has Input"],
)
def test_a_crop_aligns_where_its_fork_does(source, kernel, crop, rest, row, tmp_path):
    assert run(padded(tmp_path, source, kernel, crop, rest), [[[[3, 4]]]]) == {"out": [[[row]]]}


@pytest.mark.parametrize(("advice", "row"), [("offset: 0", [0, 0]), ("offset: [1, 1]", [3, 4])])
def test_a_crop_that_either_fork_could_have_needs_its_offsets(advice, row, tmp_path):
    with pytest.raises(ConvchainError) as refusal:
        padded(tmp_path, OLD_INPUT, 3)
    assert (block := f"crop_param {{ {advice} }}") in str(refusal.value)
    assert run(padded(tmp_path, OLD_INPUT, 3, rest=block), [[[[3, 4]]]]) == {"out": [[[row]]]}
