"""Layers whose name is BVLC's, though another fork trained them."""

import numpy as np
import pytest

from convchain import ConvchainError
from tests.importers.caffe.nets import data, layer, load, run
from tests.support import normal, opened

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
        ("filler { value: 1 }", [[2, 4], [8, 32], [2]], STANDARDISED),
        ("filler { value: 1 } bias_filler { }", [[2, 4], [8, 32], [2], SCALE, BIAS], AFFINE),
        ("use_weight_bias: true bias_term: false", [[2, 4], [8, 32], [2], SCALE], [4, 3]),
    ],
    ids=[
        *("bvlc", "factor 0", "untrained", "0.16 plain", "0.15", "0.15 in four axes", "0.16", "0.16 ignores the flag"),
        *("intel", "intel with its Scale merged", "intel without bias"),
    ],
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


def resized(folder, type, fields, x, **options):
    block = {"Upsample": "upsample_param", "DeephiResize": "deephi_resize_param"}[type]
    model = load(folder, data(*x.shape), layer(type, rest=f"{block} {{ {fields} }}"), **options)
    return model.run({"data": x})["out"][0, 0]


@pytest.mark.parametrize(("mode", "flag"), [("", "INTER_NEAREST"), ("resize_type: BILINEAR", "INTER_LINEAR")])
@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ("scale_h: 2 scale_w: 3", (42, 12)),
        ("scale_h: 0.5 scale_w: 1.6", (22, 3)),
        ("new_height: 34 new_width: 46", (46, 34)),
    ],
)
def test_xilinx_resizes_as_opencv_does(mode, flag, fields, size, tmp_path):
    cv2, x = pytest.importorskip("cv2"), normal(1, 1, 6, 14)
    got = resized(tmp_path, "DeephiResize", f"{fields} {mode}", x)
    np.testing.assert_allclose(got, cv2.resize(x[0, 0], size, interpolation=getattr(cv2, flag)), atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("stride: 2 scale: 1", [[0, 0, 3, 3]] * 2),
        ("stride_h: 1 stride_w: 3", [[0, 0, 0, 3, 3, 3]]),
        ("height_scale: 3 width_scale: 2 mode: NEAREST", [[0, 0, 3, 3]] * 3),
        ("height_scale: 3 width_scale: 2", [[0, 1, 2, 3]] * 3),
        ("height: 2 width: 5 mode: NEAREST", [[0, 0, 0, 3, 3]] * 2),
    ],
)
def test_each_forks_upsample(fields, expected, tmp_path):
    np.testing.assert_allclose(resized(tmp_path, "Upsample", fields, np.float32([[[[0, 3]]]])), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("type", "fields", "words"),
    [
        ("Upsample", "stride: 2 scale: 2", "some read scale as the size"),
        ("Upsample", "scale: 2 mode: NEAREST", "unknown field scale"),
        ("Upsample", "height: 5 width: 5 mode: NEAREST", "cannot be dynamic"),
        ("DeephiResize", "scale_h: 2 scale_w: 2 use_dpu: true", "8-bit integers"),
        ("DeephiResize", "scale_h: 2 scale_w: 2 new_height: 5", "needs new_width"),
        ("DeephiResize", "scale_h: 1.5 scale_w: 2 resize_type: BILINEAR", "cannot be dynamic"),
    ],
)
def test_resizes_that_are_refused(type, fields, words, tmp_path):
    with pytest.raises(ConvchainError, match=words):
        resized(tmp_path, type, fields, normal(1, 1, 2, 2), size="dynamic")


@pytest.mark.parametrize(
    ("type", "fields"), [("Interp", "interp_param { use_blob_size: true }"), ("Upsample", "upsample_param { mode: 1 }")]
)
def test_a_second_bottom_gives_the_size(type, fields, tmp_path):
    wide = layer("Tile", top="wide", rest="tile_param { axis: 3 tiles: 2 }")
    model = load(tmp_path, data(1, 1, 1, 2), wide, layer(type, "data wide", rest=fields))
    np.testing.assert_allclose(np.ravel(run(model, [[[[0, 3]]]])["out"]), [0, 1, 2, 3], atol=1e-6)


def test_selu(tmp_path):
    dropout = layer("SeLuDropout", "a", rest="selu_dropout_param { dropout_ratio: 0.1 }")
    got = run(load(tmp_path, data(2), layer("SeLu", top="a"), dropout), [-np.log(2), 2])["out"]
    np.testing.assert_allclose(got, [-0.5 * 1.6732632 * 1.050701, 2 * 1.050701], rtol=1e-6)


@pytest.mark.parametrize(
    ("net", "own", "noted"),
    [
        ("default_forward_type: FLOAT16 global_grad_scale: 80", "forward_type: FLOAT", "asks for fp16"),
        ('engine: "MKL2017" multinode { }', "quantization_param { bw_layer_in: 8 }", "asks for Intel's int8"),
        ("default_forward_type: FLOAT default_backward_type: FLOAT16", 'engine: "MKLDNN"', None),
    ],
)
def test_a_vendors_settings_change_no_result(net, own, noted, tmp_path):
    model = load(tmp_path, net, data(2), layer("ReLU", rest=own))
    assert run(model, [-1, 2049]) == {"out": [0, 2049]}
    assert [noted in str(note) for note in model.notes] == [True] * bool(noted)


def test_intels_fused_activation_is_not_passed_over(tmp_path):
    fused = layer("Convolution", rest="convolution_param { num_output: 1 kernel_size: 1 relu: true }")
    with pytest.raises(ConvchainError, match="unknown field relu"):
        load(tmp_path, data(1, 1, 1, 1), fused, random_weights=True)


def test_a_zoom_multiplies_the_size_only_if_the_net_needs_that(tmp_path):
    front = data(1, 1, 1, 2), layer("Interp", top="up", rest="interp_param { zoom_factor: 2 }")
    assert run(load(tmp_path, *front), [[[[0, 3]]]]) == {"up": [[[[0, 1.5, 3]]]]}
    skip = layer("Upsample", top="skip", rest="upsample_param { scale: 2 }")
    model = load(tmp_path, *front, skip, layer("Eltwise", "up skip"))
    np.testing.assert_allclose(run(model, [[[[0, 3]]]])["out"], [[[[0, 1, 5, 6]] * 2]], atol=1e-6)
    assert "read as OpenVINO's" in str(model.notes[0])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("", [[1, 1, 0, -1, -1], [0, 1, -1, -1, -1]]),
        ("blank_index: 0 ctc_merge_repeated: false", [[1, 1, 2, 1, -1], [1, 1, -1, -1, -1]]),
    ],
)
def test_greedy_decoding(fields, expected, tmp_path):
    decoder = layer("CTCGreedyDecoder", "data continues", rest=f"ctc_decoder_param {{ {fields} }}")
    model = load(tmp_path, data(5, 2, 3), data(5, 2, name="continues"), decoder)
    best, continues = np.transpose([[1, 1, 2, 1, 0], [0, 1, 1, 0, 1]]), np.float32([[0, 1, 1, 1, 1], [1, 1, 1, 0, 1]]).T
    outputs = opened(model, "onnx", tmp_path).run({"data": np.eye(3, dtype="f4")[best], "continues": continues})
    assert outputs["out"][..., 0, 0].tolist() == expected
