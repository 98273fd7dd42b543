"""Window and index arithmetic against onnxruntime, with fixed and with dynamic extents."""

import itertools
import random

import pytest

from convchain import ConvchainError
from tests.importers.onnx.files import built, loaded, sizes_taken
from tests.importers.onnx.random_nodes import MAKERS, shape_arithmetic
from tests.support import IS_LONG, normal, opened

COUNT, COMPILED = (500, 40) if IS_LONG else (30, 2)
TINY = [1, 2, 3, 4, 5, 7]
FAIR_REFUSALS = ("dynamic extent", "divide the last window differently", "empty", "no size")


def imported(proto, folder):
    """The model, unless it is fairly refused or onnxruntime is no judge of it."""
    try:
        model = loaded(proto, folder)
    except ConvchainError as error:
        assert any(cause in str(error) for cause in FAIR_REFUSALS)
        return None
    return model if model.original else None


def input_shape(proto, size):
    return [2, 2, *size, 5][: len(proto.graph.input[0].type.tensor_type.shape.dim)]


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("make", MAKERS)
def test_agrees_with_onnxruntime(make, is_dynamic, tmp_path):
    compared = 0
    for seed in range(COUNT):
        rng = random.Random(seed)
        size = [rng.randint(9, 13) for _ in range(rng.randint(1, 3))]
        proto = make(rng, [2, 2, *("abc"[: len(size)] if is_dynamic else size)])
        if model := imported(proto, tmp_path):
            shapes = [input_shape(proto, size)]
            shapes += [input_shape(proto, rng.choices(TINY, k=len(size))) for _ in range(4 * is_dynamic)]
            file = opened(model, "onnx", tmp_path, opset=rng.choice([11, 20]), verify=False)
            compared += bool(sizes_taken(proto, model, shapes, [file]))
    assert compared >= (COUNT // 3 if make is shape_arithmetic else COUNT * 2 // 3)


@pytest.mark.parametrize("make", MAKERS)
def test_compiled_modules_agree_at_tiny_sizes(make, tmp_path):
    compared = 0
    for seed in range(COMPILED):
        rng = random.Random(seed)
        proto = make(rng, [2, 2, "a", "b"])
        if model := imported(proto, tmp_path):
            shapes = [input_shape(proto, size) for size in [(13, 11), *itertools.product(TINY, repeat=2)]]
            compared += len(sizes_taken(proto, model, shapes, [opened(model, "tvm", tmp_path, verify=False)]))
    assert compared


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
