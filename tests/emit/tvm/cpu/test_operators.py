"""The ops besides convolution, on each vector width."""

import numpy as np
import pytest

from convchain.ir import Window, ops
from convchain.ir.dims import symbol
from convchain.system import processor
from tests.emit.samples import SAMPLES, assert_same, nms, sample
from tests.emit.tvm.cpu.support import MACHINES, Compiled, each_machine
from tests.support import assert_close, model_of, normal, opened, placeholder


@pytest.mark.parametrize(("number", "name"), [*enumerate(SAMPLES)])
def test_operators_match_the_reference(number, name):
    model, inputs = sample(SAMPLES[name])
    assert_same(Compiled(model, [*MACHINES.values()][number % len(MACHINES)])(inputs, threads=3), model.run(inputs))


@each_machine
def test_nms_by_distance_matches_the_reference(machine):
    model, inputs = sample(lambda: nms(distance_power=0.6))
    assert_same(Compiled(model, machine)(inputs), model.run(inputs))


@each_machine
def test_long_reductions_match_the_reference(machine):
    x = placeholder(3, 77, 131)
    model = model_of([x], [op(axes)(x) for op in (ops.ReduceMean, ops.ReduceMax) for axes in ((1,), (2,), (0, 2))])
    inputs = {"x": normal(*x.shape)}
    assert_same(Compiled(model, machine)(inputs, threads=5), model.run(inputs))


def test_functions_are_right_over_all_floats():
    functions = [ops.Exp, ops.Log, ops.Sigmoid, ops.Tanh, ops.Softplus, ops.Mish, ops.Erf]
    magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 2001), np.linspace(0, 90, 4001)])
    values = np.concatenate([magnitudes, -magnitudes, [np.nan, np.inf]]).astype("f4")
    x = placeholder(len(values))
    results = Compiled(model_of([x], [function()(x) for function in functions]), MACHINES["avx2"])({"x": values})
    with np.errstate(all="ignore"):
        for function, got in zip(functions, results, strict=True):
            want = function().evaluate(values.astype("f8")).astype("f4")
            # Mish holds exp's argument within bounds, which shows only far beyond any activation.
            usual = ~(values < -1e20) if function is ops.Mish else ...
            np.testing.assert_allclose(got[usual], want[usual], rtol=3e-6, atol=1e-12, err_msg=function.__name__)


@pytest.mark.parametrize("length", [1, 17])
def test_arithmetic_on_values_with_known_bounds_compiles(length):
    x, scale = placeholder(length), placeholder(1, name="scale")
    chosen = ops.Where()(ops.Greater()(x, 0), x, 2.0)
    bounded = [
        ops.Range(0, symbol("n"))(),
        chosen,
        ops.Cast("float32")(ops.Greater()(x, 0)),
        ops.Tanh()(x),
        ops.Log()(x * x),
    ]
    model = model_of(
        [x, scale, placeholder(symbol("n"), name="sized")], [y * scale / (scale - 9) for y in bounded], {"n": length}
    )
    inputs = {"x": normal(length), "scale": normal(1), "sized": normal(length)}
    assert_same(Compiled(model, MACHINES["avx2"])(inputs), model.run(inputs))


def test_a_network_of_many_layers_compiles(tmp_path):
    x = y = placeholder(1, 2, 3, 3)
    for _ in range(600):
        y = ops.Conv(np.eye(2, dtype="f4")[::-1, :, None, None], np.ones(2, "f4"), Window.square(1))(y)
    model, inputs = model_of([x], [y]), {"x": normal(*x.shape)}
    assert_close(opened(model, "tvm", tmp_path).run(inputs)["y0"], model.run(inputs)["y0"])


@each_machine
def test_top_k_is_right_however_few_values_stand_out(machine):
    x = placeholder(6, symbol("n"))
    model = model_of([x], [ops.TopK(1, k)(x) for k in (1, 2, 40)], {"n": 100})
    compiled = Compiled(model, machine)
    for length in (40, 41, 333):
        values = np.round(normal(6, length) * 4)
        inputs = {"x": np.maximum(values, np.array([[-99], [0], [4], [7], [values[4].max() - 1], [99]], "f4"))}
        assert_same(compiled(inputs), model.run(inputs), tolerance=0)


@each_machine
@pytest.mark.parametrize("power", [None, 0.6])
def test_nms_is_right_in_a_crowd(machine, power):
    boxes, labels = placeholder(2, 301, 4), placeholder(2, 301, name="labels")
    model = model_of([boxes, labels], [ops.Nms(3, 0.2, power)(boxes, labels)])
    low = normal(2, 301, 2)
    inputs = {
        "x": np.dstack([low, low + np.abs(normal(2, 301, 2, seed=1))]),
        "labels": normal(2, 301).round().clip(-1, 2),
    }
    assert 100 < model.run(inputs)["y0"].sum() < (inputs["labels"] >= 0).sum() - 20
    assert_same(Compiled(model, machine)(inputs), model.run(inputs), tolerance=0)


@pytest.mark.skipif(processor.architecture() != "x86_64", reason="only there are subnormal numbers slow")
def test_subnormal_weights_count_as_zero_in_the_module_alone(tmp_path):
    x, tiny = placeholder(1, 1, 2, 2), np.full((1, 1, 1, 1), 1e-40, "f4")
    model = model_of([x], [ops.Conv(tiny, np.zeros(1, "f4"), Window.square(1))(x)])
    assert not opened(model, "tvm", tmp_path, verify=False).run({"x": np.ones(x.shape, "f4")})["y0"].any()
    assert (tiny * 2).any()


def test_arithmetic_with_a_constant_zero_follows_ieee():
    x = placeholder(symbol("n"))  # so that the kernel works one number at a time
    model = model_of([x], [x / 0, 0 / x, x * 0, x / (x - x)], {"n": 5})
    inputs = {"x": np.array([0, 2, -2, np.inf, np.nan], "f4")}
    for got, want in zip(Compiled(model, MACHINES["avx2"])(inputs), model.run(inputs).values(), strict=True):
        np.testing.assert_array_equal(got, want)
