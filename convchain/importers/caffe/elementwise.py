"""Activations, arithmetic and reductions."""

import math
from functools import reduce

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, channels, require_shape
from convchain.ir import Node, ShapeError, ops
from convchain.ir.build import concat, filled, flatten, per_channel, reshape, reverse, step
from convchain.ir.dims import volume


@kind("ReLU", "relu_param", "negative_slope", in_place=True)
def relu(layer: CaffeLayer, x: Node) -> Node:
    """Plain or leaky."""
    return ops.LeakyRelu(layer.param.number("negative_slope", 0))(x)


@kind("ReLU6", "relu6_param", "negative_slope", fork="MobileNet", in_place=True)
def relu6(layer: CaffeLayer, x: Node) -> Node:
    """A ReLU that stops at 6."""
    slope = layer.param.number("negative_slope", 0)
    return ops.Min()(ops.LeakyRelu(slope)(x), 6) if slope else ops.Clip(0, 6)(x)


@kind("PReLU", "prelu_param", "channel_shared filler", in_place=True)
def prelu(layer: CaffeLayer, x: Node) -> Node:
    """One learned slope, or one for each channel."""
    count = channels(x)
    slopes = layer.blob("scale", [] if layer.param.flag("channel_shared") else [count], "filler", 0.25)
    return ops.PRelu()(x, per_channel(slopes, x)) if slopes.ndim else ops.LeakyRelu(float(slopes))(x)


@kind("ELU", "elu_param", "alpha", in_place=True)
def elu(layer: CaffeLayer, x: Node) -> Node:
    """`alpha * (exp(x) - 1)` below 0."""
    return ops.Elu(layer.param.number("alpha", 1))(x)


@kind("SeLu", "selu_param", "alpha lambda", fork="SeLu", in_place=True)
def selu(layer: CaffeLayer, x: Node) -> Node:
    """ELU times `lambda`."""
    return ops.Elu(layer.param.number("alpha", 1.67326324))(x) * layer.param.number("lambda", 1.050700987)


@kind("Sigmoid", "sigmoid_param", in_place=True)
def sigmoid(layer: CaffeLayer, x: Node) -> Node:
    """`1 / (1 + exp(-x))`."""
    return ops.Sigmoid()(x)


@kind("TanH", "tanh_param", in_place=True)
def tanh(layer: CaffeLayer, x: Node) -> Node:
    """`tanh(x)`."""
    return ops.Tanh()(x)


@kind("AbsVal", in_place=True)
def absolute(layer: CaffeLayer, x: Node) -> Node:
    """`abs(x)`."""
    return ops.Abs()(x)


@kind("BNLL", in_place=True)
def softplus(layer: CaffeLayer, x: Node) -> Node:
    """`log(1 + exp(x))`."""
    return ops.Softplus()(x)


@kind("Mish", "mish_param", fork="darknet2caffe", in_place=True)
def mish(layer: CaffeLayer, x: Node) -> Node:
    """`x * tanh(log(1 + exp(x)))`."""
    return ops.Mish()(x)


@kind("Swish", "swish_param", "beta", in_place=True)
def swish(layer: CaffeLayer, x: Node) -> Node:
    """`x * sigmoid(beta * x)`."""
    return x * ops.Sigmoid()(x * layer.param.number("beta", 1))


@kind("Clip", "clip_param", "min max", in_place=True)
def clip(layer: CaffeLayer, x: Node) -> Node:
    """To `min` and `max`."""
    low, high = layer.param.number("min"), layer.param.number("max")
    return ops.Clip(low, max(low, high))(x)


@kind("Threshold", "threshold_param", "threshold", in_place=True)
def threshold(layer: CaffeLayer, x: Node) -> Node:
    """1 above the threshold, else 0."""
    return step(x, layer.param.number("threshold", 0), 1, 0)


@kind("Dropout", "dropout_param", "dropout_ratio scale_train", in_place=True)
def dropout(layer: CaffeLayer, x: Node) -> Node:
    """Passes its input on. With Fast R-CNN's `scale_train: false` it scales it."""
    ratio = layer.param.number("dropout_ratio", 0.5)
    _refuse_if_random(layer, ratio)
    return x if layer.param.flag("scale_train", True) else x * (1 - ratio)


@kind("SeLuDropout", "selu_dropout_param", "dropout_ratio alpha", fork="SeLu", in_place=True)
def selu_dropout(layer: CaffeLayer, x: Node) -> Node:
    """Passes its input on."""
    _refuse_if_random(layer, layer.param.number("dropout_ratio", 0.1))
    return x


def _refuse_if_random(layer: CaffeLayer, ratio: float) -> None:
    if layer.declared.is_training and ratio:
        raise layer.declared.message.error("phase", "with phase: TRAIN, Dropout is random. Remove that field.")


