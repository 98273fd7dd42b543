"""Graphs that reach every emitter, for the round trip and for real Caffe."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np

from convchain import Model
from convchain.artifact.metadata import Metadata
from convchain.ir import Graph, Origin, Window, at, constant, ops
from convchain.ir.build import concat, flatten, narrow, reshape, step, take, transpose
from tests.emit import samples
from tests.support import normal, placeholder


def expressible(build):
    """A sample that all emitters share, without the outputs that Caffe must refuse."""
    inputs, outputs = build()

    def is_refused(node):
        match node.op:
            case ops.Pow():
                return not isinstance(node.inputs[1].op, ops.Constant)
            case ops.Concat():
                return any(map(is_refused, node.inputs))
        return node.dtype != "float32" or isinstance(node.op, ops.Erf | ops.Floor | ops.Round | ops.GridSample)

    return inputs, [y for y in outputs if not is_refused(y)]


def every_window(make):
    """All paddings of small windows, on an odd and an even extent, alone and beside a padded axis."""
    x = placeholder(1, 2, 5, 6)
    outputs = []
    for kernel, stride in itertools.product((1, 2, 3, 4), (1, 2, 3)):
        for pads in itertools.product(range(kernel), repeat=2):
            outputs.append(make(Window((kernel,) * 2, (stride,) * 2, (1, 1), (pads, pads)))(x))
        outputs.append(make(Window((kernel, 3), (stride, 2), (1, 1), ((0, 0), (1, 1))))(x))
    outputs.append(make(Window((7, 9), (2, 4), (1, 1), ((0, 2), (1, 5))))(x))  # larger than the input
    return [x], outputs


def convolution(window):
    return ops.Conv(normal(3, 2, *window.kernel), normal(3), window)


def transposes():
    x, flat = placeholder(2, 3, 4, 5), placeholder(3, 1, 2, 1, 4, name="flat")
    orders = itertools.permutations(range(4))
    return [x, flat], [*(transpose(x, *order) for order in orders), transpose(flat, 3, 4, 1, 0, 2)]


def broadcasts():
    x = placeholder(2, 3, 4, 5)
    shapes = [(2, 3, 1, 1), (2, 1, 4, 5), (3, 1, 5), (5,), (1,), (), (2, 1, 1, 1)]
    operands = [placeholder(*shape, name=f"x{index}") for index, shape in enumerate(shapes)]
    others = [*operands, *(constant(normal(*shape)) for shape in shapes)]
    outputs = [y for other in others for y in (x * other, other + x, other - x, ops.Min()(other, x))]
    return [x, *operands], [*outputs, operands[0] * operands[1], operands[3] + normal(3, 1), x * normal(5) + normal(5)]


def five_axes():
    """Some of Caffe's layers abort on more than four."""
    x = placeholder(2, 3, 2, 4, 3)
    return [x], [
        *(op(x) for op in (ops.LeakyRelu(0.1), ops.Elu(), ops.Mish(), ops.Clip(-1, 1), ops.Softmax(2))),
        ops.PRelu()(x, normal(3, 1, 1, 1)),
        ops.Pad(((0, 0), (1, 0), (0, 0), (0, 2), (1, 1)), 2)(x),
        ops.Cast("float32")(ops.TopK(3, 2)(x)),
        x * ops.ReduceMax((1, 3))(x),
    ]


def gathers():
    x, long = placeholder(2, 12, 30, 20), placeholder(2, 1500, name="long")
    scattered = np.random.default_rng(0).integers(12, size=15)
    return [x, long], [
        *(take(x, axis, scattered) for axis in (1, 2, 3)),
        take(long, 1, scattered * 100),
        narrow(narrow(x, 2, 1, 15, 2), 3, 0, 7, 3),
        narrow(long, 1, 4, 1, 5),
        ops.GridSample()(x, normal(2, 3, 4, 2)),
        ops.Resize((45, 11), "cubic", "half_pixel")(x),
        ops.Resize((700,), "linear", "asymmetric")(reshape(long, 1, 2, 1500)),
        ops.MatMul()(normal(4, 30), x),
    ]


def choices():
    x, y = placeholder(2, 6, 5), placeholder(6, 1, name="y")
    ties = step(x, 0.3, 2, 0)
    return [x, y], [
        step(x, 0, 1, -1),
        step(x, -0.5, 3, 7),
        ops.Where()(ops.Greater()(y, 0), 2, np.zeros((6, 5))),
        ops.Where()(ops.Equal()(ties, 2), x, y),
        ops.Where()(constant(normal(5) > 0, "bool"), x, y),
        ops.Cast("float32")(ops.Greater()(y, x)),
        *(ops.Cast("float32")(ops.TopK(axis, k)(ties)) for axis, k in ((1, 1), (2, 3))),
        ops.Pow()(2, x),
    ]


def wiring():
    """Where working in place, or giving a blob an output's name, would change another result."""
    x, unread = placeholder(2, 4, 3, 3), placeholder(3, name="unread")
    shared, viewed, last = ops.Tanh()(x), ops.Sigmoid()(x) - 0.5, ops.Abs()(x) * 2
    halves = [narrow(shared, 1, start, 2) for start in (2, 0)]
    return [x, unread], [
        ops.LeakyRelu()(x),
        ops.LeakyRelu()(shared),
        shared,
        ops.LeakyRelu()(flatten(viewed)),
        viewed * 3,
        last,
        last,
        x,
        *halves,
        narrow(shared, 1, 1, 2),
        concat(halves, 1),
        constant(normal(2, 2)),
        ops.ReduceSum((0, 1, 2, 3))(x * x),
    ]


GRAPHS = {
    **{name: partial(expressible, build) for name, build in samples.SAMPLES.items() if name not in ("nms", "regions")},
    "max_windows": partial(every_window, ops.MaxPool),
    "average_windows": partial(every_window, ops.AvgPool),
    "padded_average_windows": partial(every_window, partial(ops.AvgPool, counts_padding=True)),
    "convolution_windows": partial(every_window, convolution),
    **{build.__name__: build for build in (transposes, broadcasts, five_axes, gathers, choices, wiring)},
}

AWKWARD_NAMES = [
    'a" } layer { name: "b',
    "two\nlines\r",
    "back\\slash\\042",
    "# no comment",
    "größe 卷积",
    "\0\x7f\u2028",
]


def awkwardly_named():
    """A model whose inputs, layers and outputs all have names that could break out of a string."""
    inputs = {name: placeholder(1, 2, 3, 3, name=name) for name in AWKWARD_NAMES}
    outputs = {}
    for name, x in inputs.items():
        with at(Origin(f"{name} layer")):
            outputs[f"{name} out"] = ops.Tanh()(convolution(Window.square(2))(x))
    graph = Graph(inputs, outputs)
    metadata = Metadata("test", sources={AWKWARD_NAMES[1]: ""}, names=tuple(AWKWARD_NAMES)).describing(graph)
    return Model(graph, metadata, [Path("graph")]), {name: normal(1, 2, 3, 3) for name in inputs}
