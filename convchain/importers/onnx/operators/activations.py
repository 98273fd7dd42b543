"""Functions of one float tensor."""

import math
from collections.abc import Callable

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.onnx.call import OPERATORS, Call, Unsupported, operator
from convchain.importers.onnx.operators.arithmetic import applied
from convchain.importers.onnx.values import Value, as_node, is_plain, is_symbolic
from convchain.ir import Node, ops
from convchain.ir.build import along, cast


def _hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return ops.Clip(0.0, 1.0)(x * alpha + beta)


def _gelu(call: Call, x: Node) -> Node:
    if call.choice("approximate", "none", "tanh") == "tanh":
        return x * (ops.Tanh()(x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)) * 0.5 + 0.5)
    return x * (ops.Erf()(x * math.sqrt(0.5)) * 0.5 + 0.5)


def _celu(call: Call, x: Node) -> Node:
    alpha = call.real("alpha", 1)
    return ops.Max()(x, 0) + ops.Min()((ops.Exp()(x / alpha) - 1) * alpha, 0)


def _selu(call: Call, x: Node) -> Node:
    alpha, gamma = (1.6732, 1.0507) if call.version < 6 else (1.6732632, 1.050701)
    return ops.Elu(call.real("alpha", alpha))(x) * call.real("gamma", gamma)


def _shrink(call: Call, x: Node) -> Node:
    limit, bias, where = call.real("lambd", 0.5), call.real("bias", 0), ops.Where()
    return where(ops.Greater()(-limit, x), x + bias, where(ops.Greater()(x, limit), x - bias, 0))


_FUNCTIONS: dict[str, Callable[[Call, Node], Node]] = {
    "Celu": _celu,
    "Elu": lambda call, x: ops.Elu(call.real("alpha", 1))(x),
    "Erf": lambda call, x: ops.Erf()(x),
    "Exp": lambda call, x: ops.Exp()(x),
    "Gelu": _gelu,
    "HardSigmoid": lambda call, x: _hard_sigmoid(x, call.real("alpha", 0.2), call.real("beta", 0.5)),
    "HardSwish": lambda call, x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "LeakyRelu": lambda call, x: ops.LeakyRelu(call.real("alpha", 0.01))(x),
    "Log": lambda call, x: ops.Log()(x),
    "Mish": lambda call, x: ops.Mish()(x),
    "Relu": lambda call, x: ops.LeakyRelu()(x),
    "Round": lambda call, x: ops.Round()(x),
    "Selu": _selu,
    "Shrink": _shrink,
    "Sigmoid": lambda call, x: ops.Sigmoid()(x),
    "Softplus": lambda call, x: ops.Softplus()(x),
    "Softsign": lambda call, x: x / (ops.Abs()(x) + 1),
    "Sqrt": lambda call, x: ops.Sqrt()(x),
    "Swish": lambda call, x: x * ops.Sigmoid()(x * call.real("alpha", 1)),
    "Tanh": lambda call, x: ops.Tanh()(x),
    "ThresholdedRelu": lambda call, x: ops.Where()(ops.Greater()(x, call.real("alpha", 1)), x, 0),
    # These were experimental, and left the standard with opset 10. Core ML and Caffe2 converters wrote them.
    "Affine": lambda call, x: x * call.real("alpha", 1) + call.real("beta", 0),
    "ParametricSoftplus": lambda call, x: ops.Softplus()(x * call.real("beta")) * call.real("alpha"),
    "Scale": lambda call, x: x * call.real("scale", 1),
    "ScaledTanh": lambda call, x: ops.Tanh()(x * call.real("beta")) * call.real("alpha"),
}


def _activation(call: Call) -> Node:
    if (x := call.node()).dtype != "float32":
        raise Unsupported(f"it is supported on floats, not on {x.dtype}.")
    return _FUNCTIONS[call.step.operator](call, x)


OPERATORS.update(dict.fromkeys(_FUNCTIONS, _activation))


@operator("ImageScaler")
def image_scaler(call: Call) -> Node:
    x = call.node()
    bias = as_node(np.array(call.attribute("bias", [0.0]), np.float32))
    return x * call.real("scale", 1) + along(bias, 1, x.rank)


@operator("Dropout")
def dropout(call: Call) -> Value:
    call.ignore("ratio", "is_test", "seed")
    if call.has(2) and call.known(2, "training_mode").any():
        raise ConvchainError("it is in training mode. Export the model for inference.")
    return call.value()


@operator("Clip")
def clip(call: Call) -> Value:
    x = call.value()
    if is_symbolic(x) or any(call.has(index) and not is_plain(call.value(index)) for index in (1, 2)):
        for index, name, function in ((1, "min", "Max"), (2, "max", "Min")):
            if call.has(index) or name in call.step.attributes:
                x = applied(function, x, call.value(index) if call.has(index) else np.array(call.real(name), "f4"))
        return x
    (low,), (high,) = call.vector(1, "min") or [None], call.vector(2, "max") or [None]
    if is_plain(x):
        return np.clip(np.asarray(x), low, high)
    y = as_node(x)
    if low is not None and high is not None:
        return ops.Clip(float(min(low, high)), float(high))(y)
    if low is not None:
        return ops.LeakyRelu()(y) if low == 0 else ops.Max()(y, low)
    return y if high is None else ops.Min()(y, high)


@operator("PRelu")
def prelu(call: Call) -> Node:
    x, slope = call.node(), call.node(1)
    if isinstance(slope.op, ops.Constant) and slope.op.value.size == 1 and slope.rank <= x.rank:
        return ops.LeakyRelu(call.weights(1, "slope").item())(x)
    if x.rank > 2 and slope.shape == x.shape[1:2] and _means_per_channel(call, x):
        slope = along(slope, 1, x.rank)
    return ops.PRelu()(x, cast(slope, x.dtype))


def _means_per_channel(call: Call, x: Node) -> bool:
    """For a vector with one slope for each channel. Since opset 7 a vector runs along the last axis."""
    context = call.context
    if call.version < 7:
        return True
    if x.shape[-1] == x.shape[1] and not context.slopes_are_per_channel:
        context.slopes_were_unclear = True
        return False
    context.slopes_are_per_channel = True
    call.repair("its slopes are a vector, which would run along the last axis", "applied per channel")
    return True
