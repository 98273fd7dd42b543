"""What exporters compute from shapes, at sizes other than the one that the import saw."""

import numpy as np
import onnx
import pytest

from convchain import ConvchainError
from tests.importers.onnx.files import assert_like_onnxruntime, built, loaded
from tests.support import ROUTES, normal, opened

CONSTANTS = {
    **{name: [value] for value, name in enumerate(["zero", "one", "two", "three", "four", "five"])},
    "rest": [-1],
    "zeros": [0, 0],
    "half": 0.5,
    "none": 0,
    "unit": 1,
}
EXTENTS = "s = Shape(x) n = Slice(s, zero, one) nc = Slice(s, zero, two) hw = Slice(s, two, four) "
BODIES = {
    "view": "t = Concat<axis = 0>(n, rest, two) y = Reshape(x, t)",
    "interpolate": """f = Cast<to = 1>(hw) m = Mul(f, half) l = Floor(m) i = Cast<to = 7>(l) t = Concat<axis = 0>(nc, i)
        y = Resize<mode = "linear">(x, , , t)""",
    "pad to a multiple": """r = Mod(hw, four) d = Sub(four, r) p = Mod(d, four) a = Div(p, two) b = Sub(p, a)
        t = Concat<axis = 0>(zeros, a, zeros, b) y = Pad<mode = "reflect">(x, t)""",
    "same padding": """f = Cast<to = 1>(hw) m = Mul(f, half) c = Ceil(m) i = Cast<to = 7>(c) e = Mul(i, two)
        d = Sub(e, hw) p = Clip(d, none) t = Concat<axis = 0>(zeros, zeros, zeros, p) y = Pad(x, t)""",
    "crop to even": "r = Mod(hw, two) p = Neg(r) t = Concat<axis = 0>(zeros, p, zeros, zeros) y = Pad(x, t)",
    "grid": "w = Gather(hw, unit) r = Range(none, w, unit) f = Cast<to = 1>(r) y = Add(x, f)",
    "centre crop": "a = Div(hw, four) b = Sub(hw, a) c = Concat<axis = 0>(two, three) y = Slice(x, a, b, c)",
    "best cells": """f = Flatten(x) v, i = TopK(f, five) q = Div(i, three) r = Mod(i, three) t = Concat<axis = 1>(q, r)
        y = Cast<to = 1>(t)""",
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", BODIES)
def test_one_import_serves_every_size(name, route, tmp_path):
    proto = built(EXTENTS + BODIES[name], ("n", 2, "h", "w"), **CONSTANTS)
    runner = opened(loaded(proto, tmp_path), route, tmp_path, verify=False)
    for shape in [(1, 2, 8, 12), (3, 2, 9, 7), (2, 2, 6, 11)]:
        assert_like_onnxruntime(runner, proto, {"x": normal(*shape)})


@pytest.mark.parametrize("name", BODIES)
def test_fixing_the_size_removes_the_arithmetic(name, tmp_path):
    proto = built(EXTENTS + BODIES[name], ("n", 2, "h", "w"), **CONSTANTS)
    path = loaded(proto, tmp_path, batch=2, size=(7, 9)).to_onnx(tmp_path / "fixed.onnx")
    assert not {"Shape", "Range"} & {node.op_type for node in onnx.load(path).graph.node}


def test_padding_without_a_bound_needs_a_fixed_size(tmp_path):
    body = EXTENTS + "t = Concat<axis = 0>(zeros, hw, zeros, hw) y = Pad(x, t)"
    with pytest.raises(ConvchainError, match="--size"):
        loaded(built(body, (1, 2, "h", "w"), **CONSTANTS), tmp_path)


def test_a_batch_that_was_written_into_a_shape_follows_the_option(tmp_path):
    model = loaded(built("y = Reshape(x, t)", (1, 2, 3, 4), t=[1, 24]), tmp_path, batch="dynamic")
    x = normal(5, 2, 3, 4)
    np.testing.assert_array_equal(model.run({"x": x})["y"], x.reshape(5, 24))


def test_size_means_height_and_width_with_channels_last(tmp_path):
    model = loaded(built("y = Relu(x)", (1, "h", "w", 3)), tmp_path, size=(20, 10))
    assert model.inputs["x"].shape == (1, 10, 20, 3)


def test_assignment_to_a_slice(tmp_path):
    indices = np.stack(np.meshgrid([0], range(3), [1, 2], indexing="ij"), -1)
    body = "u = Slice(x, zero, two, two) e = Exp(u) y = ScatterND(x, indices, e)"
    proto = built(body, (1, 3, 5), indices=indices, **CONSTANTS)
    assert_like_onnxruntime(loaded(proto, tmp_path), proto, {"x": normal(1, 3, 5)})


def test_the_arange_of_old_pytorch(tmp_path):
    body = "o = ConstantOfShape<value = float[1] {1}>(five) i = NonZero(o) f = Cast<to = 1>(i) y = Add(x, f)"
    proto = built(body, (2, 5), 9, **CONSTANTS)
    assert_like_onnxruntime(loaded(proto, tmp_path), proto, {"x": normal(2, 5)})
