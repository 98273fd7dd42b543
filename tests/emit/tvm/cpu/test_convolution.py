"""Every way to run a convolution, on seeded ragged shapes, against the reference."""

import random
from dataclasses import replace

import numpy as np
import pytest

from convchain.emit.tvm.cpu import costs
from convchain.emit.tvm.cpu.blocks import Blocking
from convchain.emit.tvm.cpu.dispatch import problem_of
from convchain.emit.tvm.cpu.prepare import planned, prepared
from convchain.emit.tvm.cpu.winograd import Winograd
from convchain.ir import Window, ops
from convchain.ir.build import concat
from convchain.ir.dims import symbol
from tests.emit.samples import assert_same
from tests.emit.tvm.cpu.support import MACHINES, Compiled, seeds
from tests.support import model_of, normal, placeholder

TOLERANCE = 3e-5  # of the largest output; the largest Winograd patches come to 2.2e-5
SIDES = ("depth", "height", "width")


def is_direct(method):
    return isinstance(method, Blocking)


def is_stored(method):
    return isinstance(method, Winograd) and not method.chunk


def is_chunked(method):
    return isinstance(method, Winograd) and method.chunk


def is_in_two_phases(method):
    return isinstance(method, Winograd) and method.shares_inputs


def is_any(method):
    return True


# What a layer may be like, and which methods to force on it.
VARIANTS = {
    "pointwise": ({"kernels": [1], "pads": 0}, is_direct),
    "direct": ({"kernels": [1, 2, 3, 5], "strides": [1, 2, 3], "dilations": [1, 2]}, is_direct),
    "one channel": ({"channels": [1], "kernels": [1, 3]}, is_direct),
    "first layer": ({"channels": [3, 4], "kernels": [3, 7], "strides": [1, 2]}, is_direct),
    "one axis": ({"rank": 1, "strides": [1, 2]}, is_direct),
    "three axes": ({"rank": 3, "strides": [1, 2], "longest": 6}, is_direct),
    "pooled": ({"pooled": True, "channels": [3, 9]}, is_direct),
    "winograd": ({}, is_stored),
    "winograd in chunks": ({"channels": [32, 48, 27]}, is_chunked),
    "winograd in two phases": ({"channels": [32, 20]}, is_in_two_phases),
    "winograd with stride": ({"strides": [2, 2, 1], "kernels": [2, 3, 3, 5]}, is_stored),
    "winograd with stride in chunks": ({"strides": [2], "channels": [32]}, is_chunked),
    "winograd of other kernels": ({"kernels": [2, 4, 5, 7]}, lambda method: not is_direct(method)),
    "winograd pooled": ({"pooled": True}, lambda method: not is_direct(method)),
    "groups": ({"groups": [2, 3], "channels": [2, 8, 17], "kernels": [1, 3]}, is_any),
}


def random_window(rng, rank=2, kernels=(3,), strides=(1,), dilations=(1,), pads=2):
    picks = [tuple(rng.choice(choices) for _ in range(rank)) for choices in (kernels, strides, dilations)]
    return Window(*picks, tuple((rng.randint(0, pads), rng.randint(0, pads)) for _ in range(rank)))


def random_shape(rng, channels, window, longest=30):
    sides = (span + stride + rng.randint(0, longest) for span, stride in zip(window.spans, window.strides, strict=True))
    return rng.randint(1, 3), channels, *sides


def model_around(layer, shape, is_dynamic):
    """The layer gets a residual and an activation to fuse, and writes into a concatenation."""
    sizes = dict(zip(("batch", *SIDES[5 - len(shape) :]), (shape[0], *shape[2:]), strict=True)) if is_dynamic else {}
    batch, *sides = map(symbol, sizes) if is_dynamic else (shape[0], *shape[2:])
    x = placeholder(batch, shape[1], *sides)
    y = ops.LeakyRelu(0.1)(layer(x))
    other = ops.Sigmoid()(ops.ReduceMean((1,))(x)) if y.shape[2:] == x.shape[2:] else 0.5
    y = y + other
    return model_of([x], [ops.MaxPool(Window.square(1, rank=x.rank - 2))(concat([y, y * 2], 1))], sizes)


