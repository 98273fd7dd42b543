"""Each op's meaning on values small enough to work out by hand, and its shape rule."""

import re

import numpy as np
import pytest

from convchain import ConvchainError
from convchain.ir import Origin, ShapeError, Window, at, constant, ops
from convchain.ir.build import floor_divide
from convchain.ir.dims import symbol
from tests.emit.samples import SAMPLES, sample
from tests.support import model_of, normal, placeholder

ROW = [[[1, 2, 3, 4]]]
KERNEL, BIAS = np.float32([[[1, 10]]]), np.float32([0.5])
PADDED = Window((2,), (2,), (1,), ((1, 1),))
DILATED = Window((2,), (1,), (2,), ((0, 0),))


def value_of(node):
    return model_of([], [node]).run({})["y0"]


@pytest.mark.parametrize(
    ("op", "x", "want"),
    [
        (ops.Conv(KERNEL, BIAS, PADDED), ROW, [[[10.5, 32.5, 4.5]]]),
        (ops.Conv(KERNEL, BIAS, DILATED), ROW, [[[31.5, 42.5]]]),
        (ops.ConvTranspose(KERNEL, BIAS, PADDED), [[[1, 2]]], [[[10.5, 2.5]]]),
        (ops.ConvTranspose(KERNEL, BIAS, DILATED), [[[1, 2]]], [[[1.5, 2.5, 10.5, 20.5]]]),
        (ops.Dense(KERNEL[0], BIAS), [[1, 2], [3, 4]], [[21.5], [43.5]]),
        (ops.MaxPool(PADDED), -np.array(ROW), [[[-1, -2, -4]]]),
        (ops.AvgPool(PADDED), ROW, [[[1, 2.5, 4]]]),
        (ops.AvgPool(PADDED, counts_padding=True), ROW, [[[0.5, 2.5, 2]]]),
        (ops.Lrn(3, 3.0, 1.0, 1.0), [[[[1]], [[2]], [[3]]]], [[[[1 / 6]], [[2 / 15]], [[3 / 14]]]]),
        (ops.Softmax(1), [[1000, 1000, -1000]], [[0.5, 0.5, 0]]),
        (ops.ReduceMean((0,)), [[1, 2], [3, 6]], [[2, 4]]),
        (ops.Softplus(), [-200, 0, 200], [0, np.log(2), 200]),
        (ops.Mish(), [-200, 1, 200], [0, 0.8650984, 200]),
        (ops.Sigmoid(), [-200, 0, 200], [0, 0.5, 1]),
        (ops.Elu(2.0), [-200, 200], [-2, 200]),
        (ops.LeakyRelu(3.0), [-1, 2], [-3, 2]),
        (ops.Cast("int64"), [-1.7, 1.7], [-1, 1]),
        (ops.Slice(2, 3, 2, -2), ROW, [[[4, 2]]]),
        (ops.Pad(((1, 2),), 7.0), [1], [7, 1, 7, 7]),
        (ops.Upsample((2,)), [[[1, 2]]], [[[1, 1, 2, 2]]]),
        (ops.Resize((4,), "linear", "half_pixel"), [[[0, 4]]], [[[0, 1, 3, 4]]]),
        (ops.Resize((4,), "linear", "asymmetric"), [[[0, 4]]], [[[0, 2, 4, 4]]]),
        (ops.Resize((4,), "linear", "align_corners"), [[[0, 3]]], [[[0, 1, 2, 3]]]),
        (ops.SpaceToDepth(2), np.arange(8).reshape(1, 2, 2, 2), np.reshape([0, 4, 1, 5, 2, 6, 3, 7], (1, 8, 1, 1))),
        (ops.DepthToSpace(2), np.arange(8).reshape(1, 8, 1, 1), [[[[0, 2], [4, 6]], [[1, 3], [5, 7]]]]),
        (ops.DepthToSpace(2, True), np.arange(8).reshape(1, 8, 1, 1), np.arange(8).reshape(1, 2, 2, 2)),
        (ops.TopK(0, 3), [1, 5, 1, 5], [1, 3, 0]),
        (ops.Round(), [-1.5, -0.5, 0.5, 1.5, 2.5, 2.6], [-2, 0, 0, 2, 2, 3]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_meaning(op, x, want):
    node = op(constant(x))
    assert node.shape == np.shape(want)
    np.testing.assert_allclose(value_of(node), want, atol=1e-6)


@pytest.mark.parametrize("name", SAMPLES)
def test_values_have_the_inferred_types_and_inputs_are_left_alone(name):
    model, inputs = sample(SAMPLES[name])
    values = {node: inputs[name] for name, node in model.graph.inputs.items()}
    for node in model.graph.nodes:
        if node not in values:
            values[node] = np.array(node.op.evaluate(*(values[x] for x in node.inputs)), node.dtype)
        values[node].flags.writeable = False
        assert values[node].shape == node.shape


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x: x + placeholder(5), "4 is not 5"),
        (lambda x: x + placeholder(4, dtype="int64"), "one data type"),
        (ops.Reshape((5, 5)), "24 is not 25"),
        (ops.Transpose((0, 0, 1)), "no order"),
        (ops.Slice(2, 1, 3, 2), "no cells 1 to 5"),
        (ops.Softmax(3), "no axis 3"),
        (ops.TopK(1, 4), "fewer than 4"),
        (ops.Conv(KERNEL, BIAS, PADDED), "for 1 input channels"),
        (ops.MaxPool(Window.square(5, rank=1)), "would be empty"),
        (ops.MaxPool(Window.square(2, pad=2, rank=1)), r"\[\(2, 2\)\] is so wide .* span \[2\] on float32\[2, 3, 4\]"),
        (ops.Upsample((1 << 40,)), "exceeds the limit"),
        (lambda x: ops.PRelu()(x, normal(5, 1, 1, 1)), "cannot take"),
        (lambda x: Window.square(10**9, 10**9, pad=10**9 - 1), "exceeds the limit"),
        (lambda x: ops.Lrn(2**31 - 1, 1, 1, 1)(placeholder(1, 1, 1, 1)), "exceeds the limit"),
        (lambda x: Window.square(3, stride=0), r"stride \[0, 0\] .* at least 1"),
        (lambda x: Window.square(3, pad=-1, rank=1), r"\[\(-1, -1\)\] must not be negative"),
        (ops.Conv(KERNEL, BIAS, Window.square(3, rank=1)), r"\[1, 1, 2\] do not fit the kernel size \[3\]"),
    ],
)
def test_a_node_that_does_not_fit_cannot_be_made(make, words):
    with pytest.raises(ShapeError, match=words):
        make(placeholder(2, 3, 4))


