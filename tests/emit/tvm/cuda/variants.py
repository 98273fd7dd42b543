"""Graphs that together reach every kind of kernel, on shapes that fill no tile."""

import itertools
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np

from convchain.emit.tvm.cuda import conv, dispatch, tiles
from convchain.emit.tvm.cuda.winograd import Winograd
from convchain.ir import ops
from convchain.ir.dims import symbol
from convchain.ir.window import Window
from tests.emit.tvm.cuda.harness import Built
from tests.support import IS_LONG, graph_of, normal, placeholder

TILE_STEP = 1 if IS_LONG else 3  # the short run takes every third tile


def convolution(x, filters, window, groups=1):
    weight = normal(filters, x.shape[1] // groups, *window.kernel, seed=filters)
    return ops.Conv(weight / np.float32(weight[0].size ** 0.5), normal(filters), window, groups)(x)


def built_with(choices, graph, *arguments):
    """Each of `choices` takes a layer and the context, and gives the kernels of the next convolution."""
    choices = iter(choices)
    with mock.patch.object(dispatch, "_convolution", lambda layer, context, exact: next(choices)(layer, context)):
        built = Built(graph, *arguments)
    assert next(choices, None) is None
    return built


@cache
def tiles_of(arch, unit, channels, step=1):
    """A layer for each tile that fits the GPU. 64 channels fill iterations, 40 do not, and 5 load one by one."""
    gpu, precision = tiles.Gpu.typical(arch), "fp16" if unit in ("mma", "wgmma") else "fp32"
    dtype, x = {"fp32": "float32", "fp16": "float16"}[precision], placeholder(2, channels, 7, 10)
    window = Window.square(3, pad=1) if channels > 8 else Window((4, 5), (1, 1), (1, 1), ((1, 2), (2, 2)))
    run = 1 if channels % 2 else 16 // np.dtype(dtype).itemsize
    product = tiles.Product(1, 1, 1, channels * window.taps, dtype, run)
    choices, outputs = [], []
    for number, shape in list(enumerate(tiles.shapes(tiles.Unit(unit), dtype)))[::step]:
        shape = replace(shape, splits=2 if number % 4 == 3 and shape.depth < product.depth else 1)
        if fitting := list(tiles.fitted(shape, product, gpu)):
            tile = fitting[number % len(fitting)]
            choices.append(lambda layer, context, tile=tile: conv.kernels(layer, tile))
            y = convolution(x, tile.columns + 3, window)
            outputs.append(ops.LeakyRelu(0.1)(y + normal(*y.shape)))
    return built_with(choices, graph_of([x], outputs), arch, precision)


def on_one_tile(x, y, unit):
    """`y` is a convolution of `x`, for an H100."""
    precision, dtype = ("fp16", "float16") if unit in ("mma", "wgmma") else ("fp32", "float32")
    *_, shape = tiles.shapes(tiles.Unit(unit), dtype)
    return built_with([lambda layer, context: conv.kernels(layer, shape)], graph_of([x], [y]), 90, precision)


@cache
def windows(arch, precision):
    """Strides, dilations, groups, ranks and alignments, on whatever kernels are chosen for them."""
    photo, line, cube = (
        placeholder(2, 3, 9, 11),
        placeholder(1, 6, 19, name="line"),
        placeholder(1, 8, 4, 5, 3, name="cube"),
    )
    x = ops.Mish()(convolution(photo, 64, Window.square(3, 2, 1)))
    odd, uneven = ops.Slice(1, 3, 21)(x), Window((2, 3), (2, 1), (1, 2), ((1, 0), (2, 1)))
    outputs = [
        ops.Sigmoid()(convolution(x, 10, uneven)),
        convolution(x, 70, Window.square(1), groups=2),
        convolution(x, 32, Window.square(3, pad=1), groups=16),
        convolution(ops.Slice(1, 2, 12)(x), 5, Window.square(3)),
        convolution(ops.Slice(2, 4, 5, -1)(x), 64, Window.square(1)) + x,
        convolution(x, 64, uneven, groups=64),
        convolution(odd, 21, Window.square(7, pad=3), groups=21),
        convolution(ops.Concat(1)(ops.MaxPool(Window.square(5, pad=2))(odd), x), 9, Window.square(1)),
        convolution(ops.AvgPool(Window.square(3, 2, 1))(ops.Slice(1, 0, 13)(x)), 2, Window.square(1)),
        ops.AvgPool(Window.square(2, 1, 1), counts_padding=True)(photo),
        convolution(line, 7, Window.square(5, 2, 2, rank=1)),
        convolution(line, 3, Window.square(33, pad=16, rank=1)),
        convolution(cube, 6, Window.square(3, pad=1, rank=3)),
        ops.Dense(normal(5, 1920) / 44, normal(5))(ops.Reshape((2, 1920))(x)),
    ]
    return Built(graph_of([photo, line, cube], outputs), arch, precision)


@cache
def winograd(arch):
    def choice(number):
        def kernels(layer, context):
            option = list(Winograd.options(layer))[number]
            return option.kernels(option.choose(context)[1])

        return kernels

    x = placeholder(symbol("n"), 12, symbol("h"), 11)
    pads = [((1, 1), (1, 1)), ((0, 0), (2, 0)), ((1, 1), (1, 1))]
    ys = [
        convolution(x, filters, replace(Window.square(3), pads=p)) for filters, p in zip((5, 34, 12), pads, strict=True)
    ]
    graph = graph_of([x], [*ys[:2], ops.LeakyRelu(0.1)(ys[2]) + x])
    return built_with(map(choice, range(3)), graph, arch, "fp32", {"n": 2, "h": 7})


@cache
def maps(arch):
    x, y = placeholder(3, 5, 7, 9), placeholder(2, 300, name="y")
    positive = ops.Abs()(x) + 0.1
    unary = (ops.Exp, ops.Tanh, ops.Erf, ops.Softplus, ops.Sigmoid, ops.Mish, ops.Floor, ops.Round, ops.Elu)
    outputs = [
        ops.Concat(0)(*(op()(x * 3) for op in unary)),
        ops.Log()(positive) / ops.Sqrt()(positive) + ops.Pow()(positive, x) + ops.Pow()(x, ops.Floor()(positive)),
        ops.Where()(ops.Greater()(x, 0.5), ops.Max()(x, 1), ops.Min()(x, 0)),
        ops.Cast("int64")(x * 4),
        ops.Equal()(ops.Floor()(x), 0),
        ops.Transpose((3, 1, 0, 2))(x),
        ops.Pad(((0, 0), (1, 0), (0, 2), (0, 0)), 7)(x),
        ops.Resize((21, 4), "nearest", "asymmetric")(x),
        ops.Softmax(1)(y),
        ops.ReduceMean((0, 2))(x),
        ops.ReduceSum((0, 1, 2, 3))(positive),
        ops.MatMul()(x, ops.Transpose((0, 1, 3, 2))(x)),
    ]
    return Built(graph_of([x, y], outputs), arch)


@cache
def selections(arch):
    """The scores have many ties. The long row takes two rounds."""
    scores, long = placeholder(2, symbol("count"), 3), placeholder(1, 40_000, name="long")
    corner, size = placeholder(2, 150, 2, name="corner"), placeholder(2, 150, 2, name="size")
    kinds = placeholder(2, 150, name="kinds")
    tied = ops.Floor()(scores * 2)
    boxes = ops.Concat(2)(corner, corner + ops.Abs()(size) + 1)
    labels = {classes: ops.Clip(-1, classes - 1)(ops.Floor()((kinds + 1) * classes / 2)) for classes in (1, 20)}
    outputs = [
        *itertools.starmap(lambda axis, k: ops.TopK(axis, k)(tied), [(2, 1), (1, 3), (1, 37)]),
        ops.TopK(1, 50)(ops.Floor()(long * 8)),
        ops.Nms(1, 0.3)(boxes, labels[1]),
        ops.Nms(20, 0.05, distance_power=0.6)(boxes, labels[20]),
    ]
    return Built(graph_of([scores, long, corner, size, kinds], outputs), arch, "fp32", {"count": 300})
