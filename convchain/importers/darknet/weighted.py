"""Sections that read the weights file."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from convchain.importers.darknet.activations import activate
from convchain.importers.darknet.kinds import DARKNET, ORIGINAL, PYTORCH, YOLOR, layer
from convchain.importers.darknet.network import Network
from convchain.importers.darknet.pooling import antialiased, fitted, strides
from convchain.importers.darknet.section import Section
from convchain.importers.darknet.weights import EPSILON, ByteCounter, Weights
from convchain.ir import Node, ShapeError, Window, constant, ops
from convchain.ir.build import flatten, pad_spatial, patches, per_channel, reshape, step, transpose
from convchain.ir.dims import is_static, static
from convchain.ir.graph import LARGEST_FLOAT

_PYTORCH_EPSILON = 1e-4  # of batch norm, in the trainers that read cfgs
_LOADING_KEYS = "dontload dontloadscales"
_MAX_PATCH_KERNEL = 1 << 26  # elements of the convolution that cuts a local layer's input into patches


@layer(
    "convolutional conv",
    f"filters size stride pad padding groups batch_normalize activation flipped xnor binary {_LOADING_KEYS}",
    modern_keys="stride_x stride_y dilation cbn antialiasing share_index bin_output coordconv",
    pjreddie_keys="numload",
    pytorch_keys="filters size stride stride_x stride_y pad groups batch_normalize activation",
    forks=DARKNET + PYTORCH,
)
def convolutional(cfg: Section, net: Network, x: Node) -> Node:
    """Dense, grouped, dilated, shared or XNOR. `binary`, `coordconv` and `numload` are refused."""
    for key in ("binary", "coordconv"):
        if cfg.flag(key):
            net.refuse_if_read(cfg, key, f"{key}=1 acts only on Darknet's GPU path, so the model has no one result.")
    channels, filters = net.image(cfg, x)[1], cfg.count("filters", 1)
    if cfg.integer("numload", 0) not in (0, filters):
        raise cfg.error("numload", "numload leaves some filters random, so the layer has no defined result.")
    if net.is_pytorch and "stride" in cfg and set(strides(cfg)) != {cfg.integer("stride", 1)}:
        raise cfg.error("stride", f"beside stride, {net.dialect} ignores stride_x and stride_y. Remove those.")
    xnor = cfg.flag("xnor")
    groups = max(cfg.integer("groups", 1), 1)
    if xnor and groups > 1:
        net.require_dialect(cfg, "groups", "AlexeyAB drops the groups of an xnor layer and pjreddie keeps them")
        if not net.is_pjreddie:
            cfg.note("groups", f"{net.dialect} does not read groups in an xnor layer", "ignored")
            groups = 1
    if channels % groups or filters % groups:
        raise cfg.error("groups", f"groups={groups} must divide {channels} input channels and {filters} filters.")
    if net.is_pjreddie and groups > 1 and cfg.flag("flipped"):
        raise cfg.error("flipped", "pjreddie's Darknet scrambles the weights of a flipped layer that has groups.")
    window = _convolution_window(cfg)
    if xnor and not net.is_pjreddie and (max(window.dilations) > 1 or cfg.flag("antialiasing")):
        raise cfg.error(
            "xnor", "Darknet's xnor inference skips dilation and antialiasing, so the model has no one result."
        )

    shape = (filters, channels // groups, *window.kernel)
    shares = "share_index" in cfg
    conv, finish = (_shared_parameters if shares else _parameters)(cfg, net, shape)
    net.convolutions[net.index] = conv, finish

    def convolve(window: Window) -> Node:
        op = replace(conv, window=window if xnor else fitted(window, x), groups=groups)
        y = finish(_xnor(cfg, net, op, x) if xnor else op(x))
        if xnor and cfg.flag("bin_output") and net.index not in net.read_as_floats:
            return y
        return activate(cfg, net, y, "logistic", kind="convolutional")

    return antialiased(cfg, net, window, convolve)


@layer("depthwise_convolutional", f"size stride pad padding batch_normalize activation {_LOADING_KEYS}", forks=ORIGINAL)
def depthwise_convolutional(cfg: Section, net: Network, x: Node) -> Node:
    """One filter for each channel. A patch for MobileNets adds it to either fork."""
    channels, window = net.image(cfg, x)[1], _convolution_window(cfg)
    conv, finish = _parameters(cfg, net, (channels, 1, *window.kernel))
    y = finish(replace(conv, window=fitted(window, x), groups=channels)(x))
    return activate(cfg, net, y, "logistic", kind="convolutional")


@layer(
    "deconvolutional deconv",
    f"filters size stride pad padding batch_normalize activation {_LOADING_KEYS}",
    forks=("pjreddie",),
)
def deconvolutional(cfg: Section, net: Network, x: Node) -> Node:
    """Transposed convolution."""
    channels, filters = net.image(cfg, x)[1], cfg.count("filters", 1)
    window, weights = _convolution_window(cfg), _source(cfg, net)
    bias = weights.take("bias", filters)
    finish = _bias_or_norm(cfg, net, bias)
    kernel = weights.take("kernel", channels, filters, *window.kernel).swapaxes(0, 1)
    y = finish(ops.ConvTranspose(kernel, _no_bias(filters), window)(x))
    return activate(cfg, net, y, "logistic")


@layer("connected conn", f"output batch_normalize activation {_LOADING_KEYS}")
def connected(cfg: Section, net: Network, x: Node) -> Node:
    """Fully connected. Needs a fixed size unless its input is pooled."""
    outputs, weights = cfg.count("output", 1), _source(cfg, net)
    (inputs,) = fixed_extents(cfg, flatten(x))
    bias = weights.take("bias", outputs)
    if net.header.transposed:
        kernel = weights.take("kernel", inputs, outputs).T
    else:
        kernel = weights.take("kernel", outputs, inputs)
    y = _bias_or_norm(cfg, net, bias)(ops.Dense(kernel, _no_bias(outputs))(flatten(x)))
    return reshape(activate(cfg, net, y, "logistic"), *y.shape, 1, 1)


@layer("local", "filters size stride pad activation dontload", forks=ORIGINAL)
def local(cfg: Section, net: Network, x: Node) -> Node:
    """A convolution with its own kernel at each position. Needs a fixed size."""
    batch, channels, *_ = net.image(cfg, x)
    filters, size = cfg.count("filters", 1), cfg.integer("size", 1, least=1)
    pad = cfg.integer("pad", 0, least=0)
    if pad and 2 * pad != size - 1:
        raise cfg.error("pad", f"Darknet scrambles the output of size={size} with pad={pad}.")
    if channels * size**4 > _MAX_PATCH_KERNEL:
        raise cfg.error("size", f"size={size} on {channels} channels is too large for a local layer.")
    window, weights = Window.square(size, cfg.integer("stride", 1, least=1), pad), _source(cfg, net)
    _, height, width = fixed_extents(cfg, ops.MaxPool(window)(x))
    bias = weights.take("bias", filters, height, width)
    kernels = weights.take("kernel", height * width * filters, channels * window.taps)

    columns = transpose(reshape(patches(channels, window)(x), batch, channels * window.taps, height * width), 2, 1, 0)
    products = ops.MatMul()(kernels.reshape(height * width, filters, -1), columns)
    y = reshape(transpose(products, 2, 1, 0), batch, filters, height, width) + bias[None]
    return activate(cfg, net, y, "logistic")


@layer("batchnorm", "dontload", forks=ORIGINAL)
def batchnorm(cfg: Section, net: Network, x: Node) -> Node:
    """Batch norm on its own. pjreddie's has no bias."""
    channels = net.image(cfg, x)[1]
    loaded = not cfg.flag("dontload")
    bias = net.weights.take("bias", channels) if loaded and not net.is_pjreddie else _no_bias(channels)
    return _norm(net, bias, loaded)(x)


