"""Each malformed file must compute what onnxruntime computes for its well-formed twin, and say what was wrong."""

import numpy as np
import pytest

from convchain import ConvchainError
from tests.importers.onnx.files import assert_like_onnxruntime, built, loaded
from tests.support import normal, opened

SHAPE = (1, 3, 4, 6)
CONSTANTS = {
    "scales": [1.0, 1.0, 2.0, 3.0],
    "scales_2d": [[1.0, 1.0, 2.0, 3.0]],
    "scales_4d": [[[[1.0]]], [[[1.0]]], [[[2.0]]], [[[3.0]]]],
    "sizes": [1, 3, 8, 18],
    "sizes_2d": [[1, 3, 8, 18]],
    "float_sizes": [1.0, 3.0, 8.0, 18.0],
    "none": np.zeros(0, "f4"),
    "zero": [0],
    "one": [1],
    "two": [2],
    "low": -0.5,
    "high": 0.5,
    "pads": [0, 0, 1, 2, 0, 0, 2, 1],
    "flat": [1, -1],
    "w": normal(2, 3, 3, 3),
    "fc": normal(5, 72),
    "fc_4d": normal(5, 72).reshape(1, 1, 5, 72),
    "c": np.abs(normal(3)),
    "c_3d": np.abs(normal(3)).reshape(3, 1, 1),
    "c_4d": np.abs(normal(3)).reshape(1, 3, 1, 1),
}
UPSAMPLED = (9, "y = Upsample(x, scales)")
RESIZED = (13, "y = Resize(x, , , sizes)")
NORMALISED = (9, "y = BatchNormalization(x, c, c, c, c)")
# The opset and the body of a malformed file, its twin, and words of the note.
REPAIRS = [
    (9, "y = Upsample(x, scales_4d)", UPSAMPLED, "read as a vector"),
    (7, "y = Upsample(x, scales)", UPSAMPLED, "opset 9"),
    (9, "y = Resize(x, scales_2d)", UPSAMPLED, "no such operator"),
    (17, "y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)", UPSAMPLED, "no such operator"),
    (9, "y = Upsample<height_scale = 2.0, width_scale = 3.0>(x)", UPSAMPLED, "height_scale"),
    (13, 'y = Resize<mode = "linear">(x, scales)', (10, 'y = Resize<mode = "linear">(x, scales)'), "two inputs"),
    (10, "y = Resize(x, none, none, sizes)", RESIZED, "4 inputs"),
    (13, "y = Resize(x, , , sizes_2d)", RESIZED, "read as a vector"),
    (13, "y = Resize(x, , , float_sizes)", RESIZED, "read as integers"),
    (13, "y = Resize(x, , scales, sizes)", RESIZED, "both scales and sizes"),
    (13, "y = Clip<min = -0.5, max = 0.5>(x)", (13, "y = Clip(x, low, high)"), "no attribute"),
    (9, "y = Clip(x, low, high)", (13, "y = Clip(x, low, high)"), "3 inputs"),
    (11, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1]>(x)", (11, "y = Pad(x, pads)"), "no attribute pads"),
    (11, "y = Slice<starts = [0], ends = [2], axes = [1]>(x)", (11, "y = Slice(x, zero, two, one)"), "opset 9"),
    (9, "y = Reshape<shape = [1, -1]>(x)", (9, "y = Flatten(x)"), "no attribute shape"),
    (13, "y = Squeeze<axes = [0]>(x)", (13, "y = Squeeze(x, zero)"), "no attribute axes"),
    (11, "y = Unsqueeze(x, one)", (13, "y = Unsqueeze(x, one)"), "opset 13"),
    (18, "y = ReduceMean<axes = [1]>(x)", (18, "y = ReduceMean(x, one)"), "no attribute axes"),
    (13, "a, y = Split<axis = 1, split = [1, 2]>(x)", (11, "a, y = Split<axis = 1, split = [1, 2]>(x)"), "split"),
    (11, "y = HardSwish(x)", (14, "y = HardSwish(x)"), "opset 14"),
    (9, "y = Mul<broadcast = 1, axis = 1>(x, c)", (9, "y = Mul(x, c_3d)"), "opset 6"),
    (9, "y = PRelu(x, c)", (9, "y = PRelu(x, c_3d)"), "per channel"),
    (9, "y = BatchNormalization(x, c_4d, c_4d, c_4d, c_4d)", NORMALISED, "read as a vector"),
    (9, "y = BatchNormalization<is_test = 1, spatial = 1>(x, c, c, c, c)", NORMALISED, "is_test"),
    (9, "y = Conv<pads = [1, 2]>(x, w)", (9, "y = Conv<pads = [1, 2, 1, 2]>(x, w)"), "both sides"),
    (9, 'y = Conv<pads = [1,1,1,1], auto_pad = "SAME_LOWER">(x, w)', (9, "y = Conv<pads = [1,1,1,1]>(x, w)"), "both"),
    (9, "y = Gemm<transB = 1>(x, fc_4d)", (11, "f = Flatten(x) y = Gemm<transB = 1>(f, fc)"), "not a matrix"),
    (9, "y = Tanh(t) t = Relu(x)", (9, "t = Relu(x) y = Tanh(t)"), "sorted"),
    (9, "x = Relu(x) y = Tanh(x) y = Add(x, y)", (9, "r = Relu(x) t = Tanh(r) y = Add(r, t)"), "overwrites"),
]


