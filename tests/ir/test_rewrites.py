"""Each rewrite fires where it should, declines where it must, and keeps the numbers."""

from dataclasses import replace

import numpy as np
import pytest

from convchain import ConvchainError
from convchain.ir import Window, constant, ops
from convchain.ir.build import narrow, reshape, transpose
from convchain.ir.rewrites import decompose, half_precision, recognise, rewrite, simplify
from convchain.ir.rewrites.decompose import decomposed
from convchain.ir.rewrites.simplify import RULES
from tests.emit.samples import SAMPLES, assert_same, sample
from tests.support import graph_of, model_of, normal, placeholder

X = placeholder(2, 4, 6, 8)
CONV = ops.Conv(normal(4, 4, 3, 3), normal(4), Window.square(3, pad=1))
GAIN, SHIFT = normal(4, 1, 1, seed=1), normal(4, 1, 1, seed=2)
BORDER = ((0, 0), (0, 0), (1, 2), (0, 1))
TILES = ops.ConvTranspose(np.ones((4, 1, 2, 2), "f4"), np.zeros(4, "f4"), Window.square(2, 2), groups=4)
SHARED = CONV(X)

# A rule, a graph on which it fires, and the ops that `simplify` leaves.
FIRING = [
    ("fold_constants", X * ops.Exp()(constant(GAIN)), "Mul"),
    ("put_constant_last", ops.Mul()(GAIN, CONV(X)), "Conv"),
    ("put_constant_last", CONV(X) - SHIFT, "Conv"),
    ("resize_by_repeating", ops.Resize((12, 24), "nearest", "half_pixel", "round_prefer_floor")(X), "Upsample"),
    ("drop_identity", ops.Tanh()(transpose(narrow(X, 1, 0, 4), 0, 1, 2, 3) * 1 + 0), "Tanh"),
    ("merge_movements", reshape(reshape(X, 8, 48), 2, 192), "Reshape"),
    ("merge_movements", transpose(transpose(X, 1, 2, 3, 0), 0, 1, 3, 2), "Transpose"),
    ("merge_movements", ops.Pad(BORDER, 2.0)(ops.Pad(BORDER[::-1], 2.0)(X)), "Pad"),
    ("fold_affine_into_linear", CONV(X) * GAIN + SHIFT, "Conv"),
    ("merge_affines", ((X + SHIFT) * GAIN + SHIFT) * 2, "Mul Add"),
    ("fold_pad_into_conv", CONV(ops.Pad(BORDER)(X)), "Conv"),
    ("recognise_upsample", TILES(X), "Upsample"),
    ("recognise_gates", ops.Tanh()(ops.Softplus()(X)) * X, "Mish"),
    ("recognise_clip", ops.Min()(ops.LeakyRelu()(X), 0.5), "Clip"),
    ("recognise_clip", ops.Max()(X * -1, -0.5) * -1, "Min"),
    ("recognise_padding", narrow(CONV(X), 2, 1, 5), "Conv"),
]
DECLINING = {
    "a convolution with another reader": SHARED * GAIN + SHARED,
    "a factor that varies along the width": CONV(X) * normal(8),
    "an infinite factor": CONV(X) * np.inf,
    "weights that would overflow": CONV.scaled(np.full(4, 1e37, "f4"))(X) * 100,
    "padding that is not zero": CONV(ops.Pad(BORDER, 1.0)(X)),
    "pads of two values": ops.Pad(BORDER, 1.0)(ops.Pad(BORDER)(X)),
    "nearest that rounds up": ops.Resize((12, 16), "nearest", "asymmetric", "ceil")(X),
    "a reversal": narrow(X, 1, 3, 4, -1),
    "uneven tiles": replace(TILES, weight=normal(4, 1, 2, 2))(X),
    "the gate of another tensor": ops.Tanh()(ops.Softplus()(SHARED)) * X,
    "bounds the wrong way round": ops.Min()(ops.Max()(X, 1), -1),
    "a cut deeper than the padding": narrow(CONV(X), 2, 2, 3),
}
RULE_NAMED = {rule.__name__: rule for rule in (*RULES, *recognise.RULES)}


def kinds(graph):
    return [type(node.op).__name__ for node in graph.nodes if node.inputs]


def assert_keeps_numbers(model, graph, inputs, tolerance=1e-5):
    assert_same(list(replace(model, graph=graph).run(inputs).values()), model.run(inputs), tolerance)


@pytest.mark.parametrize(("rule", "y", "left"), FIRING, ids=[row[0] for row in FIRING])
def test_fires_and_keeps_the_numbers(rule, y, left):
    model = model_of([X], [y])
    alone, simplified = rewrite(model.graph, [RULE_NAMED[rule]]), simplify(model.graph)
    assert alone is not model.graph
    assert kinds(simplified) == left.split()
    for graph in (alone, simplified):
        assert_keeps_numbers(model, graph, {"x": normal(*X.shape)})


def test_every_rule_has_an_example():
    assert {rule for rule, *_ in FIRING} == set(RULE_NAMED)


@pytest.mark.parametrize("name", DECLINING)
def test_declines(name):
    graph = graph_of([X], [DECLINING[name]])
    assert simplify(graph) is graph


def test_an_output_counts_as_a_reader():
    graph = graph_of([X], [SHARED, SHARED * GAIN])
    assert simplify(graph) is graph


@pytest.mark.parametrize("kind", [kind for kind in decomposed.registry if kind not in (object, ops.RoiMaxPool)])
def test_decompositions_keep_the_numbers(kind):
    def lacks(node):
        return isinstance(node.op, kind) and (kind is not ops.MaxPool or node.op.window.is_padded)

    samples = [pair for pair in map(sample, SAMPLES.values()) if any(map(lacks, pair[0].graph.nodes))]
    assert samples
    for model, inputs in samples:
        graph = decompose(model.graph, lacks)
        assert not any(map(lacks, graph.nodes))
        assert_keeps_numbers(model, graph, inputs)


@pytest.mark.parametrize(
    ("rule", "words"),
    [(lambda node, uses: node.op(*node.inputs), "undoing each other"), (lambda node, uses: constant(1), "turned")],
)
def test_the_driver_stops_a_faulty_rule(rule, words):
    with pytest.raises(RuntimeError, match=words):
        rewrite(graph_of([X], [CONV(X)]), [rule])


def test_half_precision_ends_with_the_last_weights():
    boxes = ops.Exp()(CONV(ops.Tanh()(CONV(X))) / 8)
    model = model_of([X], [boxes, ops.Cast("float64")(boxes)])
    graph = half_precision(model.graph)
    dtypes = {type(node.op).__name__: node.dtype for node in graph.nodes}
    assert [dtypes[name] for name in ("Input", "Conv", "Tanh", "Exp")] == ["float32", "float16", "float16", "float32"]
    assert_keeps_numbers(model, graph, {"x": normal(*X.shape)}, tolerance=1e-2)


def test_weights_that_overflow_half_precision_are_refused():
    with pytest.raises(ConvchainError, match="--precision fp32"):
        half_precision(graph_of([X], [CONV.scaled(np.full(4, 1e6, "f4"))(X)]))
