"""Reads back the Relay text that convchain writes, so that it can be verified without a TVM that has Relay.

It knows those operators and attributes alone, and is no importer for other people's Relay.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from convchain.artifact.metadata import MODULE_MARKER, Metadata
from convchain.errors import ConvchainError
from convchain.importers.files import read_text
from convchain.ir import Graph, Node, Op, Origin, ShapeError, TensorType, Window, at, constant, ops
from convchain.ir.build import along, concat, narrow, per_channel, reshape, reverse, transpose
from convchain.ir.dims import ceil_div, static
from convchain.ir.signature import Arrays
from convchain.system.arrays import read_arrays

_PARAMETER = re.compile(r"^  (%\w+): Tensor\[\((.*)\), (\w+)\]", re.MULTILINE)
_BINDING = re.compile(r"^  (%\d+) = ([\w.]+)\((.*)\);(?:  // (\w+))?", re.MULTILINE)
_ATTRIBUTE = re.compile(r",? ?\b(\w+)=")


def read_metadata(path: Path) -> Metadata:
    return _metadata(path, read_text(path, "Relay file"))


def read(path: Path) -> tuple[Graph, Metadata]:
    text = read_text(path, "Relay file")
    metadata, weights = _metadata(path, text), read_arrays(path.with_suffix(".params.npz"))
    try:
        return _graph(path, text, weights, metadata), metadata
    except (LookupError, TypeError, ValueError, AttributeError, NotImplementedError, ShapeError) as error:
        raise ConvchainError(
            f"{path} or its .params.npz is not as convchain writes them ({error}). Convert the model again."
        ) from error


def _metadata(path: Path, text: str) -> Metadata:
    if metadata := Metadata.from_comment(text, f"// {MODULE_MARKER}", str(path)):
        return metadata
    raise ConvchainError(f"{path} has no metadata. convchain reads only the Relay text that it wrote.")


def _graph(path: Path, text: str, weights: Arrays, metadata: Metadata) -> Graph:
    """`@main` takes its inputs and gives its outputs by position, and the metadata names them."""
    values, inputs = {}, {}
    names = iter(metadata.inputs)
    for variable, extents, dtype in _PARAMETER.findall(text):
        shape = tuple(json.loads(f"[{extents}]"))
        if (name := next(names, None)) is None:
            values[variable] = constant(weights[variable[1:]].reshape(shape), dtype)
        else:
            values[variable] = inputs[name] = ops.Input(name, TensorType(shape, dtype))()

    def operands(listed: str) -> list[Node]:
        words = re.findall(r"[^\s(),]+", listed)
        return [values[word] if word in values else constant(float(word.removesuffix("f"))) for word in words]

    for variable, operator, arguments, layer in _BINDING.findall(text):
        listed, *pairs = _ATTRIBUTE.split(arguments)
        attributes = dict(zip(pairs[::2], map(_attribute, pairs[1::2]), strict=True))
        with at(Origin(layer, path.name)):
            values[variable] = _OPERATORS[operator](*operands(listed), **attributes)
    return Graph(inputs, dict(zip(metadata.outputs, operands(text.rstrip().splitlines()[-2]), strict=True)))


def _attribute(text: str) -> Any:
    value = json.loads(text if text.startswith('"') else re.sub(r"(?<=\d)f", "", text.lower()))
    return tuple(value) if isinstance(value, list) else value


def _window(kernel: tuple, strides: tuple, padding: tuple, dilation: tuple) -> Window:
    return Window(kernel, strides, dilation, tuple(zip(padding[: len(kernel)], padding[len(kernel) :], strict=True)))


def _conv(x: Node, weight: Node, channels: int, kernel_size: tuple, groups: int, **window: Any) -> Node:
    return ops.Conv(weight.op.evaluate(), np.zeros(channels, x.dtype), _window(kernel_size, **window), groups)(x)


def _conv_transpose(
    x: Node, weight: Node, channels: int, kernel_size: tuple, groups: int, kernel_layout: str, **window: Any
) -> Node:
    kernel = np.concatenate([part.swapaxes(0, 1) for part in np.split(weight.op.evaluate(), groups)])
    return ops.ConvTranspose(kernel, np.zeros(channels, x.dtype), _window(kernel_size, **window), groups)(x)


def _max_pool(x: Node, pool_size: tuple, **window: Any) -> Node:
    return ops.MaxPool(_window(pool_size, **window))(x)


def _avg_pool(x: Node, pool_size: tuple, count_include_pad: bool, **window: Any) -> Node:
    return ops.AvgPool(_window(pool_size, **window), count_include_pad)(x)


def _reduce(op: type[ops.Reduce], x: Node, axis: tuple, keepdims: bool) -> Node:
    return op(axis)(x)


def _resize(x: Node, size: tuple, method: Any, coordinate_transformation_mode: Any, roi: tuple) -> Node:
    return ops.Resize(size, method, coordinate_transformation_mode)(x)


def _repeat(x: Node, repeats: int, axis: int) -> Node:
    return ops.Upsample(tuple(repeats if other == axis else 1 for other in range(2, x.rank)))(x)


def _strided_slice(x: Node, begin: tuple, end: tuple, strides: tuple, axes: tuple) -> Node:
    return narrow(x, axes[0], begin[0], ceil_div(end[0] - begin[0], strides[0]), strides[0])


def _nms(rows: Node, counts: Node, places: Node, most: Node, threshold: Node, **_: Any) -> Node:
    """For rows of class, score and box that are already best first."""
    just_below = float(np.nextafter(threshold.op.evaluate(), np.float32(-1)))
    labels = reshape(narrow(rows, 2, 0, 1), *rows.shape[:2])
    survives = ops.Nms(static(rows.shape)[1], just_below)(narrow(rows, 2, 2, 4), labels)
    return ops.Where()(reshape(survives, *survives.shape, 1), rows, -1)


_PLAIN: dict[str, Op] = {
    **{op.__name__.lower(): op() for op in (ops.Abs, ops.Add, ops.Equal, ops.Erf, ops.Exp, ops.Floor)},
    **{op.__name__.lower(): op() for op in (ops.Greater, ops.Log, ops.Sigmoid, ops.Sqrt, ops.Tanh, ops.Where)},
    "divide": ops.Div(),
    "maximum": ops.Max(),
    "minimum": ops.Min(),
    "multiply": ops.Mul(),
    "power": ops.Pow(),
    "subtract": ops.Sub(),
    "nn.global_avg_pool2d": ops.ReduceMean((2, 3)),
    "nn.global_max_pool2d": ops.ReduceMax((2, 3)),
    "nn.relu": ops.LeakyRelu(),
}
_WINDOWED: dict[str, Callable[..., Node]] = {
    "conv{}d": _conv,
    "conv{}d_transpose": _conv_transpose,
    "max_pool{}d": _max_pool,
    "avg_pool{}d": _avg_pool,
}
_OPERATORS: dict[str, Callable[..., Node]] = {
    **_PLAIN,
    **{f"nn.{name.format(rank)}": build for name, build in _WINDOWED.items() for rank in (1, 2, 3)},
    "argmax": lambda x, axis, keepdims: ops.TopK(axis[0], 1)(x),
    "broadcast_to": lambda x, shape: ops.Expand(shape)(reshape(x, *(1,) * (len(shape) - x.rank), *x.shape)),
    "cast": lambda x, dtype: ops.Cast(dtype)(x),
    "clip": lambda x, a_min, a_max: ops.Clip(a_min, a_max)(x),
    "concatenate": lambda *parts, axis: concat(parts, axis),
    "gather": lambda x, indices, axis: ops.GatherElements(axis)(x, indices),
    "image.resize2d": _resize,
    "max": partial(_reduce, ops.ReduceMax),
    "mean": partial(_reduce, ops.ReduceMean),
    "negative": lambda x: x * -1,
    "nn.batch_matmul": lambda a, b, transpose_b: ops.MatMul()(a, transpose(b, 0, 2, 1) if transpose_b else b),
    "nn.bias_add": lambda x, bias: x + per_channel(bias.op.value, x),
    "nn.dense": lambda x, weight, units: ops.Dense(weight.op.value, np.zeros(units, x.dtype))(x),
    "nn.depth_to_space": lambda x, block_size, mode: ops.DepthToSpace(block_size, mode == "CRD")(x),
    "nn.leaky_relu": lambda x, alpha: ops.LeakyRelu(alpha)(x),
    "nn.lrn": lambda x, **attributes: ops.Lrn(**attributes)(x),
    "nn.pad": lambda x, value, pad_width: ops.Pad(tuple(map(tuple, pad_width)), value.op.value.item())(x),
    "nn.prelu": lambda x, slopes, axis: ops.PRelu()(x, along(slopes, axis, x.rank)),
    "nn.softmax": lambda x, axis: ops.Softmax(axis)(x),
    "nn.space_to_depth": lambda x, block_size: ops.SpaceToDepth(block_size)(x),
    "nn.upsampling": lambda x, scale_h, scale_w: ops.Upsample((int(scale_h), int(scale_w)))(x),
    "repeat": _repeat,
    "reshape": lambda x, newshape: reshape(x, *newshape),
    "reverse": reverse,
    "strided_slice": _strided_slice,
    "sum": partial(_reduce, ops.ReduceSum),
    "take": lambda x, indices, axis: ops.Gather(axis)(x, indices),
    "topk": lambda x, k, axis, ret_type, dtype: ops.TopK(axis, k)(x),
    "transpose": lambda x, axes: transpose(x, *axes),
    "vision.non_max_suppression": _nms,
}