@pytest.mark.parametrize(("opset", "body", "twin", "words"), REPAIRS, ids=[f"{row[0]} {row[1]}" for row in REPAIRS])
def test_repair(opset, body, twin, words, tmp_path):
    model = loaded(built(body, SHAPE, opset, **CONSTANTS), tmp_path)
    assert words in " ".join(map(str, model.notes))
    sound = built(twin[1], SHAPE, twin[0], **CONSTANTS)
    assert_like_onnxruntime(opened(model, "onnx", tmp_path), sound, {"x": normal(*SHAPE)})
    assert not loaded(sound, tmp_path).notes


def test_one_clear_prelu_settles_those_that_fit_both_ways(tmp_path):
    def network(slopes):
        body = f"a = PRelu(x, {slopes}) b = MaxPool<kernel_shape = [2, 2]>(a) y = PRelu(b, {slopes})"
        return built(body, (1, 3, 3, 3), 9, **CONSTANTS)

    assert_like_onnxruntime(loaded(network("c"), tmp_path), network("c_3d"), {"x": normal(1, 3, 3, 3)})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('y = Conv<pads = [2, 2, 0, 0], auto_pad = "SAME_UPPER">(x, w)', "pads contradict its auto_pad"),
        ("y = Upsample<scales = [1.0, 1.0, 2.0, 2.0]>(x, scales)", "but its input says"),
        ("y = Resize(x, , float_sizes, sizes)", "scales contradict its sizes"),
        ("y = Conv<kernel_shape = [1, 1]>(x, w)", "do not fit its kernel_shape"),
        ("y = Conv<stride = [2, 2]>(x, w)", "Did you mean strides"),
        ("y = Relu(x) y = Tanh(x)", "both write 'y'"),
        ("y = Add(t, u) t = Relu(x) u = Tanh(t) t = Abs(u)", "order of the nodes is ambiguous"),
        ("y = Add(x, lost)", "gives the tensor 'lost'"),
    ],
)
def test_a_file_without_one_meaning_is_refused(body, words, tmp_path):
    with pytest.raises(ConvchainError, match=words):
        loaded(built(body, SHAPE, **CONSTANTS), tmp_path)


def test_a_missing_opset_is_refused_where_it_matters(tmp_path):
    proto = built("y = Softmax<axis = 1>(x)", SHAPE)
    del proto.opset_import[:]
    with pytest.raises(ConvchainError, match="does not say its opset"):
        loaded(proto, tmp_path)


def test_all_unsupported_nodes_are_listed_at_once(tmp_path):
    with pytest.raises(ConvchainError) as refusal:
        loaded(built("r = Relu(x) a = Det(r) b = Relu(a) c = vendor.Magic(b) y = Atan(c)", SHAPE), tmp_path)
    assert all(name in str(refusal.value) for name in ("Det", "vendor.Magic", "Atan", "--outputs"))


def test_outputs_cut_off_what_is_unsupported(tmp_path):
    model = loaded(built("a = Relu(x) y = Det(a)", SHAPE), tmp_path, outputs=["a"])
    assert_like_onnxruntime(model, built("y = Relu(x)", SHAPE), {"x": normal(*SHAPE)})
