"""Kernels with 8-bit products, against the NumPy model of their arithmetic, and that model against fp32."""

import random

import numpy as np
import pytest

from convchain.emit.tvm.cpu import costs, quantising
from convchain.ir import Window, ops
from convchain.ir.dims import symbol
from convchain.quantization.winograd import Int8Winograd
from tests.emit.tvm.cpu.integers import EXTENSIONS, integer_methods, machine_with, only_problem
from tests.emit.tvm.cpu.support import Compiled, seeds
from tests.support import model_of, normal, placeholder

each_extension = pytest.mark.parametrize("extension", EXTENSIONS)


@seeds(1)
@each_extension
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_kernels_do_the_integer_arithmetic(kernel, stride, extension, seed):
    rng, machine = random.Random(f"{kernel} {stride} {extension} {seed}"), machine_with(extension)
    channels, filters, groups = rng.choice([7, 19, 32, 40, 64, 130]), rng.choice([17, 33]), rng.choice([1, 1, 2])
    window = Window.square(kernel, stride, kernel // 2)
    conv = ops.Conv(normal(groups * filters, channels, kernel, kernel), normal(groups * filters), window, groups)
    x = placeholder(symbol("batch"), groups * channels, symbol("height"), symbol("width"))
    model = model_of([x], [conv(x)], {"batch": 1, "height": 19, "width": 23})
    patch = rng.choice(costs.int8_patches(only_problem(model, machine), machine))
    compiled = Compiled(model, machine, rng.choice(integer_methods(model, machine, patch)))
    for shape in [(1, x.shape[1], 19, 23), (3, x.shape[1], 2, 5)]:
        inputs = {"x": normal(*shape)}
        (got,), exact = compiled(inputs, 1), model.run(inputs)["y0"]
        want = Int8Winograd.of(conv, patch, machine.byte_dot).evaluate(inputs["x"])
        assert np.linalg.norm(want - exact) < 0.06 * np.linalg.norm(exact)
        # Only the few values that float32 rounds the other way may differ.
        assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want - exact)
        np.testing.assert_array_equal(compiled(inputs, 3)[0], got)
        np.testing.assert_array_equal(compiled({"x": inputs["x"][-1:]})[0], got[-1:])


@each_extension
def test_no_input_saturates_a_sum_or_breaks_a_scale(extension):
    """Equal magnitudes make every integer the largest, in the most channels that a layer may have."""
    channels, machine = quantising.MOST_INT8_CHANNELS, machine_with(extension)
    weight = np.stack([np.ones(channels), np.sign(normal(channels)), np.arange(channels) == 5, np.zeros(channels)])
    pixels = np.concatenate([weight * scale for scale in (1, -1, 1e-25, 1e30)] + [np.zeros((1, channels))]).astype("f4")
    pixels[-1, 77] = np.nan
    x = placeholder(1, channels, 1, len(pixels))
    model = model_of([x], [ops.Conv(weight.astype("f4")[..., None, None], np.zeros(4, "f4"), Window.square(1))(x)])
    method = integer_methods(model, machine, (1, 1))[0]
    (got,) = Compiled(model, machine, method)({"x": pixels.T[None, :, None].copy()})
    np.testing.assert_allclose(got[0, :, 0, :-1], weight @ pixels[:-1].T, rtol=0.01)
    assert np.isnan(got[0, :, 0, -1]).all()


def test_a_layer_whose_sums_could_overflow_is_not_offered_int8():
    x, machine = placeholder(1, quantising.MOST_INT8_CHANNELS + 1, 1, 1), machine_with("avxvnni")
    model = model_of([x], [ops.Conv(normal(4, x.shape[1], 1, 1), normal(4), Window.square(1))(x)])
    assert costs.int8_patches(only_problem(model, machine), machine) == []
