"""Small graphs for the tests of int8."""

import numpy as np

from convchain.ir import Origin, Window, at, ops
from tests.support import model_of, normal, placeholder


def conv(name, x, filters=16, size=3, stride=1, groups=1, gains=1):
    weight = normal(filters, x.shape[1] // groups, size, size, seed=sum(name.encode()))
    op = ops.Conv(weight / weight[0].size ** 0.5, normal(filters) / 4, Window.square(size, stride, size // 2), groups)
    with at(Origin(name)):
        return op.scaled(np.ones(filters, "f4") * gains)(x)


def forked(activation=ops.LeakyRelu(0.1)):  # noqa: B008  (ops are frozen)
    """Eight layers for int8, of each kind, and forks after a layer, an activation and a sum."""
    x = placeholder(1, 3, 12, 12)
    first = activation(conv("first", x))
    bare = conv("bare", activation(conv("depthwise", first, groups=16)), size=1)
    total = conv("branch", bare) + bare
    right = conv("right", activation(conv("grouped", first, groups=2)), size=1, stride=2)
    joined = ops.Concat(1)(activation(conv("left", total, stride=2)), activation(right))
    flat = ops.Reshape((1, 32 * 9))(ops.MaxPool(Window.square(2, 2))(joined))
    with at(Origin("dense")):
        hidden = activation(ops.Dense(normal(24, 32 * 9) / 17, normal(24))(flat))
    with at(Origin("last")):
        return model_of([x], [ops.Dense(normal(10, 24), normal(10))(hidden), conv("side", total)])