def check(model, machine, method, shapes, rng):
    compiled = Compiled(model, machine, method)
    for shape in shapes:
        inputs = {"x": normal(*shape)}
        for threads in (1, rng.choice([2, 3, 5])):
            assert_same(compiled(inputs, threads), model.run(inputs), TOLERANCE)


@seeds(3)
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_method_matches_the_reference(variant, seed):
    rng, machine = random.Random(f"{variant} {seed}"), [*MACHINES.values()][seed % len(MACHINES)]
    traits, wanted = dict(VARIANTS[variant][0]), VARIANTS[variant][1]
    channels, groups = rng.choice(traits.pop("channels", [5, 16, 19, 40])), rng.choice(traits.pop("groups", [1]))
    pooled, longest = traits.pop("pooled", False), traits.pop("longest", 30)
    window, filters = random_window(rng, **traits), rng.choice([2, 7, 16, 33, 70]) * groups
    conv = ops.Conv(normal(filters, channels, *window.kernel), normal(filters), window, groups)
    pool = ops.MaxPool(Window.square(2, stride=2)) if pooled else lambda y: y

    is_dynamic = rng.random() < 0.35
    shapes = [random_shape(rng, channels * groups, window, longest) for _ in range(1 + 2 * is_dynamic)]
    model = model_around(lambda x: pool(conv(x)), shapes[0], is_dynamic)
    steps = planned(prepared(model.graph, machine), machine).steps
    (problem,) = filter(None, (problem_of(step, model.metadata.default_sizes, exact=False) for step in steps))
    assert np.prod(problem.pool) == (4 if pooled else 1)
    method = rng.choice([*filter(wanted, costs.methods(problem, replace(machine, cores=8)))])
    check(model, machine, method, shapes, rng)


@seeds(6)
@pytest.mark.parametrize("kind", ["depthwise", "maximum", "mean", "mean with padding"])
def test_sliding_windows_match_the_reference(kind, seed):
    rng, machine = random.Random(f"{kind} {seed}"), [*MACHINES.values()][seed % len(MACHINES)]
    rank, channels = rng.choice([1, 2, 2, 2, 3]), rng.choice([2, 3, 8, 21, 48])
    kernels = [3, 4, 5] + [9, 19] * (rank < 3)
    window = random_window(rng, rank, kernels, strides=[1, 1, 2, 3], dilations=[1, 1, 2])
    layer = {
        "depthwise": ops.Conv(normal(channels, 1, *window.kernel), normal(channels), window, channels),
        "maximum": ops.MaxPool(window),
        "mean": ops.AvgPool(window),
        "mean with padding": ops.AvgPool(window, counts_padding=True),
    }[kind]
    is_dynamic = seed % 2
    shapes = [random_shape(rng, channels, window, 90 // rank**2) for _ in range(1 + 2 * is_dynamic)]
    check(model_around(layer, shapes[0], is_dynamic), machine, None, shapes, rng)


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_dynamic_size_may_be_shorter_than_a_tile(kernel):
    conv = ops.Conv(normal(20, 3, kernel, kernel), normal(20), Window.square(kernel, pad=kernel // 2))
    shapes = [(1, 3, 3, 200), (2, 3, 1, 1), (1, 3, 2, 2), (1, 3, 2, 15)]
    check(model_around(conv, shapes[0], is_dynamic=True), MACHINES["avx512"], None, shapes, random.Random(0))


def test_the_largest_patches_err_by_little():
    x, window = placeholder(1, 256, 24, 24), Window.square(3, pad=1)
    model = model_of([x], [ops.Conv(normal(64, 256, 3, 3) / 48, np.zeros(64, "f4"), window)(x)])
    machine, inputs = MACHINES["avx2"], {"x": normal(*x.shape, seed=1)}
    (problem,) = filter(None, (problem_of(step, {}, False) for step in planned(model.graph, machine).steps))
    largest = max(filter(is_stored, costs.methods(problem, machine)), key=lambda m: m.down.outputs + m.across.outputs)
    assert_same(Compiled(model, machine, largest)(inputs), model.run(inputs), TOLERANCE)
