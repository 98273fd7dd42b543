"""Turns `auto_pad` and `ceil_mode` into the explicit padding of the IR."""

from dataclasses import replace

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import Call
from convchain.importers.onnx.repairs import EXPORT_AGAIN
from convchain.ir import Dim, Node, Window
from convchain.ir.build import narrow, pad_axis
from convchain.ir.dims import ceil_div, static


def declared_window(call: Call, x: Node, kernel: tuple[int, ...]) -> tuple[Window, str]:
    """The window with the pads that the node lists, and its `auto_pad`."""
    rank = len(kernel)
    auto_pad = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = call.integers("pads", (0,) * 2 * rank)
    if len(pads) == rank:
        call.repair(f"it has {rank} pads, not {2 * rank}", "each is used on both sides")
        pads *= 2
    if len(pads) != 2 * rank:
        raise ConvchainError(f"it has {len(pads)} pads for {rank} axes, and needs two for each.")
    strides, dilations = (call.integers(name, (1,) * rank) for name in ("strides", "dilations"))
    window = Window(kernel, strides, dilations, tuple(zip(pads[:rank], pads[rank:], strict=True)))
    window.spatial_shape(x.type)
    return window, auto_pad


def check_pads_agree(call: Call, declared: Window, automatic: Window) -> None:
    """A node may have `pads` or `auto_pad`. Having both is harmless only if they agree."""
    if declared.is_padded and declared.pads != automatic.pads:
        raise ConvchainError(f"its pads contradict its auto_pad. {EXPORT_AGAIN}")
    if declared.is_padded:
        call.repair("it has both pads and auto_pad", "they agree, and are applied once")


def split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """The odd cell goes last only for SAME_UPPER."""
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


def auto_padded(call: Call, x: Node, window: Window, auto_pad: str, fill: float) -> tuple[Node, Window]:
    """Where the padding depends on a dynamic extent, the window cannot hold it, and `x` is padded instead."""
    if auto_pad == "NOTSET":
        return x, window
    pads: list = [(0, 0)] * window.rank
    for axis, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True)):
        if auto_pad != "VALID":
            x, pads[axis] = _same(x, axis + 2, span, stride, auto_pad, fill)
    automatic = replace(window, pads=tuple(pads))
    check_pads_agree(call, window, automatic)
    return x, automatic


def _same(x: Node, axis: int, span: int, stride: int, auto_pad: str, fill: float) -> tuple[Node, tuple[Dim, Dim]]:
    extent = x.shape[axis]
    covered = (ceil_div(extent, stride) - 1) * stride + span
    if isinstance(total := covered - extent, int):
        return x, split_padding(max(total, 0), auto_pad)
    least, most = (split_padding(max(total, 0), auto_pad) for total in (span - stride, span - 1))
    if least[0] == most[0]:  # spare padding at the end adds no window
        return x, most
    if span < stride:
        raise NeedsFixedShape("its padding")
    widest = pad_axis(x, axis, static(most)[0], static(most)[1], fill)
    return narrow(widest, axis, most[0] - split_padding(covered - extent, auto_pad)[0], covered), (0, 0)


def rounding_up(window: Window, x: Node) -> Window:
    """The window that also gives the partial last result, unless that would start in the padding."""
    pads = []
    for extent, (before, after), span, stride in zip(
        x.shape[2:], window.pads, window.spans, window.strides, strict=True
    ):
        most = max(after, min(after + stride - 1, span - 1))
        spare = (extent + before + most - span) % stride if isinstance(extent, int) else 0
        pads.append((before, max(after, most - spare)))
    return replace(window, pads=tuple(pads))
