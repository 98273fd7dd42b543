"""Darknet's activations, composed from the IR's ops."""

from collections.abc import Callable
from dataclasses import dataclass

from convchain.importers.darknet.kinds import ORIGINAL
from convchain.importers.darknet.network import Network
from convchain.importers.darknet.section import Section
from convchain.ir import Node, ops

_CHANNELS = (1,)


@dataclass(frozen=True)
class Activation:
    apply: Callable[[Node], Node]
    in_pjreddie: bool = True
    only_in: tuple[str, ...] = ()  # the sections that can run it; in others Darknet's output is all zeros


def _piecewise_linear(x: Node, low: float, high: float, inner_slope: float, outer_slope: float) -> Node:
    """A line through the origin whose slope changes outside `low` to `high`."""
    return ops.Clip(low, high)(x) * (inner_slope - outer_slope) + x * outer_slope


def _stair(x: Node) -> Node:
    pairs = ops.Floor()(x * 0.5)
    return pairs + ops.LeakyRelu()(x - pairs * 2 - 1)


def _swish(x: Node) -> Node:
    return x * ops.Sigmoid()(x)


def _share_of_channels(x: Node) -> Node:
    return x / (ops.ReduceSum(_CHANNELS)(x) + 1e-4)


def _modern(apply: Callable[[Node], Node], *only_in: str) -> Activation:
    return Activation(apply, in_pjreddie=False, only_in=only_in)


ACTIVATIONS = {
    "linear": Activation(lambda x: x),
    "logistic": Activation(ops.Sigmoid()),
    "loggy": Activation(lambda x: ops.Sigmoid()(x) * 2 - 1),
    "tanh": Activation(ops.Tanh()),
    "relu": Activation(ops.LeakyRelu()),
    "leaky": Activation(ops.LeakyRelu(0.1)),
    "relie": Activation(ops.LeakyRelu(0.01)),
    "ramp": Activation(lambda x: ops.LeakyRelu(0.1 / 1.1)(x * 1.1)),
    "elu": Activation(ops.Elu()),
    "selu": Activation(lambda x: ops.Elu(1.6732)(x) * 1.0507),
    "hardtan": Activation(ops.Clip(-1, 1)),
    "lhtan": Activation(lambda x: _piecewise_linear(x, 0, 1, 1, 0.001)),
    "plse": Activation(lambda x: _piecewise_linear(x, -4, 4, 0.125, 0.01) + 0.5),
    "stair": Activation(_stair),
    "relu6": _modern(ops.Clip(0, 6)),
    "revleaky": _modern(ops.LeakyRelu(0.1)),
    "gelu": _modern(lambda x: x * (ops.Tanh()(x * (x * x * 0.035677 + 0.797885)) * 0.5 + 0.5)),
    "silu": _modern(_swish),
    "swish": _modern(_swish, "convolutional", "shortcut"),
    "mish": _modern(ops.Mish(), "convolutional", "shortcut"),
    "hard_mish": _modern(lambda x: x * (ops.Clip(-2, 0)(x) * 0.5 + 1), "convolutional"),
    "normalize_channels": _modern(lambda x: _share_of_channels(ops.LeakyRelu()(x)), "convolutional"),
    "normalize_channels_softmax": _modern(lambda x: _share_of_channels(ops.Exp()(x)), "convolutional"),
    "normalize_channels_softmax_maxval": _modern(
        lambda x: _share_of_channels(ops.Exp()(x - ops.ReduceMax(_CHANNELS)(x))), "convolutional"
    ),
}


_ULTRALYTICS = ("linear", "leaky", "swish", "mish")
_IN_PYTORCH = {"ultralytics": _ULTRALYTICS, "yolor": (*_ULTRALYTICS, "logistic", "silu")}


def pytorch_activations(dialect: str, section: str) -> tuple[str, ...]:
    """Those that a trainer applies. It passes over any other without a word."""
    return _IN_PYTORCH[dialect] if section in ("convolutional", "conv") else ("linear",)


def activate(cfg: Section, net: Network, x: Node, default: str = "linear", kind: str = "") -> Node:
    """Apply the section's activation. `kind` is given by the sections that can run the special ones."""
    is_silu = cfg.text("activation").lower() == "silu"
    if net.dialect in _IN_PYTORCH:
        name = "silu" if is_silu else cfg.word("activation", default, ACTIVATIONS)
        if name in pytorch_activations(net.dialect, cfg.block.name):
            return ACTIVATIONS[name].apply(x)
        cfg.note("activation", f"{net.dialect} does not apply activation={name} here", "left out, as it does")
        return x
    if is_silu:
        _check_silu(cfg, net)
        return _swish(x)
    known = [name for name, activation in ACTIVATIONS.items() if activation.in_pjreddie or not net.is_pjreddie]
    name = cfg.word("activation", default, known, unknown="relu")
    activation = ACTIVATIONS[name]
    if activation.only_in and kind not in activation.only_in:
        places = " and ".join(f"[{place}]" for place in activation.only_in)
        raise cfg.error("activation", f"{name} works only in {places}; here Darknet would output zeros.")
    return activation.apply(x)


def _check_silu(cfg: Section, net: Network) -> None:
    """PyTorch trainers write silu for swish. None of the three forks knows the name."""
    if cfg.dialect in ORIGINAL:
        raise cfg.error(
            "activation",
            f"silu is PyTorch's name for swish, but {cfg.dialect} runs it as relu. If PyTorch trained the model, "
            f"leave out --dialect. If {cfg.dialect} did, write activation=relu.",
        )
    net.has_silu = True