BYTES = placeholder(1, 1, 4, dtype="int8")
FLAGS = placeholder(1, 1, 4, dtype="bool")
REALS = placeholder(1, 1, 4)


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        (ops.Conv(KERNEL.astype("i1"), BIAS.astype("i1"), PADDED), [BYTES], "floating-point values, not int8[1, 1, 4]"),
        (ops.ConvTranspose(KERNEL.astype("i1"), BIAS.astype("i1"), PADDED), [BYTES], "floating-point values, not int8"),
        (ops.Dense(KERNEL[0].astype("i1"), BIAS.astype("i1")), [placeholder(1, 2, dtype="int8")], "floating-point"),
        (ops.MaxPool(PADDED), [BYTES], "floating-point values, not int8"),
        (ops.Div(), [REALS, BYTES], "floating-point values as input 2, not int8"),
        (ops.Add(), [FLAGS, FLAGS], "numbers as input 1, not bool"),
        (ops.Where(), [REALS, REALS, REALS], "booleans as input 1, not float32"),
        (ops.Where(), [FLAGS, REALS, FLAGS], "numbers as input 3, not bool"),
        (ops.GatherElements(2), [REALS, BYTES], "int64 indices as input 2, not int8"),
        (ops.Nms(1, 0.5), [placeholder(1, 1, 4, dtype="float16"), placeholder(1, 1)], "float32 values as input 1"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_op_refuses_data_types_that_it_does_not_declare(op, inputs, message):
    with pytest.raises(ShapeError, match=re.escape(f"{type(op).__name__} takes {message}")):
        op(*inputs)


@pytest.mark.parametrize("x", [BYTES, FLAGS, REALS], ids=lambda x: x.dtype)
def test_any_data_type_can_be_moved(x):
    moved = ops.Gather(0)(ops.Concat(0)(x, ops.Transpose((1, 0, 2))(x)), constant([1], "int64"))
    assert moved.type == x.type


def test_a_shape_error_names_its_place():
    with pytest.raises(ConvchainError, match="cfg, line 7, layer conv_1: "), at(Origin("conv_1", "net.cfg", 7)):
        ops.Softmax(3)(placeholder(2))


def test_sizes_that_do_not_line_up_are_refused_at_run_time():
    x = placeholder(1, 1, symbol("width"))
    model = model_of([x], [x + ops.Upsample((4,))(ops.MaxPool(Window.square(4, 4, rank=1))(x))])
    assert model.run({"x": normal(1, 1, 8)})["y0"].shape == (1, 1, 8)
    with pytest.raises(ConvchainError, match="nearest size that works is width 12"):
        model.run({"x": normal(1, 1, 11)})


def test_a_lone_tap_has_no_dilation():
    assert Window((1, 3), (1, 1), (2, 2), ((0, 0), (0, 0))).dilations == (1, 2)


@pytest.mark.parametrize("divisor", [1, 3, 80, 2**20 - 1])
@pytest.mark.parametrize("bits", [20, 35, 41, 62])
def test_integer_division_is_exact(bits, divisor):
    multiples = np.random.default_rng(0).integers(-(2**bits), 2**bits, 2000) // divisor * divisor
    x = np.concatenate([multiples - 1, multiples, multiples + divisor // 2])
    np.testing.assert_array_equal(value_of(floor_divide(constant(x, "int64"), divisor, bits + 1)), x // divisor)


@pytest.mark.parametrize("power", [None, 0.6])
def test_nms_agrees_with_one_box_at_a_time(power):
    rng, op = np.random.default_rng(0), ops.Nms(3, 0.3, power)
    corner = rng.random((300, 2), np.float32)
    boxes, labels = np.hstack([corner, corner + 0.3]), rng.integers(-1, 3, 300).astype("f4")
    kept = []
    for index in np.flatnonzero(labels >= 0):
        rivals = boxes[[other for other in kept if labels[other] == labels[index]]]
        if not (op.overlap(boxes[index], rivals.T, np.maximum, np.minimum, np.power) > 0.3).any():
            kept.append(index)
    assert 10 < len(kept) < 200
    assert np.flatnonzero(op.evaluate(boxes[None], labels[None])).tolist() == kept


@pytest.mark.parametrize(("power", "want"), [(None, 1 / 3), (1.0, 1 / 3 - 1 / 13)])
def test_overlap(power, want):
    overlap = ops.Nms(1, 0.5, power).overlap((0, 0, 2, 2), (1, 0, 3, 2), max, min, pow)
    assert overlap == pytest.approx(want)
