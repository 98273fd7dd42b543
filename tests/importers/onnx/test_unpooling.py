"""MaxPool's indices, and what reads them."""

import numpy as np
import pytest

from convchain import ConvchainError
from tests.importers.onnx.files import assert_like_onnxruntime, built, loaded
from tests.support import normal, opened

PAIRS = "kernel_shape=[2, 2], strides=[2, 2]"
# PyTorch's indices count within each plane. It adds `planes` to them again to unpool.
PYTORCH = f"""p, flat = MaxPool<{PAIRS}>(x)
    same, all = MaxPool<kernel_shape=[1, 1]>(x)
    starts = Slice(all, zeros, ones, axes)
    within = Sub(flat, starts)
    again = Add(within, planes)
    places = Reshape(again, column)
    values = Reshape(p, vector)
    y = ScatterND(blank, places, values)"""


def with_ties(*shape):
    return {"x": np.round(normal(*shape))}


def as_pytorch_writes(planes):
    numbers = {"zeros": [0, 0], "ones": [1, 1], "axes": [2, 3], "column": [-1, 1], "vector": [-1]}
    return built(PYTORCH, (2, 3, 4, 6), planes=planes.reshape(2, 3, 1, 1), blank=np.zeros(144, "f4"), **numbers)


@pytest.mark.parametrize(
    ("window", "size"),
    [
        (PAIRS, (5, 7)),
        ("kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]", (7, 5)),
        ("kernel_shape=[2], dilations=[2]", (7,)),
        ("kernel_shape=[2, 1, 2], strides=[1, 2, 2]", (3, 4, 5)),
    ],
)
def test_unpooling_to_the_size_that_was_pooled(window, size, tmp_path):
    kernel = window.partition(", dilations")[0]
    body = f"p, i = MaxPool<{window}>(x) q = Neg(p) s = Shape(x) y = MaxUnpool<{kernel}>(q, i, s)"
    proto = built(body, ("n", 3, *(f"side{axis}" for axis in range(len(size)))), outputs="y i")
    assert_like_onnxruntime(opened(loaded(proto, tmp_path), "onnx", tmp_path), proto, with_ties(2, 3, *size))


def test_pytorch_unpools_with_a_scatter(tmp_path):
    proto = as_pytorch_writes(np.arange(6) * 24)
    assert_like_onnxruntime(loaded(proto, tmp_path), proto, with_ties(2, 3, 4, 6))
    with pytest.raises(ConvchainError, match="those that a MaxPool gave"):
        loaded(as_pytorch_writes(np.arange(6)[::-1] * 24), tmp_path)


def test_an_odd_size_needs_its_output_shape(tmp_path):
    body = f"p, i = MaxPool<{PAIRS}>(x) y = MaxUnpool<{PAIRS}>(p, i)"
    with pytest.raises(ConvchainError, match=r"indices are for \[1, 2, 5, 4\]"):
        loaded(built(body, (1, 2, 5, 4)), tmp_path)
    with pytest.raises(ConvchainError, match="cannot take"):
        loaded(built(body, (1, 2, "h", "w")), tmp_path).run(with_ties(1, 2, 5, 4))


@pytest.mark.parametrize(
    ("batch", "first", "message"), [(1, -1, "must be from 0 to 7"), (1, 8, "must be from 0 to 7"), ("n", 0, "--batch")]
)
def test_constant_indices_must_name_cells_of_the_result(batch, first, message, tmp_path):
    with pytest.raises(ConvchainError, match=message):
        loaded(built(f"y = MaxUnpool<{PAIRS}>(x, i)", (batch, 1, 1, 2), i=[[[[first, 2]]]]), tmp_path)


@pytest.mark.parametrize("order", [0, 1])
def test_a_window_that_is_masked_out_names_its_first_cell(order, tmp_path):
    body = f"p, i = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], storage_order={order}>(x)"
    proto, x = built(body, (1, 2, 5, 6), outputs="i"), normal(1, 2, 5, 6)
    x[..., :4] = -np.inf
    assert_like_onnxruntime(loaded(proto, tmp_path), proto, {"x": x})
