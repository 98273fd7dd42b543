"""Sections that read earlier layers."""

from functools import reduce

import numpy as np

from convchain.importers.darknet.activations import activate
from convchain.importers.darknet.kinds import DARKNET, MODERN, PYTORCH, YOLOR, layer
from convchain.importers.darknet.network import Network, StridedShortcut
from convchain.importers.darknet.section import Section
from convchain.ir import Node, Window, ops
from convchain.ir.build import concat, flatten, narrow, pad_spatial, per_channel
from convchain.ir.dims import exact_quotient, is_static, shape_text, static

_CHANGE_SIZE = "Most YOLOs need a width and height that are multiples of 32; change them in [net] or with --size"


@layer("route", "layers", modern_keys="groups group_id", forks=DARKNET + PYTORCH)
def route(cfg: Section, net: Network, x: Node) -> Node:
    """Joins layers, or one group of each. Maps of different sizes give a flat vector."""
    groups, group = cfg.integer("groups", 1, least=1), cfg.integer("group_id", 0, least=0)
    if group >= groups:
        raise cfg.error("group_id", f"group_id={group} must be below groups={groups}; it counts from 0.")
    parts = []
    for source in net.sources(cfg, "layers"):
        length = exact_quotient(source.shape[1], groups)
        if length is None:
            raise cfg.error("groups", f"groups={groups} does not divide {source.shape[1]} channels.")
        parts.append(narrow(source, 1, group * length, length))
    return _joined(cfg, net, parts)


