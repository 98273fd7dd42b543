"""Ways to extend a graph. Each takes a node, and may raise ShapeError if that does not suit it."""

import random
from dataclasses import replace
from typing import get_args

import numpy as np

from convchain.ir import Node, ShapeError, Window, constant, ops
from convchain.ir.build import concat, narrow, per_channel, reshape, take, transpose
from convchain.ir.detection import NmsRule, corners, detections
from convchain.ir.dims import is_static, static, volume
from convchain.ir.ops.resampling import Coordinates, Mode, Padding, Rounding

# Around the widths of vectors, where kernels change their ways.
CHANNELS = [1, 2, 3, 4, 6, 8, 12, 15, 16, 17, 24, 32, 33, 48, 64]
ACTIVATIONS = [
    *(ops.LeakyRelu(slope) for slope in (0.0, 0.0, 0.1, 0.1, -0.5, 1.5)),
    *(ops.Clip(*bounds) for bounds in ((0.0, 6.0), (-0.5, 0.25), (-np.inf, 1.0))),
    *(kind() for kind in (ops.Sigmoid, ops.Tanh, ops.Mish, ops.Softplus, ops.Abs, ops.Exp, ops.Erf)),
    ops.Elu(0.7),
    lambda x: x * ops.Sigmoid()(x),
    lambda x: ops.Sigmoid()(x) * x,
    lambda x: ops.Tanh()(ops.Softplus()(x)) * x,
    lambda x: x * ops.Clip(0.0, 1.0)(x / 6 + 0.5),
    lambda x: ops.Min()(ops.LeakyRelu()(x), 1.5),
    lambda x: ops.Log()(ops.Abs()(x) + 0.5),
    lambda x: ops.Sqrt()(x * x + 0.25),
    lambda x: ops.Pow()(ops.Abs()(x) + 0.5, -0.75),
]