@layer("implicit_add", "filters", forks=YOLOR)
@layer("implicit_mul", "filters", forks=YOLOR)
@layer("implicit", "filters atoms dontload", inert_keys="mean std", forks=("alexeyab",))
def implicit(cfg: Section, net: Network, x: Node) -> Node:
    """A learned constant."""
    shape = (cfg.count("filters", 128), cfg.count("atoms", 1), 1)
    values = constant(_source(cfg, net).take("scale", *shape)[None])
    return ops.Expand((x.shape[0], *shape))(values)


def _convolution_window(cfg: Section) -> Window:
    size = cfg.integer("size", 1, least=1)
    pad = size // 2 if cfg.flag("pad") else cfg.integer("padding", 0, least=0)
    dilation = cfg.integer("dilation", 1, least=1) if size > 1 else 1
    if dilation > 1 and 2 * pad != size - 1:
        raise cfg.error(
            "dilation", f"Darknet scrambles a dilated layer whose padding is not (size - 1) / 2: {pad} for size={size}."
        )
    return Window((size, size), strides(cfg), (dilation, dilation), ((pad * dilation, pad * dilation),) * 2)


def _parameters(cfg: Section, net: Network, shape: tuple[int, ...]) -> tuple[ops.Conv, Callable[[Node], Node]]:
    weights = _source(cfg, net)
    finish = _bias_or_norm(cfg, net, weights.take("bias", shape[0]))
    kernel = weights.take("kernel", *shape)
    if cfg.flag("flipped"):
        kernel = kernel.reshape(-1, shape[0]).T.reshape(shape)
    return ops.Conv(kernel, _no_bias(shape[0]), Window.square(shape[-1])), finish