@layer("route_lhalf", "layers", forks=YOLOR)
def route_lhalf(cfg: Section, net: Network, x: Node) -> Node:
    """Joins the first half of each layer's channels."""
    return _joined(cfg, net, [narrow(each, 1, 0, net.image(cfg, each)[1] // 2) for each in net.sources(cfg, "layers")])


@layer("split", "from", forks=("alexeyab",))
def split(cfg: Section, net: Network, x: Node) -> Node:
    """Passes an earlier layer on. From darknet.CG."""
    return net.sources(cfg, "from", only_first=True)[0]


@layer("channel_slice", "from start end", inert_keys="axis", forks=("alexeyab",))
def channel_slice(cfg: Section, net: Network, x: Node) -> Node:
    """A range of an earlier layer's channels. From darknet.CG."""
    (source,) = net.sources(cfg, "from", only_first=True)
    channels, start, end = net.image(cfg, source)[1], cfg.integer("start", 2), cfg.integer("end", 2)
    if not 0 <= start < end <= channels:
        raise cfg.error("end", f"start={start} and end={end} are no range of the {channels} channels.")
    if _map_size(net, source) != _map_size(net, x):
        raise cfg.error(
            "from",
            f"darknet.CG would read this map of {_map_size(net, source)} as one of {_map_size(net, x)}. Check from.",
        )
    return narrow(source, 1, start, end - start)


@layer(
    "shortcut",
    "from activation dontload",
    modern_keys="weights_type weights_normalization weights_normalizion",
    pjreddie_keys="alpha beta",
    pytorch_keys="from activation weights_type",
    forks=DARKNET + PYTORCH,
)
def shortcut(cfg: Section, net: Network, x: Node) -> Node:
    """A sum, plain or weighted. A plain one may join maps of different sizes, in `alexeyab` and `pjreddie`."""
    if net.is_pytorch and "weights_type" in cfg:
        raise cfg.error("weights_type", f"{net.dialect} trains this shortcut's weights, but does not save them.")
    channels = net.image(cfg, x)[1]
    sources = net.sources(cfg, "from", only_first=net.is_pjreddie)
    sources = [narrow(source, 1, 0, min(channels, net.image(cfg, source)[1])) for source in sources]
    if net.is_pjreddie:
        return activate(cfg, net, _strided_shortcut(cfg, net, x, sources[0]))

    for source in sources:
        if _map_size(net, source) != _map_size(net, x):
            _check_could_stride(cfg, net, x, source, len(sources))
            return activate(cfg, net, _strided_shortcut(cfg, net, x, source), kind="shortcut")
    terms = [x, *sources]
    if (weights := _shortcut_weights(cfg, net, len(terms), channels)) is not None:
        terms = [term * per_channel(row[: term.shape[1]], term) for term, row in zip(terms, weights, strict=True)]
    return activate(cfg, net, reduce(_add_to_leading, terms), kind="shortcut")


@layer("scale_channels", "from scale_wh activation", pytorch_keys="from activation", forks=MODERN + YOLOR)
def scale_channels(cfg: Section, net: Network, x: Node) -> Node:
    """Multiplies a layer by one factor per channel, or per pixel."""
    (source,) = net.sources(cfg, "from", only_first=True)
    _, channels, height, width = net.image(cfg, source)
    return _product(cfg, net, source, x, (1, height, width) if cfg.flag("scale_wh") else (channels, 1, 1))


@layer("sam", "from activation", forks=MODERN + YOLOR)
def sam(cfg: Section, net: Network, x: Node) -> Node:
    """The product of two layers."""
    (source,) = net.sources(cfg, "from", only_first=True)
    return _product(cfg, net, source, x, net.image(cfg, source)[1:])


@layer("shift_channels", "from", forks=YOLOR)
def shift_channels(cfg: Section, net: Network, x: Node) -> Node:
    """Adds an earlier layer, which may have one value per channel."""
    return x + _operand(cfg, net, x)


@layer("control_channels", "from", forks=YOLOR)
def control_channels(cfg: Section, net: Network, x: Node) -> Node:
    """Multiplies by an earlier layer, which may have one value per channel."""
    return x * _operand(cfg, net, x)


def _joined(cfg: Section, net: Network, parts: list[Node]) -> Node:
    sizes = dict.fromkeys(_map_size(net, part) for part in parts)
    if len(sizes) == 1:
        return concat(parts, 1)
    y = concat([flatten(part) for part in parts], 1)
    net.flattened[y] = f"the route on line {cfg.block.line} joins maps of {' and '.join(sizes)}. {_CHANGE_SIZE}"
    return y


def _operand(cfg: Section, net: Network, x: Node) -> Node:
    """The layer that `from` names, which must broadcast to `x`."""
    (source,) = net.sources(cfg, "from", only_first=True)
    theirs, ours = ([net.nominal(dim) for dim in net.image(cfg, each)[1:]] for each in (source, x))
    if any(extent not in (1, wanted) for extent, wanted in zip(theirs, ours, strict=True)):
        raise cfg.error("from", f"from names a layer of {theirs}, which does not fit {ours}. Check its filters.")
    return source


def _product(cfg: Section, net: Network, source: Node, factor: Node, wanted: tuple) -> Node:
    if [net.nominal(dim) for dim in factor.shape[1:]] != [net.nominal(dim) for dim in wanted]:
        raise cfg.error("from", f"the layer before must be {shape_text(wanted)}, not {shape_text(factor.shape[1:])}.")
    return activate(cfg, net, source * factor)


def _map_size(net: Network, x: Node) -> str:
    return "x".join(str(net.nominal(dim)) for dim in x.shape[:1:-1]) or "no shape"


def _add_to_leading(x: Node, addend: Node) -> Node:
    channels, width = x.shape[1], addend.shape[1]
    if width == channels:
        return x + addend
    return concat([narrow(x, 1, 0, width) + addend, narrow(x, 1, width, channels - width)], 1)


def _shortcut_weights(cfg: Section, net: Network, terms: int, channels: int) -> np.ndarray | None:
    """[terms, channels], normalised, if the shortcut has any."""
    kind = cfg.word("weights_type", "none", ("none", "per_feature", "per_layer", "per_channel"))
    # AlexeyAB's fork misspelt this key at first.
    key = "weights_normalization" if "weights_normalization" in cfg else "weights_normalizion"
    normalisation = cfg.word(key, "none", ("none", "relu", "avg_relu", "softmax"))
    if kind == "none":
        return None
    shape = (terms, channels if kind == "per_channel" else 1)
    weights = np.ones(shape) if cfg.flag("dontload") else net.weights.take("scale", *shape).astype("f8")
    if normalisation != "none":
        weights = np.exp(weights - weights.max(0)) if normalisation == "softmax" else np.maximum(weights, 0.001)
        weights = weights / (1e-4 + weights.sum(0))
    return np.broadcast_to(weights, (terms, channels))


def _ratios(net: Network, x: Node, source: Node) -> tuple[int, int] | None:
    """How many times larger the source is, and how many times smaller, if both axes agree."""
    pairs = [
        (net.nominal(ours), net.nominal(theirs)) for ours, theirs in zip(x.shape[2:], source.shape[2:], strict=True)
    ]
    ratios = {(max(1, theirs // ours), max(1, ours // theirs)) for ours, theirs in pairs}
    return ratios.pop() if len(ratios) == 1 else None


def _unequal_maps(net: Network, x: Node, source: Node) -> str:
    return f"the shortcut adds a map of {_map_size(net, source)} to one of {_map_size(net, x)}"


def _check_could_stride(cfg: Section, net: Network, x: Node, source: Node, sources: int) -> None:
    """AlexeyAB's fork had pjreddie's strided shortcut until 2020, when it gained weights and several sources."""
    problem = _unequal_maps(net, x, source)
    if _ratios(net, x, source) in (None, (1, 1)):
        raise cfg.error("from", f"{problem}. {_CHANGE_SIZE}.")
    if sources > 1 or cfg.text("weights_type") not in ("", "none"):
        raise cfg.error("from", f"{problem}, which no fork can do with weights or several sources. Check from.")
    if net.dialect == "hank" or net.is_pytorch:
        raise cfg.error("from", f"{problem}, which {net.dialect} cannot do. Check from, or leave out --dialect.")
    if net.dialect is None:
        raise StridedShortcut
    cfg.note("from", problem, "read as AlexeyAB's fork did before 2020, with a stride")


def _strided_shortcut(cfg: Section, net: Network, x: Node, source: Node) -> Node:
    """`alpha * x + beta * source` in the cells where the two meet, and `x` elsewhere."""
    ratios = _ratios(net, x, source)
    if ratios is None:
        raise cfg.error("from", f"{_unequal_maps(net, x, source)}. {_CHANGE_SIZE}.")
    down, up = ratios
    met = narrow(x, 1, 0, source.shape[1])
    for axis in (2, 3):
        ours, theirs = x.shape[axis], source.shape[axis]
        count = min(static((ours, theirs))) if is_static((ours, theirs)) else theirs // down
        source = narrow(source, axis, 0, count, down)
        met = narrow(met, axis, 0, count, up)
    change = source * cfg.number("beta", 1)
    if (alpha := cfg.number("alpha", 1)) != 1:
        change += met * (alpha - 1)
    if up > 1:
        channels = net.image(cfg, change)[1]
        first_cell = np.zeros((channels, 1, up, up), "f4")
        first_cell[..., 0, 0] = 1
        change = ops.ConvTranspose(first_cell, np.zeros(channels, "f4"), Window.square(up, up), channels)(change)
    if is_static(x.shape[2:]):
        missing = static(ours - theirs for ours, theirs in zip(x.shape[2:], change.shape[2:], strict=True))
        change = pad_spatial(change, [(0, count) for count in missing])
    return _add_to_leading(x, change)
