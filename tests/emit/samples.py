"""Tiny graphs with every op, chosen where TVM's operators could differ from ours."""

import numpy as np

from convchain.ir import Origin, Window, at, ops
from convchain.ir.build import concat, narrow, reshape, take, transpose
from convchain.ir.detection import NmsRule, corners, detections
from tests.support import model_of, normal, placeholder

UNEVEN = {
    1: Window((3,), (2,), (1,), ((2, 1),)),
    2: Window((3, 2), (2, 1), (1, 1), ((0, 2), (1, 0))),
    3: Window((2, 3, 2), (1, 2, 2), (1, 1, 1), ((1, 0), (2, 1), (0, 1))),
}
DILATED = Window((3, 2), (1, 2), (2, 3), ((3, 1), (0, 2)))


def unary():
    x = placeholder(2, 3, 4, 5)
    positive = ops.Abs()(x) + 0.5
    return [x], [
        *(op()(x) for op in (ops.Erf, ops.Exp, ops.Floor, ops.Sigmoid, ops.Tanh, ops.LeakyRelu)),
        *(op()(x * 100) for op in (ops.Softplus, ops.Mish)),
        *(op(x) for op in (ops.LeakyRelu(0.1), ops.LeakyRelu(-1e-5), ops.Elu(0.7))),
        *(ops.Clip(*bounds)(x) for bounds in ((-0.5, 1), (-np.inf, 0.25), (0, np.inf))),
        *(op()(positive) for op in (ops.Log, ops.Sqrt)),
        ops.Round()(ops.Floor()(x * 8) / 4),
        ops.Cast("int64")(x * 3),
        *(ops.PRelu()(x, normal(*shape)) for shape in ((3, 1, 1), (1,), (4, 5))),
    ]


def binary():
    x, y = placeholder(2, 3, 4), placeholder(3, 1, name="y")
    whole = ops.Cast("int64")(x * 2)
    return [x, y], [
        *(op()(x, y) for op in (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Max, ops.Min, ops.Greater)),
        ops.Pow()(ops.Abs()(x), y),
        ops.Equal()(whole * -3 + 1, 1),
        ops.Where()(ops.Greater()(y, 0), x, -2.5e-7),
        ops.Max()(x, -np.inf),
        1 - x,
    ]


