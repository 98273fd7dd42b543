"""If, Loop and sequences, in the forms that PyTorch writes for scripted code."""

import numpy as np
import pytest

from convchain import ConvchainError
from tests.importers.onnx.files import assert_like_onnxruntime, built, loaded
from tests.support import normal, opened

NUMBERS = {"zero": 0, "one": 1, "two": 2, "yes": True, "half": 0.5, "w": normal(4, 4, seed=1)}
LENGTH = "shape = Shape(x) length = Gather(shape, one)"
IS_BRIGHT = "mean = ReduceMean(x) c = Greater(mean, half)"
STEPS = f"""{LENGTH}
    first = Gather<axis=1>(x, zero)
    none = SequenceEmpty<dtype=1>()
    last, all, rows = Loop(length, yes, first, none)
    <body = pass (int64 i, bool go, h, list) => (go_on, h2, list2, row) {{
        row = Gather<axis=1>(x, i)
        rest = Mod(i, two)
        is_even = Equal(rest, zero)
        h2 = If(is_even) <
            then_branch = even () => (a) {{ product = MatMul(h, w) a = Add(product, row) }},
            else_branch = odd () => (b) {{ b = Tanh(h) }}>
        list2 = SequenceInsert(list, h2)
        go_on = Identity(go)
    }}>
    y = ConcatFromSequence<axis=1, new_axis=1>(all)"""
HALVING = """y = Loop("", yes, x) <body = pass (int64 i, bool go, v) => (go_on, smaller) {
        smaller = MaxPool<kernel_shape=[2], strides=[2]>(v)
        size = Size(smaller)
        go_on = Greater(size, two)
    }>"""


def branching(condition, otherwise="Tanh"):
    return f"""{condition} y = If(c) <then_branch = a () => (p) {{ p = Relu(x) }},
        else_branch = b () => (q) {{ q = {otherwise}(x) }}>"""


def test_a_loop_over_a_fixed_axis_leaves_the_batch_dynamic(tmp_path):
    proto = built(STEPS, ("batch", 5, 4), outputs="y last rows", **NUMBERS)
    assert_like_onnxruntime(opened(loaded(proto, tmp_path), "onnx", tmp_path), proto, {"x": normal(3, 5, 4)})


def test_a_loop_over_a_dynamic_axis_asks_for_its_size(tmp_path):
    proto = built(STEPS, (2, "steps", 4), **NUMBERS)
    with pytest.raises(ConvchainError, match=r"trip count depends on a dynamic extent.*--input-shape x=2,steps,4"):
        loaded(proto, tmp_path)
    assert_like_onnxruntime(loaded(proto, tmp_path, input_shapes={"x": (2, 3, 4)}), proto, {"x": normal(2, 3, 4)})


def test_a_while_loop_may_change_the_shape(tmp_path):
    proto = built(HALVING, (1, 1, 19), **NUMBERS)
    assert_like_onnxruntime(loaded(proto, tmp_path), proto, {"x": normal(1, 1, 19)})


def test_a_branch_that_no_size_takes_is_not_read(tmp_path):
    proto = built(branching(f"{LENGTH} c = Greater(length, zero)", "Acos"), (2, "steps"), **NUMBERS)
    assert_like_onnxruntime(loaded(proto, tmp_path), proto, {"x": normal(2, 3)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (branching(IS_BRIGHT), "condition is computed from the data.*--outputs c"),
        (f"{IS_BRIGHT} {HALVING.replace('yes', 'c')}", "condition is computed from the data.*--outputs c"),
        (branching("c = Not(yes)", "Acos"), r"\(If\): in its node 'q' \(Acos\): the operator Acos"),
        ("y = SequenceConstruct(x, x)", "its output 'y' is a sequence"),
        ("s = SequenceConstruct(x) y = Relu(s)", "must be a tensor"),
        ('y = Loop("", "", x) <body = pass (int64 i, bool go, v) => (go, v) { }>', "exceed the limit of 100,000 nodes"),
    ],
)
def test_refusals(body, message, tmp_path):
    with pytest.raises(ConvchainError, match=message):
        loaded(built(body, (2, 3), **NUMBERS), tmp_path)


def test_splitting_into_a_sequence(tmp_path):
    body = """rows = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(rows, back)
        pairs = SplitToSequence<axis=1>(x, two)
        more = SequenceInsert(pairs, x, one) z = ConcatFromSequence<axis=1>(more)"""
    proto = built(body, (2, 5), outputs="y z", back=np.array(-2), **NUMBERS)
    assert_like_onnxruntime(loaded(proto, tmp_path), proto, {"x": normal(2, 5)})
