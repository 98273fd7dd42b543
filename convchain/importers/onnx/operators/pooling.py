"""Pooling over windows."""

from dataclasses import replace

import numpy as np

from convchain.importers.onnx.assumptions import NeedsFixedShape, require
from convchain.importers.onnx.call import Call, Unsupported, operator
from convchain.importers.onnx.operators.quantized import also_on_bytes
from convchain.importers.onnx.operators.windows import auto_padded, declared_window, rounding_up
from convchain.ir import Node, Window, ops
from convchain.ir.build import cast, filled, pad_spatial, reshape
from convchain.ir.dims import volume
from convchain.ir.unpooling import max_mask, unpooled

_WHOLE_FLOATS = 1 << 24  # float32 holds every whole number up to this one


def _window(call: Call, x: Node, fill: float) -> tuple[Node, Window, Window]:
    """The input, the window with its real padding, and the same with the overhang of `ceil_mode` too."""
    window, auto_pad = declared_window(call, x, call.integers("kernel_shape"))
    x, window = auto_padded(call, x, window, auto_pad, fill)
    is_same = auto_pad.startswith("SAME")
    if is_same and (window.spans != window.kernel or max(np.subtract(window.strides, window.spans)) > 1):
        call.overrule_onnxruntime("SAME pooling with dilations or with gaps between the windows")
    rounds_up = call.integer("ceil_mode", 0) and not is_same
    return x, window, rounding_up(window, x) if rounds_up else window


@operator("MaxPool")
@also_on_bytes
def max_pool(call: Call) -> list[Node]:
    given, by_columns = call.node(), call.integer("storage_order", 0)
    x, _, window = _window(call, given, -np.inf)
    y = ops.MaxPool(window)(x)
    if not any(call.wanted[1:]):
        return [y]
    if x is not given:
        raise NeedsFixedShape("the padding before its indices")
    return [y, _indices(call, x, window, by_columns)]


def _indices(call: Call, x: Node, window: Window, by_columns: int) -> Node:
    """Where in the whole tensor each window's first maximum lies."""
    size, cells = x.shape[2:], volume(x.shape[2:])
    if window.taps == 1 and window.output_size(size) == size and not by_columns:  # how PyTorch finds each plane's start
        return reshape(ops.Range(0, volume(x.shape), "int64")(), *x.shape)
    require(_WHOLE_FLOATS - cells)
    planes = reshape(ops.Range(0, volume(x.shape[:2]), "int64")(), *x.shape[:2], *[1] * window.rank)
    found, first_cells = (max_mask(each, window, bool(by_columns)) for each in (x, filled(0, (1, 1, *size))))
    mask = ops.Max()(found, first_cells)  # a window of only -inf finds nothing
    indices = planes * ops.Range(cells, 1, "int64")() + cast(mask, "int64")
    if not by_columns:
        call.context.unpoolers[indices] = lambda values: unpooled(reshape(values, *mask.shape), mask, window, size)
    return indices


@operator("AveragePool")
def average_pool(call: Call) -> Node:
    given, counts_padding = call.node(), bool(call.integer("count_include_pad", 0))
    x, padded, whole = _window(call, given, 0)
    if x is not given and not counts_padding:
        ones = filled(1, (1, 1, *given.shape[2:]))
        return ops.AvgPool(whole)(x) / ops.AvgPool(whole)(_window(call, ones, 0)[0])
    if counts_padding and whole != padded:  # the overhang never counts
        if max(whole.dilations) > 1:
            raise Unsupported(
                "with dilations, ceil_mode and count_include_pad together, ONNX's own test and onnxruntime divide "
                "the last window differently."
            )
        overhang = tuple((0, a[1] - b[1]) for a, b in zip(whole.pads, padded.pads, strict=True))
        return ops.AvgPool(replace(whole, pads=overhang))(pad_spatial(x, padded.pads))
    return ops.AvgPool(whole, counts_padding)(x)


@operator("MaxRoiPool")
def max_roi_pool(call: Call) -> Node:
    bins, scale = call.integers("pooled_shape"), call.real("spatial_scale", 1)
    if len(bins) != 2 or scale <= 0:
        raise Unsupported("it needs a pooled_shape of two numbers, and a spatial_scale above 0.")
    return ops.RoiMaxPool((bins[0], bins[1]), scale)(call.node(), call.node(1))


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call) -> Node:
    x, kind = call.node(), ops.ReduceMax if call.step.operator == "GlobalMaxPool" else ops.ReduceMean
    return kind(tuple(range(2, x.rank)))(x)


@operator("LpPool", "GlobalLpPool")
def lp_pool(call: Call) -> Node:
    power = call.real("p", 2)
    powers = ops.Pow()(ops.Abs()(call.node()), power)
    if call.step.operator == "GlobalLpPool":
        return ops.Pow()(ops.ReduceSum(tuple(range(2, powers.rank)))(powers), 1 / power)
    x, _, window = _window(call, powers, 0)
    return ops.Pow()(ops.AvgPool(window, counts_padding=True)(x) * window.taps, 1 / power)
