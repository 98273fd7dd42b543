"""Sections that pool, resample or normalise one layer."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from convchain.importers.darknet.activations import activate
from convchain.importers.darknet.kinds import DARKNET, KINDS, MODERN, ORIGINAL, PYTORCH, YOLOR, layer
from convchain.importers.darknet.network import Network
from convchain.importers.darknet.section import Section
from convchain.importers.darknet.tree import read_tree
from convchain.ir import Node, Op, Window, ops
from convchain.ir.build import concat, flatten, narrow, pad_axis, pad_spatial, reshape, shuffle_channels, transpose
from convchain.ir.dims import ceil_div, exact_quotient
from convchain.ir.graph import LARGEST_FLOAT

_STRIDE_PAIR = re.compile(r"([1-9][0-9]{0,5}), *([1-9][0-9]{0,5})")


def strides(cfg: Section) -> tuple[int, int]:
    """Down and across."""
    stride, second = _stride_pair(cfg)
    down, across = (cfg.integer(key, 0) for key in ("stride_y", "stride_x"))
    return down if down > 0 else stride, across if across > 0 else second


def _stride_pair(cfg: Section) -> tuple[int, int]:
    """The darknet-ocr fork gives a maxpool two strides, as in `stride=2,1`. The other forks read only the first."""
    pair = _STRIDE_PAIR.fullmatch(cfg.text("stride"))
    down, across = map(int, pair.groups()) if pair else (cfg.integer("stride", 1, least=1),) * 2
    if down != across:
        if cfg.dialect or KINDS[cfg.block.name].name != "maxpool":
            raise cfg.error(
                "stride",
                f"{cfg.dialect or 'Darknet'} does not read the second number of stride={down},{across} here. "
                f"Write stride={down}. If it means {down} down and {across} across, also add stride_x={across}"
                + (" and leave out --dialect." if cfg.dialect else "."),
            )
        cfg.note("stride", "only the darknet-ocr fork has two strides", f"read as {down} down and {across} across")
    return down, across


def fitted(window: Window, x: Node) -> Window:
    """The window with the padding at its far ends as Darknet's size formula implies it.

    That formula divides toward zero, so a window that overhangs the map by less than a stride gives one cell.
    """
    pads = []
    for extent, (before, after), span, stride in zip(
        x.shape[2:], window.pads, window.spans, window.strides, strict=True
    ):
        room = extent + before + after - span
        if isinstance(room, int) and -stride < room < 0:
            after -= room
        elif isinstance(room, int) and room >= 0 and after >= span:
            after = max(after - room % stride, 0)  # unused padding would be refused as an empty window
        pads.append((before, after))
    return replace(window, pads=tuple(pads))


def antialiased(cfg: Section, net: Network, window: Window, apply: Callable[[Window], Node]) -> Node:
    """`apply(window)`, or with `antialiasing` that at stride 1 and then a blur at the stride."""
    mode = cfg.integer("antialiasing", 0)
    if not mode:
        return apply(window)
    sharp = apply(replace(window, strides=(1, 1)))
    channels = net.image(cfg, sharp)[1]
    taps = np.array([1, 1], "f4") / 2 if mode == 2 else np.array([1, 2, 1], "f4") / 4
    blur = replace(Window.square(len(taps), pad=0 if mode == 2 else 1), strides=window.strides)
    kernel = np.tile(np.outer(taps, taps), (channels, 1, 1, 1))
    y = ops.Conv(kernel, np.zeros(channels, "f4"), fitted(blur, sharp), channels)(sharp)
    if y.shape != sharp.shape:
        net.unreferenceable[net.index] = "Darknet reads an antialiased layer with the shape from before its blur"
    return y


@layer(
    "maxpool max",
    "size stride padding strideH strideW",
    modern_keys="stride_x stride_y maxpool_depth out_channels antialiasing maxpool_zero_nonmax",
    pytorch_keys="size stride",
    forks=DARKNET + PYTORCH,
)
def maxpool(cfg: Section, net: Network, x: Node) -> Node:
    """Over a window or across channels. `maxpool_zero_nonmax` is refused."""
    batch, channels, height, width = net.image(cfg, x)
    if net.is_pytorch:
        return _pooled_as_in_pytorch(cfg, x, ops.MaxPool)
    if cfg.flag("maxpool_zero_nonmax"):
        net.refuse_if_read(cfg, "maxpool_zero_nonmax", "maxpool_zero_nonmax acts only on Darknet's GPU path.")
    if not cfg.flag("maxpool_depth"):
        return antialiased(cfg, net, _pooling_window(cfg), lambda window: ops.MaxPool(fitted(window, x))(x))
    kept = cfg.count("out_channels", 1)
    if cfg.flag("antialiasing") or kept > channels:
        raise cfg.error(
            "maxpool_depth",
            f"with antialiasing, or too many out_channels ({kept} of {channels}), the result is meaningless.",
        )
    padded = pad_axis(x, 1, 0, -channels % kept, -LARGEST_FLOAT)
    rounds = reshape(padded, batch, ceil_div(channels, kept), kept, height * width)
    return reshape(ops.ReduceMax((1,))(rounds), batch, kept, height, width)


@layer(
    "local_avgpool local_avg", "size stride stride_x stride_y padding", pytorch_keys="size stride", forks=MODERN + YOLOR
)
def local_avgpool(cfg: Section, net: Network, x: Node) -> Node:
    """The mean of each window's real pixels."""
    net.image(cfg, x)
    if net.is_pytorch:
        return _pooled_as_in_pytorch(cfg, x, partial(ops.AvgPool, counts_padding=True))
    return ops.AvgPool(fitted(_pooling_window(cfg), x))(x)