class Steps(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.nodes: list[Node] = []  # the floats so far
        self.arrays = np.random.default_rng(seed)

    def normal(self, *shape):
        return self.arrays.standard_normal(self._fixed(*shape), np.float32)

    def next_node(self):
        x = self.nodes[-1] if self.random() < 0.7 else self.choice(self.nodes)
        return self.choices(list(WEIGHTS), list(WEIGHTS.values()))[0](self, x)

    def conv(self, x, kind=ops.Conv):
        window, (channels,) = self._window(x), self._fixed(x.shape[1])
        groups = self.choice([1, 1, 1, channels, self.choice([n for n in CHANNELS if channels % n == 0])])
        filters = self.choice(CHANNELS) if groups == 1 else groups * self.choice([1, 1, 2, 5])
        weight = self.normal(filters, channels // groups, *window.kernel)
        y = kind(weight * weight[0].size ** -0.5, self.normal(filters) * self.choice([0, 0.3, 0.3]), window, groups)(x)
        for follow in (self.affine, self.activation):
            y = follow(y) if self.random() < 0.5 else y
        return y

    def conv_transpose(self, x):
        return self.conv(x, ops.ConvTranspose)

    def residual(self, x):
        window, (channels,) = Window.square(3, pad=1, rank=x.rank - 2), self._fixed(x.shape[1])
        weight = self.normal(channels, channels, *window.kernel)
        y = ops.Conv(weight * weight[0].size ** -0.5, self.normal(channels), window)(x)
        return self.choice([lambda: self.activation(y) + x, lambda: self.activation(x + y)])()

    def dense(self, x):
        flat, filters = reshape(x, x.shape[0], volume(x.shape[1:])), self.choice(CHANNELS)
        weight = self.normal(filters, flat.shape[1])
        return ops.Dense(weight * weight[0].size ** -0.5, self.normal(filters))(flat)

    def matmul(self, x):
        turned = transpose(x, *range(x.rank - 2), x.rank - 1, x.rank - 2)
        return ops.MatMul()(x, turned if self.random() < 0.5 else self.normal(x.shape[-1], self.choice(CHANNELS))) / 4

    def pool(self, x):
        window = self._window(x)
        return self.choice([ops.MaxPool(window), ops.AvgPool(window, self.random() < 0.5)])(x)

    def activation(self, x):
        return ops.PRelu()(x, self._operand(x)) if self.random() < 0.1 else self.choice(ACTIVATIONS)(x)

    def affine(self, x):
        scale, shift = (per_channel(self.normal(x.shape[1]), x) for _ in range(2))
        return self.choice([x * scale + shift, (x - shift) * scale, shift + x, 2 * x * scale, 1 - x])

    def binary(self, x):
        other = self._operand(x) if self.random() < 0.3 else self._partner(lambda y: y.shape == x.shape)
        if self.random() < 0.15:
            return x / (ops.Abs()(other) + 0.5)
        return self.choice([ops.Add, ops.Add, ops.Sub, ops.Mul, ops.Max, ops.Min])()(*self.sample([x, other], 2))

    def step(self, x):
        chosen = ops.Where()(ops.Greater()(x, self._operand(x)), x, self._operand(x))
        whole = ops.Cast("int64")(x)
        tested = ops.Cast("float32")(self.choice([whole * 3 - 1, ops.Equal()(whole, 0)]))
        return self.choice([chosen, ops.Floor()(x), tested])

    def reduction(self, x):
        spatial = tuple(range(2, x.rank))
        axes = self.choice([spatial, tuple(sorted(self.sample(range(x.rank), self.randint(1, 2))))])
        y = self.choice([ops.ReduceMean, ops.ReduceMax, ops.ReduceSum])(axes)(x)
        return y if self.random() < 0.3 else x * ops.Sigmoid()(y)

    def normalisation(self, x):
        return self.choice([ops.Softmax(self.randrange(x.rank)), ops.Lrn(self.choice([1, 3, 5]), 0.5, 0.75, 2.0)])(x)

    def join(self, x):
        axis = self.choice([1, self.randrange(x.rank)])

        def fits(y):
            return y.rank == x.rank and y.type.with_extent(axis, 1) == x.type.with_extent(axis, 1)

        parts = [x, *(self._partner(fits) for _ in range(self.randint(1, 3)))]
        return concat(self.sample(parts, len(parts)), axis)

    def cut(self, x):
        axis, start, step = self.choice([1, self.randrange(x.rank)]), self.randint(0, 2), self.choice([1, 1, 2, -1, -2])
        extent = x.shape[axis]
        if self.random() < 0.3:
            return narrow(x, axis, extent // 2, extent // 2)
        return narrow(x, axis, start if step > 0 else extent - 1 - start, (extent - start) // abs(step), step)

    def pad(self, x):
        first = self.choice([2, 2, 0])
        pads = tuple((self.randint(0, 2), self.randint(0, 2)) if axis >= first else (0, 0) for axis in range(x.rank))
        y = ops.Pad(pads, self.choice([0.0, 0.0, -1.5]))(x)
        return self.choice([self.conv, self.pool])(y) if self.random() < 0.5 else y

    def rearrange(self, x):
        axis = self.randrange(x.rank - 1)
        before, (a, b, *after) = x.shape[:axis], x.shape[axis:]
        shuffled = reshape(x, x.shape[0], 2, x.shape[1] // 2, volume(x.shape[2:])) if self.random() < 0.3 else None
        if shuffled:
            return reshape(transpose(shuffled, 0, 2, 1, 3), *x.shape)
        shape = self.choice([(a * b,), (b, a), (a, 1, b)])
        return self.choice([reshape(x, *before, *shape, *after), transpose(x, *self.sample(range(x.rank), x.rank))])

    def blocks(self, x):
        block = self.choice([2, 2, 3])
        return self.choice([ops.SpaceToDepth(block), ops.DepthToSpace(block, self.random() < 0.5)])(x)

    def enlarge(self, x):
        if self.random() < 0.25:
            return ops.Expand(tuple(3 if dim == 1 else dim for dim in x.shape))(x)
        return ops.Upsample(tuple(self.choice([2, 2, 1, 3]) for _ in x.shape[2:]))(x)

    def resize(self, x):
        eighths = [self.choice([4, 8, 9, 9, 12, 16, 24]) for _ in x.shape[2:]]
        size = tuple(dim * count // 8 for dim, count in zip(x.shape[2:], eighths, strict=True))
        op = ops.Resize(size, *(self.choice(get_args(kind)) for kind in (Mode, Coordinates, Rounding)))
        scaled = replace(op, scales=tuple(count / 8 for count in eighths))
        return self.choice([op, scaled, replace(op, size=tuple(self.randint(1, 20) for _ in size))])(x)

    def grid_sample(self, x):
        points = self.normal(1, *(self.randint(1, 6) for _ in x.shape[2:]), x.rank - 2)
        grid = ops.Expand((x.shape[0], *points.shape[1:]))(constant(points))
        return ops.GridSample(self.choice(get_args(Mode)), self.choice(get_args(Padding)), self.random() < 0.5)(x, grid)

    def select(self, x):
        axis = self.randrange(x.rank)
        if self.random() < 0.3:
            return take(x, axis, self.choices(range(*self._fixed(x.shape[axis])), k=self.randint(1, 6)))
        best = ops.TopK(axis, self.choice([1, 1, 2, 5]))(x)
        return self.choice([ops.GatherElements(axis)(x, best), ops.Cast("float32")(best)])

    def coordinates(self, x):
        return x + ops.Range(1, x.shape[-1])() / 8

    def detect(self, x):
        rows = ops.Sigmoid()(narrow(transpose(reshape(x, *x.shape[:2], volume(x.shape[2:])), 0, 2, 1), 1, 0, 12))
        rule = NmsRule(0.4, 0.3, self.choice([5, 50]), self.choice([None, 0.6]))
        return detections(corners(narrow(rows, 2, 0, 4)), narrow(rows, 2, 4, 2), rule)

    def _window(self, x):
        rank = x.rank - 2
        if self.random() < 0.6:
            size = self.choice([1, 1, 2, 3, 3, 3, 5])
            return Window.square(size, self.choice([1, 1, 2]), self.choice([size // 2, size // 2, 0]), rank)
        kernel, strides, dilations = (
            tuple(self.choices(values, k=rank)) for values in ([1, 2, 3, 4], [1, 1, 2, 3], [1, 1, 1, 2])
        )
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        return Window(kernel, strides, dilations, tuple((self.randrange(n), self.randrange(n)) for n in spans))

    def _operand(self, x):
        """A constant that broadcasts against `x`."""
        shape = [dim if isinstance(dim, int) and self.random() < 0.4 else 1 for dim in x.shape]
        return constant(self.normal(*shape[self.randint(0, x.rank) :]))

    def _partner(self, fits):
        return self.choice([y for y in self.nodes if fits(y)])

    def _fixed(self, *dims):
        if not is_static(dims) or volume(dims) > 1 << 18:
            raise ShapeError("weights need a small, fixed shape.")
        return static(dims)


WEIGHTS = {
    Steps.conv: 12,
    **dict.fromkeys([Steps.pool, Steps.binary, Steps.join, Steps.activation], 4),
    **dict.fromkeys([Steps.conv_transpose, Steps.residual, Steps.cut, Steps.reduction, Steps.enlarge], 2),
    **dict.fromkeys([Steps.affine, Steps.pad, Steps.rearrange, Steps.blocks, Steps.resize, Steps.normalisation], 2),
    **dict.fromkeys([Steps.dense, Steps.matmul, Steps.step, Steps.select], 1),
    **dict.fromkeys([Steps.grid_sample, Steps.coordinates, Steps.detect], 0.5),
}
