"""Convolutions and matrix products."""

from dataclasses import replace

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import Call, operator
from convchain.importers.onnx.operators.windows import auto_padded, check_pads_agree, declared_window, split_padding
from convchain.importers.onnx.values import as_node, check_growth, is_plain
from convchain.ir import Node, Window, ops
from convchain.ir.build import reshape, transpose
from convchain.ir.dims import is_static, shape_text, static, volume
from convchain.ir.ops.linear import swap_filters_and_channels


def with_channels(x: Node, channels: int) -> Node:
    """Weights settle a channel count that the model left open. It is then checked at run time."""
    return x if x.rank < 2 or is_static(x.shape[1:2]) else reshape(x, *x.type.with_extent(1, channels).shape)


def _kernel(call: Call) -> np.ndarray:
    weight = call.weights(1, "W")
    if weight.ndim < 3 or call.integers("kernel_shape", weight.shape[2:]) != weight.shape[2:]:
        raise ConvchainError(f"its weights of {shape_text(weight.shape)} do not fit its kernel_shape.")
    return weight


def _bias(call: Call, filters: int) -> np.ndarray:
    return call.flattened(call.weights(2, "B"), "B") if call.has(2) else np.zeros(filters, np.float32)


@operator("Conv")
def conv(call: Call) -> Node:
    weight, groups = _kernel(call), call.integer("group", 1)
    x = with_channels(call.node(), weight.shape[1] * groups)
    x, window = auto_padded(call, x, *declared_window(call, x, weight.shape[2:]), fill=0)
    return ops.Conv(weight, _bias(call, len(weight)), window, groups)(x)


@operator("ConvTranspose")
def conv_transpose(call: Call) -> Node:
    stored, groups = _kernel(call), call.integer("group", 1)
    channels, _, *kernel = stored.shape
    if groups < 1 or channels % groups:
        raise ConvchainError(f"{groups} groups do not divide its {channels} input channels.")
    weight = swap_filters_and_channels(stored, groups)
    x = with_channels(call.node(), channels)
    window, auto_pad = declared_window(call, x, tuple(kernel))
    crops = _crops(call, x, window, auto_pad)

    # Cells beyond the last that a tap reaches hold only the bias, which is what more taps of zeros give.
    more = [-(min(after, 0) // dilation) for (_, after), dilation in zip(crops, window.dilations, strict=True)]
    check_growth(np.add(weight.shape, [0, 0, *more]).tolist(), [weight])
    weight = np.pad(weight, [(0, 0), (0, 0), *((0, count) for count in more)])
    pads = tuple((before, after + n * d) for (before, after), n, d in zip(crops, more, window.dilations, strict=True))
    window = replace(window, kernel=weight.shape[2:], pads=pads)
    return ops.ConvTranspose(weight, _bias(call, len(weight)), window, groups)(x)


def _crops(call: Call, x: Node, window: Window, auto_pad: str) -> list[tuple[int, int]]:
    """What to cut from each side of the full result. A negative amount adds cells."""
    extra, target = call.integers("output_padding", (0,) * window.rank), call.integers("output_shape", ())
    if len(extra) != window.rank or min(extra) < 0 or len(target) not in (0, window.rank, x.rank):
        raise ConvchainError(f"its output_padding or output_shape does not fit its {window.rank} spatial axes.")
    unpadded = window.unpadded
    if not target and not auto_pad.startswith("SAME"):
        if auto_pad == "VALID":
            check_pads_agree(call, window, unpadded)
        return [(before, after - more) for (before, after), more in zip(window.pads, extra, strict=True)]

    wanted = target[-window.rank :] or [old * stride for old, stride in zip(x.shape[2:], window.strides, strict=True)]
    excess = [full - size for full, size in zip(unpadded.transposed_size(x.shape[2:]), wanted, strict=True)]
    if not is_static(excess):
        raise NeedsFixedShape("the padding for its output_shape")
    crops = []
    for cut, more in zip(static(excess), extra, strict=True):
        before, _ = static(split_padding(max(cut + more, 0), auto_pad))
        crops.append((before, cut - before))
    if not target:
        if min(np.add(static(excess), extra)) < 0:
            call.overrule_onnxruntime("a SAME kernel that is smaller than its stride")
        check_pads_agree(call, window, replace(window, pads=tuple((a, max(b, 0)) for a, b in crops)))
    return crops


def _dense(x: Node, weight: np.ndarray) -> Node:
    """`x @ weight.T`, over the last axis of `x`."""
    *outer, inputs = x.shape
    rows = with_channels(reshape(x, volume(outer), inputs), weight.shape[1])
    return reshape(ops.Dense(weight, np.zeros(len(weight), np.float32))(rows), *outer, len(weight))


def _matrix(call: Call, index: int, name: str) -> Node:
    x = call.node(index)
    if x.rank > 2 and (index == 0 or volume(x.shape[:-2]) == 1):
        # Caffe's InnerProduct flattens its input, and keeps its weights as [1, 1, outputs, inputs].
        shape = x.shape[-2:] if index else (x.shape[0], volume(x.shape[1:]))
        call.repair(f"its input {name} is {shape_text(x.shape)}, not a matrix", f"read as {shape_text(shape)}")
        x = reshape(x, *shape)
    if x.rank != 2:
        raise ConvchainError(f"its input {name} must be a matrix, not {shape_text(x.shape)}.")
    return x


@operator("Gemm")
def gemm(call: Call) -> Node:
    call.ignore("broadcast")
    a = call.node() if call.version >= 29 else _matrix(call, 0, "A")  # from opset 29, A has any rank
    b, is_transposed = _matrix(call, 1, "B"), call.integer("transB", 0)
    if call.integer("transA", 0) and a.rank > 1:
        a = transpose(a, *range(a.rank - 2), a.rank - 1, a.rank - 2)
    if is_plain(call.value(1)):
        weight = call.weights(1, "B").reshape(static(b.shape))
        product = _dense(a, weight if is_transposed else np.ascontiguousarray(weight.T))
    else:
        product = _product(a, transpose(b, 1, 0) if is_transposed else b)
    alpha, beta = call.real("alpha", 1), call.real("beta", 1)
    y = product if alpha == 1 else product * alpha
    if not call.has(2) or not beta:
        return y
    bias = call.node(2)
    if bias.rank > max(y.rank, 2):
        bias = as_node(call.flattened(call.weights(2, "C"), "C"))
    return y + bias * beta


@operator("MatMul")
def matmul(call: Call) -> Node:
    a, b = call.node(), call.node(1)
    if b.rank == 2 and is_plain(call.value(1)):
        return _dense(a, np.ascontiguousarray(call.weights(1, "B").T))
    return _product(a, b)


def _product(a: Node, b: Node) -> Node:
    """NumPy's matmul, which also takes vectors."""
    y = ops.MatMul()(reshape(a, 1, *a.shape) if a.rank == 1 else a, reshape(b, *b.shape, 1) if b.rank == 1 else b)
    return reshape(y, *y.shape[:-2], *y.shape[-2:-1] * (a.rank > 1), *y.shape[-1:] * (b.rank > 1))
