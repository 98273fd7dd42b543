"""External data, limits and damage."""

import random

import numpy as np
import onnx
import pytest

import convchain
from convchain import ConvchainError
from tests.importers.onnx.files import built, loaded
from tests.support import MODELS, allocating_little, normal

WEIGHT = normal(4)


def with_external_weight(location, **entries):
    proto = built("y = Mul(x, w)", [4])
    tensor = proto.graph.initializer.add(name="w", dims=[4], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return proto


@pytest.fixture
def folder(tmp_path):
    """The model's folder, with weights in it and beside it."""
    (tmp_path / "model/data").mkdir(parents=True)
    (tmp_path / "model/data/w.bin").write_bytes(bytes(8) + WEIGHT.tobytes())
    WEIGHT.tofile(tmp_path / "outside.bin")
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "outside.bin")
    return tmp_path / "model"


@pytest.mark.parametrize("location", ["data/w.bin", "data\\w.bin"])
def test_external_data_in_a_subfolder(location, folder):
    model = loaded(with_external_weight(location, offset=8), folder)
    np.testing.assert_array_equal(model.run({"x": np.ones(4, "f4")})["y"], WEIGHT)
    assert folder / "data/w.bin" in model.files


@pytest.mark.parametrize("location", ["../outside.bin", "data/../../outside.bin", "link.bin", "{}/outside.bin"])
def test_external_data_stays_inside_the_folder(location, folder):
    with pytest.raises(ConvchainError, match="outside the model's folder"):
        loaded(with_external_weight(location.format(folder.parent)), folder)


@pytest.mark.parametrize(
    ("entries", "words"),
    [({"offset": 12}, "truncated"), ({"offset": -4}, "damaged"), ({"offset": "x"}, "damaged"), ({"length": 8}, "fit")],
)
def test_external_data_must_be_where_it_is_said_to_be(entries, words, folder):
    with pytest.raises(ConvchainError, match=words):
        loaded(with_external_weight("data/w.bin", **entries), folder)


@pytest.mark.parametrize(
    "body",
    [
        "c = ConstantOfShape(huge) y = Add(x, c)",
        "c = Expand(one, huge) y = Add(x, c)",
        "c = Tile(one, huge) y = Add(x, c)",
        "y = Range(zero, far, unit)",
        "a = ConstantOfShape(column) b = Transpose(a) y = Add(a, b)",
        "a = ConstantOfShape(column) b = Transpose(a) y = MatMul(a, b)",
        "y = Pad(one, pads)",
        "y = Resize(x, , , huge)",
    ],
)
def test_huge_tensors_are_refused_before_they_are_made(body, tmp_path):
    sizes = {"huge": [10**6] * 2, "column": [10**5, 1], "pads": [10**5] * 4, "zero": 0, "unit": 1, "far": 10**12}
    proto = built(body, (1, 1), one=[[1.0]], **sizes)
    with allocating_little(), pytest.raises(ConvchainError, match="limit"):
        loaded(proto, tmp_path)


def test_diverged_weights_are_named(tmp_path):
    with pytest.raises(ConvchainError, match="training diverged"):
        loaded(built("y = Conv(x, w)", (1, 1, 3), w=[[[np.nan]]]), tmp_path)


@pytest.mark.parametrize("options", [{}, {"outputs": "x,x_out"}])
def test_an_output_named_like_an_input_takes_the_place_of_no_other(tmp_path, options):
    assert list(loaded(built("y = Relu(x)", [2], outputs="x y"), tmp_path).outputs) == ["x_out", "y"]
    with pytest.raises(ConvchainError, match="x_out is taken"):
        loaded(built("x_out = Relu(x)", [2], outputs="x x_out"), tmp_path, **options)


def test_thousands_of_unsorted_nodes_need_no_recursion(tmp_path):
    body = " ".join(f"t{index + 1} = Tanh(t{index})" for index in reversed(range(3000)))
    assert len(loaded(built(body, {"t0": [2]}, outputs="t3000"), tmp_path).graph.nodes) == 3001


def test_damaged_bytes_give_a_model_or_a_refusal(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "damaged.onnx", 0
    sources = sorted(MODELS.glob("onnx/*/model.onnx"))
    for source in sources * 10:
        data = bytearray(source.read_bytes())
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            convchain.load(path)
        except ConvchainError:
            refused += 1
    assert 0 < refused < 10 * len(sources)