@layer("avgpool avg", forks=DARKNET + YOLOR)
def avgpool(cfg: Section, net: Network, x: Node) -> Node:
    """Always global."""
    net.image(cfg, x)
    return ops.ReduceMean((2, 3))(x)


@layer("upsample", "stride scale", pytorch_keys="stride", forks=DARKNET + PYTORCH)
def upsample(cfg: Section, net: Network, x: Node) -> Node:
    """Nearest neighbour. A negative stride sums blocks."""
    batch, channels, height, width = net.image(cfg, x)
    stride, scale = cfg.integer("stride", 2), cfg.number("scale", 1)
    if stride > 0:
        return ops.Upsample((stride, stride))(x) * scale
    if stride == 0:
        raise cfg.error("stride", "stride must not be 0.")
    side = -stride
    _require_multiples(cfg, net, x, side)
    whole_blocks = reshape(x, batch, channels, height // side * side, width // side * side)
    return ops.AvgPool(Window.square(side, side))(whole_blocks) * (scale * side**2)


@layer("reorg", "stride reverse", pjreddie_keys="flatten extra", pytorch_keys="stride", forks=ORIGINAL + YOLOR)
def reorg(cfg: Section, net: Network, x: Node) -> Node:
    """YOLOv2's permutation, which is not space-to-depth. `yolor` has its own."""
    batch, channels, height, width = net.image(cfg, x)
    if net.is_pytorch:  # always by 2, with the cell below before the cell to the right
        _require_multiples(cfg, net, x, 2)
        blocks = ops.SpaceToDepth(2)(x)
        return concat([narrow(blocks, 1, block * channels, channels) for block in (0, 2, 1, 3)], 1)
    stride, reverse = cfg.integer("stride", 1, least=1), cfg.flag("reverse")
    if extra := cfg.integer("extra", 0, least=0):
        if cfg.flag("flatten"):
            raise cfg.error("extra", "with both extra and flatten, Darknet reads past the end of its input.")
        return pad_axis(flatten(x), 1, 0, extra)
    shape = _reorg_shape(cfg, net, x, stride, reverse)
    if cfg.flag("flatten"):
        pixels = height * width
        planes = reshape(x, batch, pixels, channels) if reverse else reshape(x, batch, channels, pixels)
        return reshape(transpose(planes, 0, 2, 1), *shape)
    if reverse:
        return ops.DepthToSpace(stride)(x)
    reread = reshape(x, *_reorg_shape(cfg, net, x, stride, reverse=True))
    return reshape(ops.SpaceToDepth(stride)(reread), *shape)


@layer("reorg3d", "stride reverse", forks=MODERN)
def reorg3d(cfg: Section, net: Network, x: Node) -> Node:
    """Space-to-depth."""
    net.image(cfg, x)
    stride, reverse = cfg.integer("stride", 1, least=1), cfg.flag("reverse")
    shape = _reorg_shape(cfg, net, x, stride, reverse)
    if not reverse:
        return ops.SpaceToDepth(stride)(x)
    if shape[1] % stride**2:
        raise cfg.error("stride", f"in reverse it needs a multiple of {stride**4} channels, not {x.shape[1]}.")
    return reshape(ops.DepthToSpace(stride)(reshape(x, *shape)), *shape)


@layer("channel_shuffle", "groups", forks=("alexeyab",))
def channel_shuffle(cfg: Section, net: Network, x: Node) -> Node:
    """Interleaves the groups of channels. From darknet.CG."""
    channels, groups = net.image(cfg, x)[1], cfg.count("groups", 2)
    if channels % groups:
        raise cfg.error("groups", f"groups={groups} does not divide {channels} channels.")
    return shuffle_channels(x, groups)


@layer("crop", "crop_height crop_width noadjust", inert_keys="flip saturation exposure shift", forks=ORIGINAL)
def crop(cfg: Section, net: Network, x: Node) -> Node:
    """The centre, mapped to `2x - 1`. An odd margin rounds down, as on Darknet's CPU path."""
    net.image(cfg, x)
    for axis, key in ((2, "crop_height"), (3, "crop_width")):
        kept = cfg.integer(key, 1, least=1)
        margin = x.shape[axis] - kept
        if net.nominal(margin) < 0:
            raise cfg.error(
                key, f"{key}={kept} exceeds the map's {net.nominal(x.shape[axis])}. Choose a larger --size."
            )
        if net.nominal(margin) % 2:
            cfg.note(key, "the margin is odd, where AlexeyAB's GPU path interpolates", "rounded down")
        x = narrow(x, axis, margin // 2, kept)
    return x if cfg.flag("noadjust") else x * 2 - 1


@layer("softmax soft", "groups temperature tree spatial", inert_keys="noloss")
def softmax(cfg: Section, net: Network, x: Node) -> Node:
    """Over the flat input, in groups or along a tree. `spatial` is refused."""
    if cfg.flag("spatial"):
        net.refuse_if_read(cfg, "spatial", "spatial=1 acts only on Darknet's GPU path, so the model has no one result.")
    temperature = cfg.number("temperature", 1)
    if temperature <= 0:
        raise cfg.error("temperature", "temperature must be positive.")
    flat = flatten(x) * (1 / temperature)
    if "tree" in cfg:
        tree = read_tree(cfg, net, flat.shape[1])
        y = tree.softmax(flat)
        net.class_parents[y] = tree.parents
        return y
    groups = cfg.integer("groups", 1, least=1)
    run = exact_quotient(flat.shape[1], groups)
    if run is None:
        raise cfg.error("groups", f"groups={groups} does not divide the {flat.shape[1]} inputs.")
    return flatten(ops.Softmax(2)(reshape(flat, x.shape[0], groups, run))) if groups > 1 else ops.Softmax(1)(flat)


@layer("normalization lrn", "size alpha beta kappa", forks=ORIGINAL)
def normalization(cfg: Section, net: Network, x: Node) -> Node:
    """Darknet's own LRN, with the slip in its running sum."""
    batch, channels, height, width = net.image(cfg, x)
    size = cfg.integer("size", 5, least=1)
    if size // 2 > channels:
        raise cfg.error("size", f"size={size} makes Darknet read past the {channels} channels.")
    squares = x * x
    neighbours = Window((size, 1), (1, 1), (1, 1), (((size - 1) // 2, size // 2), (0, 0)))
    means = ops.AvgPool(neighbours, counts_padding=True)(reshape(squares, batch, 1, channels, height * width))
    sums = reshape(means, *x.shape) * size
    if size // 2 < channels:  # Darknet's running sum never adds this channel
        sums -= narrow(squares, 1, size // 2, 1)
    norms = sums * cfg.number("alpha", 0.0001) + cfg.number("kappa", 1)
    return x * ops.Pow()(norms, -cfg.number("beta", 0.75))


@layer("l2norm", forks=("pjreddie",))
def l2norm(cfg: Section, net: Network, x: Node) -> Node:
    """Each pixel over its length across channels."""
    net.image(cfg, x)
    return x / ops.Sqrt()(ops.ReduceSum((1,))(x * x))


@layer("logistic", forks=("pjreddie",))
def logistic(cfg: Section, net: Network, x: Node) -> Node:
    """The sigmoid."""
    return ops.Sigmoid()(x)


@layer("activation", "activation", forks=ORIGINAL)
def activation(cfg: Section, net: Network, x: Node) -> Node:
    """An activation on its own."""
    return activate(cfg, net, x)


@layer("cost", inert_keys="type scale ratio noobj thresh")
def cost(cfg: Section, net: Network, x: Node) -> Node:
    """Computes nothing. The output is the last layer before it."""
    return net.unreadable(cfg, x)


@layer("dropout", inert_keys="probability dropblock dropblock_size_rel dropblock_size_abs", forks=DARKNET + PYTORCH)
@layer("empty silence", forks=("alexeyab", *YOLOR))
def identity(cfg: Section, net: Network, x: Node) -> Node:
    """Passes its input on."""
    return x


def _pooling_window(cfg: Section) -> Window:
    size = cfg.integer("size", _stride_pair(cfg)[0], least=1)
    total = cfg.integer("padding", size - 1, least=0)  # of both sides; an odd cell goes last
    steps = strides(cfg)
    # The cfgs of darknet-ocr repeat their strides in these keys, which it does not read.
    for key, known_key, stride in zip(("strideH", "strideW"), ("stride_y", "stride_x"), steps, strict=True):
        if cfg.integer(key, stride) != stride:
            raise cfg.error(
                key,
                f"Darknet ignores {key}, and steps by {stride}. If the model was trained with {key}'s value, "
                f"rename the key {known_key} and give no --dialect; otherwise remove it.",
            )
    return Window((size, size), steps, (1, 1), ((total // 2, total - total // 2),) * 2)


def _pooled_as_in_pytorch(cfg: Section, x: Node, pool: Callable[[Window], Op]) -> Node:
    """With even padding. Only the 2x2 pool of stride 1 gets more, and that is real zeros, which can win a maximum."""
    window = _pooling_window(cfg)
    if window.kernel == (2, 2) and window.strides == (1, 1):
        return pool(window.unpadded)(pad_spatial(x, window.pads))
    return pool(replace(window, pads=tuple((before, before) for before, _ in window.pads)))(x)


def _require_multiples(cfg: Section, net: Network, x: Node, stride: int) -> None:
    height, width = (net.nominal(dim) for dim in x.shape[2:])
    if height % stride or width % stride:
        raise cfg.error("stride", f"the map is {width}x{height}, not multiples of {stride}. Choose another --size.")


def _reorg_shape(cfg: Section, net: Network, x: Node, stride: int, reverse: bool) -> tuple:
    batch, channels, height, width = net.image(cfg, x)
    if not reverse:
        _require_multiples(cfg, net, x, stride)
        return batch, channels * stride**2, height // stride, width // stride
    if channels % stride**2:
        raise cfg.error("stride", f"stride={stride} needs a multiple of {stride**2} channels, not {channels}.")
    return batch, channels // stride**2, height * stride, width * stride
