"""Window and index arithmetic against onnxruntime, with fixed and with dynamic extents."""

import random

import pytest

from convchain import ConvchainError
from tests.importers.onnx.files import assert_like_onnxruntime, built, loaded
from tests.importers.onnx.random_nodes import MAKERS
from tests.support import normal, opened

COUNT = 30
FAIR_REFUSALS = ("dynamic extent", "divide the last window differently")


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("make", MAKERS)
def test_agrees_with_onnxruntime(make, is_dynamic, tmp_path):
    compared = 0
    for seed in range(COUNT):
        rng = random.Random(seed)
        size = [rng.randint(9, 13) for _ in range(rng.randint(1, 3))]
        proto = make(rng, [2, 2, *("abc"[: len(size)] if is_dynamic else size)])
        rank = len(proto.graph.input[0].type.tensor_type.shape.dim)
        try:
            model = loaded(proto, tmp_path)
        except ConvchainError as error:
            assert any(cause in str(error) for cause in FAIR_REFUSALS), seed
            continue
        if model.original:
            inputs = {"x": normal(*[2, 2, *size, 5][:rank])}
            assert_like_onnxruntime(model, proto, inputs)
            assert_like_onnxruntime(
                opened(model, "onnx", tmp_path, opset=rng.choice([11, 20]), verify=False), proto, inputs
            )
            compared += 1
    assert compared >= COUNT * 2 // 3


@pytest.mark.parametrize(
    ("node", "extent"),
    [
        ('y = MaxPool<kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER">(x)', 6),
        ('y = ConvTranspose<strides = [3], auto_pad = "SAME_UPPER">(x, w)', 18),
    ],
)
def test_the_standard_wins_where_onnxruntime_departs_from_it(node, extent, tmp_path):
    model = loaded(built(node, [1, 2, 6], w=normal(2, 2, 1)), tmp_path)
    assert opened(model, "onnx", tmp_path).run({"x": normal(1, 2, 6)})["y"].shape == (1, 2, extent)
    assert "onnxruntime departs" in str(model.notes[0])