def linear(op, x, window, filters=6, groups=1):
    return op(normal(filters, x.shape[1] // groups, *window.kernel), normal(filters), window, groups)(x)


def windows(rank):
    x, window = placeholder(2, 4, *(5, 6, 7)[:rank]), UNEVEN[rank]
    return [x], [
        *(linear(op, x, window, groups=groups) for op in (ops.Conv, ops.ConvTranspose) for groups in (1, 2)),
        *(op(x) for op in (ops.MaxPool(window), ops.AvgPool(window), ops.AvgPool(window, counts_padding=True))),
        ops.Upsample((3, 1, 2)[:rank])(x),
    ]


def dilated():
    x = placeholder(1, 4, 7, 8)
    cropping = Window((2, 2), (3, 3), (1, 1), ((3, 0), (0, 2)))
    return [x], [
        *(linear(op, x, DILATED) for op in (ops.Conv, ops.ConvTranspose)),
        *(linear(op, x, UNEVEN[2], filters=8, groups=4) for op in (ops.Conv, ops.ConvTranspose)),
        linear(ops.ConvTranspose, x, cropping),
        *(op(x) for op in (ops.MaxPool(DILATED), ops.AvgPool(DILATED), ops.AvgPool(DILATED, counts_padding=True))),
    ]


def sums():
    x, y = placeholder(2, 6, 3, 4), placeholder(6, 4, 5, name="y")
    return [x, y], [
        ops.Dense(normal(5, 72), normal(5))(reshape(x, 2, 72)),
        ops.MatMul()(x, y),
        ops.MatMul()(x, normal(4, 2)),
        ops.MatMul()(reshape(x, 6, 24), reshape(y, 24, 5)),
        ops.Lrn(3, 0.5, 0.75, 2.0)(x),
        *(op((2, 3))(x) for op in (ops.ReduceSum, ops.ReduceMean, ops.ReduceMax)),
        ops.ReduceMean((0, 2))(x),
        *(ops.Softmax(axis)(x) for axis in (1, 3)),
    ]


def movement():
    x = placeholder(2, 8, 4, 6)
    ties = ops.Floor()(x)
    return [x], [
        x,
        ops.Range(2, 3)(),
        transpose(x, 2, 0, 3, 1),
        ops.Expand((2, 8, 4, 6))(narrow(x, 1, 3, 1)),
        *(narrow(x, 1, *cells) for cells in ((1, 3, 2), (7, 8, -1), (6, 2, -3))),
        concat([x, ties, x], 2),
        ops.Pad(((0, 0), (1, 0), (0, 2), (3, 1)), 1.5)(x),
        take(x, 3, [5, 0, 0, 2]),
        ops.SpaceToDepth(2)(x),
        *(ops.DepthToSpace(2, channel_major)(x) for channel_major in (False, True)),
        *(ops.TopK(axis, k)(ties) for axis, k in ((1, 1), (1, 5), (3, 6))),
        ops.GatherElements(3)(x, ops.TopK(3, 2)(x)),
    ]


def resampling():
    x, grid = placeholder(2, 3, 4, 5), placeholder(2, 3, 6, 2, name="grid")
    return [x, grid], [
        *(ops.Resize((7, 3), "linear", rule)(x) for rule in ("align_corners", "asymmetric", "pytorch_half_pixel")),
        ops.Resize((1, 9), "linear", "align_corners")(x),
        ops.Resize((6, 7), "linear", "half_pixel", scales=(1.5, 1.5))(x),
        ops.Resize((6, 8), "nearest", "asymmetric")(x),
        ops.GridSample("linear", "zeros", False)(x, grid),
    ]


def recurrences():
    x, markers = placeholder(3, 2, 4), placeholder(3, 2, name="markers")
    state = ops.Expand((2, 2, 4))(narrow(x, 0, 0, 1))

    def weights(gates, directions=2):
        shapes = {"weight": (4 * gates, 4), "feedback": (4 * gates, 4), "bias": (4 * gates,)}
        arrays = {name: normal(directions, *shape, seed=len(name)) / 3 for name, shape in shapes.items()}
        return {**arrays, "backward": (False, True)[:directions]}

    return [x, markers], [
        ops.Lstm(**weights(4), gives_states=True)(x, state, state),
        ops.Gru(**weights(3))(x, state),
        ops.Rnn(**weights(1, directions=1), marks="continues")(x, narrow(x, 0, 1, 1), markers),
    ]


def regions():
    """Some lie outside the maps or are inside out. With this scale, the order of the steps decides some cells."""
    x, rois = placeholder(2, 6 * 70, 5, 7), placeholder(40, 5, name="rois")
    return [x, rois], [ops.PsRoiPool((2, 3), 0.3)(x, rois * np.array([1, 6, 6, 9, 9]) + np.array([1, 4, 4, 16, 12]))]


def nms(distance_power=None):
    boxes, scores = placeholder(2, 30, 4), placeholder(2, 30, 3, name="scores")
    rule = NmsRule(conf=0.4, iou=0.3, max_det=100, distance_power=distance_power)
    return [boxes, scores], [detections(corners(ops.Sigmoid()(boxes)), ops.Sigmoid()(scores), rule)]


def awkward_names():
    inputs = [placeholder(1, 2, 5, 6, name=name) for name in ("fn", "key", "0", "é", 'a"\n}', "a_", "unused")]
    with at(Origin("*/\n%0 = x;")):
        return inputs, [linear(ops.Conv, x, UNEVEN[2]) for x in inputs[:-1]]


def scalars():
    x, whole = placeholder(), placeholder(3, name="whole")
    return [x, whole], [reshape(x * 2, 1), reshape(ops.ReduceMax((0,))(whole)), ops.Min()(whole, 3.4028235e38)]


SAMPLES = {
    "unary": unary,
    "binary": binary,
    **{f"windows_{rank}d": lambda rank=rank: windows(rank) for rank in UNEVEN},
    "dilated": dilated,
    "sums": sums,
    "movement": movement,
    "resampling": resampling,
    "recurrences": recurrences,
    "regions": regions,
    "nms": nms,
}
# Those, and graphs that strain the syntax of a text format.
TEXT_SAMPLES = {**SAMPLES, "names": awkward_names, "scalars": scalars}


def sample(build):
    """The model that `build` describes, and inputs for it."""
    model = model_of(*build())
    return model, {name: normal(*x.shape, seed=seed) for seed, (name, x) in enumerate(model.inputs.items(), 1)}


def assert_same(got, want, tolerance=1e-5):
    assert len(got) == len(want)
    for array, (name, expected) in zip(got, want.items(), strict=True):
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype), name
        expected = expected.astype("f8")
        np.testing.assert_allclose(array, expected, rtol=0, atol=tolerance * np.abs(expected).max(), err_msg=name)