def _shared_parameters(cfg: Section, net: Network, shape: tuple[int, ...]) -> tuple[ops.Conv, Callable[[Node], Node]]:
    index = net.earlier_index(cfg, "share_index", cfg.integer("share_index", 0))
    if index not in net.convolutions or net.convolutions[index][0].weight.shape != shape:
        raise cfg.error("share_index", f"share_index must name a convolution with weights of {list(shape)}.")
    if index in net.undefined:
        net.undefined[net.index] = net.undefined[index]
    return net.convolutions[index]


def _xnor(cfg: Section, net: Network, conv: ops.Conv, x: Node) -> Node:
    if any(conv.weight.strides):  # a ByteCounter's placeholder has strides of 0, and must not be copied
        magnitudes = np.abs(conv.weight).mean(axis=(1, 2, 3), keepdims=True)
        conv = replace(conv, weight=np.where(conv.weight > 0, magnitudes, -magnitudes))
    signs = step(x, 0, 1, -1)
    if conv.window.is_padded:
        net.require_dialect(cfg, "xnor", "AlexeyAB pads an xnor layer with -1 and pjreddie with 0")
        if not net.is_pjreddie:
            signs = pad_spatial(signs, conv.window.pads, -1)
            conv = replace(conv, window=conv.window.unpadded)
    return conv(signs)


def _bias_or_norm(cfg: Section, net: Network, bias: np.ndarray) -> Callable[[Node], Node]:
    if cfg.flag("batch_normalize") or cfg.flag("cbn"):
        return _norm(net, bias, loaded=not (cfg.flag("dontloadscales") or cfg.flag("dontload")))
    return lambda x: x + per_channel(bias, x)


def _norm(net: Network, bias: np.ndarray, loaded: bool) -> Callable[[Node], Node]:
    scale, mean, variance = (
        net.weights.take(role, len(bias)).astype("f8") if loaded else np.broadcast_to(initial, len(bias))
        for role, initial in (("scale", 1.0), ("mean", 0.0), ("variance", 0.0))
    )
    # The variance of a dead channel may have decayed to just below zero.
    epsilon = _PYTORCH_EPSILON if net.is_pytorch else EPSILON
    gain = scale / (np.sqrt(variance.clip(0)) + 1e-6 if net.is_pjreddie else np.sqrt(variance + epsilon))
    shift = bias - mean * gain
    if np.abs([gain, shift]).max() > LARGEST_FLOAT:
        raise ShapeError("its batch norm overflows float32. The weights are damaged, or training diverged.")
    return lambda x: x * per_channel(gain, x) + per_channel(shift, x)


def _no_bias(filters: int) -> np.ndarray:
    return np.broadcast_to(np.float32(0), filters)


def fixed_extents(cfg: Section, x: Node) -> tuple[int, ...]:
    if not is_static(x.shape[1:]):
        raise cfg.error(None, f"the weights of [{cfg.block.name}] fit one input size, so --size cannot be dynamic.")
    return static(x.shape[1:])


def _source(cfg: Section, net: Network) -> Weights:
    if not cfg.flag("dontload"):
        return net.weights
    net.refuse_if_read(cfg, "dontload", "dontload=1 leaves this layer random, yet an output needs it.")
    return ByteCounter()
