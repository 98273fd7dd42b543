"""Chains of convolutions in one kernel: against the reference on ragged shapes, and where they are chosen."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from convchain.emit.tvm.cpu import dot_products, fusion
from convchain.emit.tvm.cpu.prepare import planned, prepared
from convchain.ir import Window, ops
from convchain.ir.dims import symbol
from tests.emit.samples import assert_same
from tests.emit.tvm.cpu.support import MACHINES, Compiled, each_machine, seeds
from tests.emit.tvm.cpu.test_convolution import model_around, random_window
from tests.support import model_of, normal, placeholder

POINTWISE = Window.square(1)


def dense(x, filters, window=POINTWISE):
    weight = normal(filters, x.shape[1], *window.kernel) / np.float32((x.shape[1] * window.taps) ** 0.5)
    return ops.Conv(weight, normal(filters), window)(x)


def depthwise(x, window):
    return ops.Conv(normal(x.shape[1], 1, *window.kernel) / 3, normal(x.shape[1]), window, x.shape[1])(x)


def step_names(model, machine):
    steps = planned(prepared(model.graph, machine), machine, model.metadata.default_sizes).steps
    return [step.group.name for step in steps if fusion.convolutions(step.group.stages)]


def gate(x):
    return ops.Sigmoid()(ops.ReduceMean((2, 3))(x) * 30)


def random_stage(rng, role, x):
    if role == "gate":
        return x * gate(x)
    if role == "depthwise":
        window = random_window(rng, kernels=[1, 2, 3, 3, 3, 4], strides=[1, 1, 2, 3], dilations=[1, 1, 2])
        return random_activation(rng, depthwise(x, window))
    window = random_window(rng, kernels=[2, 3], strides=[1, 2], dilations=[1, 2]) if role == "first" else POINTWISE
    return random_activation(rng, dense(x, rng.choice([2, 4, 6, 8, 12, 19, 24, 40]), window))


def random_activation(rng, x):
    slopes = ops.Constant(normal(1, x.shape[1], 1, 1))()
    return rng.choice([ops.Clip(0, 6)(x), ops.LeakyRelu(0.1)(x), ops.PRelu()(x, slopes)])


@seeds(1)
@pytest.mark.parametrize("roles", sorted(fusion._CHAINS), ids=" ".join)
def test_each_chain_matches_the_reference_on_any_number_of_threads(roles, seed, monkeypatch):
    monkeypatch.setattr(fusion, "_chain_wins", mock.Mock(return_value=True))
    rng, number = random.Random(f"{roles} {seed}"), sorted(fusion._CHAINS).index(roles) + seed
    machine, is_dynamic = [*MACHINES.values()][number % len(MACHINES)], number % 2
    if rng.random() < 0.5:  # narrow strips, and weights that do not fit
        machine = replace(machine, l1=64, l2=1024)
    channels = rng.choice([1, 3, 4] if roles[0] == "first" else [3, 4, 8, 13, 32])
    shapes = [(rng.randint(1, 3), channels, rng.randint(17, 30), rng.randint(17, longest)) for longest in (90, 20, 200)]

    def chain(x):
        for role in roles:
            x = random_stage(rng, role, x)
        return x

    model = model_around(chain, shapes[0], is_dynamic)
    assert step_names(model, machine) == ["+".join("Mul" if role == "gate" else "Conv" for role in roles)]
    compiled = Compiled(model, machine)
    for shape in shapes[: 1 + 2 * is_dynamic]:
        inputs = {"x": normal(*shape)}
        results = compiled(inputs, threads=1)
        assert_same(results, model.run(inputs), 1e-5)
        np.testing.assert_array_equal(compiled(inputs, rng.choice([2, 3, 5])), results)


def inverted_residual(x, expanded):
    filtered = ops.Clip(0, 6)(depthwise(ops.Clip(0, 6)(dense(x, expanded)), Window.square(3, pad=1)))
    return dense(filtered, x.shape[1]) + x


def test_a_block_that_is_tuned_for_large_maps_takes_the_smallest():
    x, machine = placeholder(symbol("batch"), 8, symbol("height"), symbol("width")), MACHINES["avx2"]
    model = model_of([x], [inverted_residual(x, 48)], {"batch": 1, "height": 80, "width": 80})
    assert step_names(model, machine) == ["Conv+Conv+Conv"]
    compiled = Compiled(model, machine)
    for shape in [(1, 8, 1, 1), (2, 8, 2, 5), (1, 8, 3, 700)]:
        inputs = {"x": normal(*shape)}
        assert_same(compiled(inputs, threads=5), model.run(inputs), 1e-5)


def test_a_squeeze_excite_scales_the_weights_for_each_photo():
    x, machine = placeholder(3, 32, 50, 41), MACHINES["avx2"]
    model = model_of([x], [dense(gate(x) * x, 8)])
    assert step_names(model, machine) == ["Mul+Conv"]
    inputs = {"x": normal(*x.shape)}
    assert_same(Compiled(model, machine)(inputs), model.run(inputs), 1e-5)


@each_machine
@pytest.mark.parametrize(
    ("channels", "expanded", "side", "cores", "stages"),
    [
        pytest.param(24, 144, 56, 2, [3], id="maps beyond the cache"),
        pytest.param(24, 144, 14, 2, [1, 1, 1], id="maps within it"),
        pytest.param(160, 960, 56, 2, [1, 1, 1], id="weights beyond it"),
        pytest.param(48, 128, 224, 64, [1, 1, 1], id="too few lines for each thread"),
    ],
)
def test_a_block_is_fused_only_where_that_wins(channels, expanded, side, cores, stages, machine):
    x = placeholder(1, channels, side, side)
    names = step_names(model_of([x], [inverted_residual(x, expanded)]), replace(machine, cores=cores))
    assert [name.count("Conv") for name in names] == stages


def test_a_layer_joins_what_follows_it_where_that_saves_more():
    x, machine, window = placeholder(1, 3, 160, 160), MACHINES["avx2"], Window.square(3, pad=1)
    first = ops.Clip(0, 6)(dense(x, 16, window))
    pooled = ops.MaxPool(fusion.FUSED_POOL.window)(dense(first, 16))
    assert step_names(model_of([x], [pooled]), machine) == ["Conv", "Conv+MaxPool"]
    separable = depthwise(dense(depthwise(first, window), 32), window)
    assert step_names(model_of([x], [separable]), machine) == ["Conv+Conv", "Conv+Conv"]


@pytest.mark.parametrize(("channels", "steps"), [(16, 1), (32, 3)])
def test_wide_layers_are_left_to_integer_products(channels, steps):
    x = placeholder(1, channels, 80, 80)
    model, machine = model_of([x], [inverted_residual(x, 96)]), MACHINES["avx2"]
    assert len(step_names(model, machine)) == 1
    assert len(step_names(model, replace(machine, dot=dot_products.fastest({"avx2"}, 8, 16)))) == steps