@kind("Power", "power_param", "power scale shift", in_place=True)
def power(layer: CaffeLayer, x: Node) -> Node:
    """`(scale * x + shift) ** power`."""
    exponent = layer.param.number("power", 1)
    if exponent == 0:
        return filled(1, x.shape)
    is_constant = layer.param.number("scale", 1) == 0
    base = filled(layer.param.number("shift", 0), x.shape) if is_constant else _scaled_and_shifted(layer, x)
    if exponent == 1:
        return base
    return base * base if exponent == 2 else ops.Sqrt()(base) if exponent == 0.5 else ops.Pow()(base, exponent)


@kind("Exp", "exp_param", "base scale shift", in_place=True)
def exp(layer: CaffeLayer, x: Node) -> Node:
    """`base ** (scale * x + shift)`."""
    return ops.Exp()(_scaled_and_shifted(layer, x) * _log_of_base(layer))


@kind("Log", "log_param", "base scale shift", in_place=True)
def log(layer: CaffeLayer, x: Node) -> Node:
    """Of `scale * x + shift`, to `base`."""
    return ops.Log()(_scaled_and_shifted(layer, x)) * (1 / _log_of_base(layer))


@kind("Eltwise", "eltwise_param", "operation coeff stable_prod_grad")
def eltwise(layer: CaffeLayer, x: Node, second: Node, *others: Node) -> Node:
    """The weighted sum, the product or the maximum of bottoms of one shape."""
    operation = layer.param.choice("operation", ("PROD", "SUM", "MAX"), "SUM")
    weights = layer.param.numbers("coeff")
    if weights and (operation == "PROD" or len(weights) != 2 + len(others)):
        raise layer.param.error(
            "coeff",
            f"coeff needs one value for each bottom, and does not go with PROD. Here {operation} has {len(weights)} "
            f"for {2 + len(others)} bottoms.",
        )
    layer.may_overwrite = operation == "PROD"  # for the others, Caffe clears the top before reading
    terms = [x]
    for other in (second, *others):
        require_shape(other.shape, x.shape)
        # A bottom that is filled with one value becomes a scalar operand.
        is_filled = isinstance(other.op, ops.Expand) and volume(other.inputs[0].shape) == 1
        terms.append(other.inputs[0] if is_filled else other)
    if weights and operation == "SUM":
        terms = [term * weight for term, weight in zip(terms, weights, strict=True)]
    return reduce({"PROD": ops.Mul(), "SUM": ops.Add(), "MAX": ops.Max()}[operation], terms)


@kind("Reduction", "reduction_param", "operation axis coeff")
def reduction(layer: CaffeLayer, x: Node) -> Node:
    """Of all axes from `axis` on."""
    axis, operation = layer.axis(x, 0), layer.param.choice("operation", ("", "SUM", "ASUM", "SUMSQ", "MEAN"), "SUM")
    terms = ops.Abs()(x) if operation == "ASUM" else x * x if operation == "SUMSQ" else x
    total = (ops.ReduceMean if operation == "MEAN" else ops.ReduceSum)(tuple(range(axis, x.rank)))(terms)
    return reshape(total, *x.shape[:axis]) * layer.param.number("coeff", 1)


@kind("ArgMax", "argmax_param", "top_k out_max_val axis")
def argmax(layer: CaffeLayer, x: Node) -> Node:
    """Indices are floats, and of equal values the last wins."""
    param, has_axis = layer.param, "axis" in layer.param
    if not x.rank:
        raise ShapeError("a scalar has no largest value.")
    values, axis = (x, layer.axis(x)) if has_axis else (flatten(x), 1)
    count, last = param.integer("top_k", 1, least=1), values.shape[axis] - 1
    backwards = reverse(values, axis)
    places = ops.TopK(axis, count)(backwards)
    indices, best = ops.Range(last, 1)() - ops.Cast("float32")(places), ops.GatherElements(axis)(backwards, places)
    if has_axis:
        return best if param.flag("out_max_val") else indices
    rows = [indices, best] if param.flag("out_max_val") else [indices]
    return reshape(concat(rows, 1), x.shape[0], len(rows), count, *[1] * (x.rank - 3))


def _scaled_and_shifted(layer: CaffeLayer, x: Node) -> Node:
    return x * layer.param.number("scale", 1) + layer.param.number("shift", 0)


def _log_of_base(layer: CaffeLayer) -> float:
    base = layer.param.number("base", -1)
    if base != -1 and (base <= 0 or base == 1):
        raise layer.param.error("base", f"base must be positive and not 1, or -1 for e, but it is {base:g}.")
    return 1 if base == -1 else math.log(base)
