"""Gradients, and the choice of layers and scales that follows from them."""

import numpy as np
import pytest

from convchain import ConvchainError
from convchain.ir import Window, ops
from convchain.quantization.choice import choose
from convchain.quantization.gradients import gradient
from convchain.quantization.layers import with_int8_weights
from convchain.quantization.scales import measure_ranges, roundings
from convchain.system.progress import silent
from tests.quantization.nets import conv, forked
from tests.support import graph_of, normal, placeholder

X = normal(2, 4, 7, 6)
RAGGED = Window((3, 2), (2, 3), (1, 2), ((1, 0), (2, 1)))
BATCHES = [{"x": normal(1, 3, 12, 12, seed=seed)} for seed in range(8)]


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (ops.Conv(normal(6, 2, 3, 2), normal(6), RAGGED, 2), [X]),
        (ops.Dense(normal(3, 5), normal(3)), [normal(2, 5)]),
        (ops.MaxPool(RAGGED), [X]),
        (ops.AvgPool(Window.square(2, 2), True), [X]),
        (ops.ReduceMean((2, 3)), [X]),
        (ops.Mish(), [X]),
        (ops.Mul(), [X, normal(4, 1, 1)]),
        (ops.Concat(1), [X, X]),
        (ops.Upsample((2, 3)), [X]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_gradient_predicts_a_small_change(op, inputs):
    *others, x = inputs = [x.astype("f8") for x in inputs]
    y, change = op.evaluate(*inputs), normal(*x.shape, seed=1) * 1e-6
    dy = normal(*y.shape, seed=2)
    expected = ((op.evaluate(*others, x + change) - y) * dy).sum()
    assert (gradient(op, len(others), inputs, y, dy) * change).sum() == pytest.approx(expected, rel=0.02)


def test_an_op_without_a_rule_passes_on_the_strength():
    op, x = ops.Pad(((0, 0), (0, 0), (1, 1), (1, 1)), 0), X.astype("f8")
    y = op.evaluate(x)
    np.testing.assert_allclose(np.abs(gradient(op, 0, [x], y, np.full_like(y, 3))), 3)


@pytest.mark.parametrize("activation", [ops.LeakyRelu(0.1), ops.LeakyRelu(0), ops.Mish(), ops.Clip(0, 2)], ids=repr)
def test_the_expected_error_is_the_real_one(activation, samples, tmp_path):
    model, file = forked(activation), samples(x=normal(32, 3, 12, 12))
    found = model.save(tmp_path / "m.onnx", precision="int8", calibrate=file, min_snr=0).calibration
    assert found.int8_layers == 8
    assert found.snr == pytest.approx(choose(model.graph, BATCHES, 0, None, silent).expected_snr, abs=3)


def test_the_sensitive_layer_stays_in_fp32():
    """One of its channels is huge and unread, which leaves the others a single step."""
    x = placeholder(1, 3, 12, 12)
    spiky = conv("spiky", conv("before", x), gains=np.array([300] + [1] * 15, "f4"))
    graph = graph_of([x], [conv("last", conv("after", ops.Slice(1, 1, 15, 1)(spiky)))])
    layers = {snr: choose(graph, BATCHES, snr, None, silent).quantization.layers for snr in (0, 24)}
    assert "spiky/Conv.1" not in layers[24] and "before/Conv.1" in layers[24]
    with pytest.raises(ConvchainError, match=r"Give a --min-snr below (\d+)") as refusal:
        choose(graph, BATCHES, 90, None, silent)
    advised = int(str(refusal.value).split("below ")[1].split(",")[0])
    assert choose(graph, BATCHES, advised - 1, None, silent).quantization.layers


def test_scales_are_symmetric_unless_that_costs_much():
    x = y = placeholder(1, 3, 12, 12)
    for name in "abcd":
        y = ops.LeakyRelu(0)(conv(name, y))
    graph = graph_of([x], [conv("last", y, size=1)])
    assert choose(graph, BATCHES, 0, None, silent).quantization.is_symmetric
    reach = choose(graph, BATCHES, 0, False, silent).expected_snr - 0.01  # all layers, but only with unsigned ranges
    free, forced = (choose(graph, BATCHES, reach, symmetric, silent) for symmetric in (None, True))
    assert forced.quantization.is_symmetric and not free.quantization.is_symmetric
    assert free.share_of_work > forced.share_of_work + 0.1


def test_dull_inputs_and_a_freak_break_no_scale():
    def scales(batches):
        graph = forked().graph
        return np.array([x.scale for x in roundings(graph, measure_ranges(graph, batches, silent), True).values()])

    usual, x = scales(BATCHES), BATCHES[0]["x"]
    np.testing.assert_allclose(scales([{"x": x * 0}, {"x": x / 100}] * 4 + BATCHES), usual)
    assert (scales([*BATCHES, {"x": x * 1000}]) <= 4.001 * usual).all()


def test_no_sum_can_overflow():
    """Dead filters, as batch norm leaves them, have tiny weights beside their bias."""
    weight = normal(3, 8) * np.array([[1], [1e-12], [0]], "f4")
    op = with_int8_weights(ops.Dense(weight, np.array([0, 5, -5], "f4")), input_scale=1e-3)
    assert np.abs(op.bias / (op.weight_scale * 1e-3)).max() <= 2**30 * 1.001
    np.testing.assert_allclose(op.bias, [0, 5, -5], rtol=1e-6)
    assert 2 * 255 * int(np.abs(op.weight_levels).max()) < 2**15
