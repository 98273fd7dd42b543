"""Each rewrite and fusion for the CPU fires where it should, and keeps the numbers."""

import pytest

from convchain.emit.tvm.cpu.prepare import planned, prepared
from convchain.ir import Window, ops, reference
from convchain.ir.dims import symbol
from convchain.ir.graph import Origin, at
from tests.emit.tvm.cpu.support import MACHINES
from tests.support import assert_close, model_of, normal, placeholder

X = placeholder(2, 8, 6, 10)
HALVE = Window.square(2, stride=2)


def conv(x, size=1, groups=1, filters=8):
    weight = normal(filters, x.shape[1] // groups, size, size)
    return ops.Conv(weight, normal(filters), Window.square(size, pad=size // 2), groups)(x)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (ops.AvgPool(HALVE)(conv(X)), ["AvgPool", "Conv"]),
        (ops.ReduceMean((2, 3))(conv(X)), ["ReduceMean", "Conv"]),
        (ops.ReduceMean((1,))(conv(X)), ["Conv", "ReduceMean"]),
        (ops.AvgPool(HALVE)(conv(X, size=3)), ["Conv", "AvgPool"]),
        (ops.AvgPool(Window.square(3, stride=2, pad=1), counts_padding=True)(conv(X)), ["Conv", "AvgPool"]),
        (ops.MaxPool(HALVE)(ops.LeakyRelu(0.1)(conv(X, size=3))), ["Conv+MaxPool"]),
        (ops.MaxPool(HALVE)(ops.LeakyRelu(-0.1)(conv(X))), ["Conv", "MaxPool"]),
        (ops.MaxPool(HALVE)(ops.Mish()(conv(X))), ["Conv", "MaxPool"]),
        (ops.AvgPool(HALVE)(ops.MaxPool(HALVE)(conv(X))), ["Conv+MaxPool", "AvgPool"]),
        (ops.ReduceMean((2, 3))(ops.MaxPool(HALVE)(conv(X))), ["Conv+MaxPool", "ReduceMean"]),
        (ops.MaxPool(HALVE)(ops.AvgPool(HALVE)(conv(X))), ["AvgPool", "Conv+MaxPool"]),
        (ops.MaxPool(HALVE)(ops.MaxPool(HALVE)(conv(X))), ["Conv+MaxPool", "MaxPool"]),
        (ops.MaxPool(HALVE)(conv(X, size=3, groups=8)), ["Conv", "MaxPool"]),
        (ops.MaxPool(Window.square(9, pad=4))(X), ["MaxPool", "MaxPool"]),
        (conv(X, size=3, groups=4), ["Conv"]),
        (conv(conv(X, filters=12), filters=5), ["Conv"]),
        (conv(conv(X, filters=2)), ["Conv", "Conv"]),
        (conv(ops.LeakyRelu(0.1)(conv(X))), ["Conv", "Conv"]),
        (conv(conv(X), size=3), ["Conv", "Conv"]),
    ],
)
def test_rewrites_keep_the_numbers(y, expected):
    graph, inputs = model_of([X], [y]).graph, {"x": normal(*X.shape)}
    rewritten = prepared(graph, MACHINES["avx2"])
    assert [step.group.name for step in planned(rewritten, MACHINES["avx2"]).steps if step.op] == expected
    assert_close(reference.run(rewritten, inputs)["y0"], reference.run(graph, inputs)["y0"])


@pytest.mark.parametrize(
    ("size", "pads", "batch"),
    [((8, 12), (2, 3), 12), ((9, 13), (2, 3), 12), ((13, 19), (0, 0), 12), ((9, 13), (1, 3), 2), ((6, 12), (2, 3), 2)],
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_dilated_convolution_becomes_a_batch_of_plain_ones(size, pads, batch, is_dynamic):
    x = placeholder(2, 64, size[0], symbol("width") if is_dynamic else size[1])
    window = Window((3, 3), (1, 1), (2, 3), tuple((pad, pad) for pad in pads))
    graph = model_of([x], [ops.Conv(normal(64, 64, 3, 3), normal(64), window)(x)], {"width": size[1]}).graph
    rewritten, inputs = prepared(graph, MACHINES["avx2"]), {"x": normal(2, 64, *size)}
    assert [node.shape[0] for node in rewritten.nodes if isinstance(node.op, ops.Conv)] == [batch]
    assert_close(reference.run(rewritten, inputs)["y0"], reference.run(graph, inputs)["y0"])


def test_a_fused_pool_is_traced_under_its_own_layer():
    with at(Origin("conv")):
        y = conv(X, size=3)
    with at(Origin("pool")):
        y = ops.MaxPool(HALVE)(y)
    results = planned(model_of([X], [y]).graph, MACHINES["avx2"]).layer_results.values()
    assert [(layer, view.shape) for done in results for layer, view in done] == [("pool", y.shape)]
