"""Sections that are never computed. Their shapes and weights are known, so the rest of the network converts."""

from convchain.importers.darknet.kinds import MODERN, ORIGINAL, UNSUPPORTED, layer
from convchain.importers.darknet.network import Network
from convchain.importers.darknet.section import Section
from convchain.importers.darknet.weighted import fixed_extents
from convchain.ir import Dim, Node, ops
from convchain.ir.build import flatten, narrow, reshape

_CONTRASTIVE_KEYS = "classes temperature yolo_layer cls_normalizer max_delta contrastive_neg_max"
_RECURRENT_KEYS = "output batch_normalize dontload"


@layer("contrastive", inert_keys=_CONTRASTIVE_KEYS, forks=MODERN)
@layer("iseg", inert_keys="classes ids", forks=("pjreddie",))
def training_aid(cfg: Section, net: Network, x: Node) -> Node:
    """A loss. No output may depend on it."""
    return _left_out(cfg, net, x, *x.shape)


@layer("rnn", f"{_RECURRENT_KEYS} hidden", inert_keys="activation logistic shortcut")
def rnn(cfg: Section, net: Network, x: Node) -> Node:
    """Recurrent. No output may depend on it."""
    (inputs,), outputs = fixed_extents(cfg, flatten(x)), cfg.count("output", 1)
    hidden = outputs if net.is_pjreddie else cfg.count("hidden", 1)
    _skip_connected(cfg, net, [(inputs, hidden), (hidden, hidden), (hidden, outputs)])
    return _left_out(cfg, net, x, x.shape[0], outputs, 1, 1)


@layer("gru", _RECURRENT_KEYS, inert_keys="tanh", forks=ORIGINAL)
@layer("lstm", _RECURRENT_KEYS)
def gated(cfg: Section, net: Network, x: Node) -> Node:
    """Recurrent. No output may depend on it."""
    (inputs,), outputs = fixed_extents(cfg, flatten(x)), cfg.count("output", 1)
    gates = 4 if cfg.block.name == "lstm" else 3
    _skip_connected(cfg, net, [(inputs, outputs), (outputs, outputs)] * gates)
    return _left_out(cfg, net, x, x.shape[0], outputs, 1, 1)


@layer("history", "history_size", forks=("alexeyab",))
def history(cfg: Section, net: Network, x: Node) -> Node:
    """Recurrent. No output may depend on it."""
    batch, channels, height, width = net.image(cfg, x)
    return _left_out(cfg, net, x, batch, channels * cfg.count("history_size", 4), height, width)


def _skip_connected(cfg: Section, net: Network, sizes: list[tuple[int, int]]) -> None:
    """Pass over the weights of connected layers with these inputs and outputs."""
    if not cfg.flag("dontload"):
        vectors = 4 if cfg.flag("batch_normalize") else 1
        for inputs, outputs in sizes:
            net.weights.take("kernel", outputs, inputs + vectors)


def _left_out(cfg: Section, net: Network, x: Node, *shape: Dim) -> Node:
    """A stand-in of the right shape. It depends on `x`, so that a refusal names the first of several."""
    name = cfg.block.name
    net.refuse_if_read(cfg, None, f"[{name}] {UNSUPPORTED[name]}")
    cfg.note("", f"no output depends on [{name}]", "left out")
    return ops.Expand(shape)(reshape(narrow(flatten(x), 1, 0, 1), shape[0], *[1] * (len(shape) - 1)))
