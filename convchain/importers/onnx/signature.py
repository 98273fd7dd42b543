"""The inputs and outputs that a model declares."""

import itertools
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence

from onnx import ValueInfoProto

from convchain.errors import ConvchainError
from convchain.importers.onnx.file import dtype_of, text
from convchain.importers.onnx.repairs import Repairs
from convchain.importers.onnx.values import Value, as_node
from convchain.ir import Graph, Node, Shape, TensorType, ops
from convchain.ir.build import cast
from convchain.ir.dims import Expr, shape_text, symbol
from convchain.ir.images import is_channels_last
from convchain.options import Options

_IMAGE_AXES = ("batch", "channels", "height", "width")
_CHANNELS_LAST_AXES = ("batch", "height", "width", "channels")
# The sizes to try for a dynamic extent, likeliest first.
_COUNTS = (1, 3, 2, 4)
_CHANNEL_COUNTS = (3, 1, 2, 4)
_IMAGE_SIDES = (224, 256, 320, 416, 512, 640, *range(1024, 0, -1))
_OTHER_SIDES = (32, *range(1, 1025))


def declared_types(inputs: Sequence[ValueInfoProto], options: Options) -> dict[str, TensorType]:
    types = {}
    taken = {_symbol_name(dim.dim_param) for x in inputs for dim in x.type.tensor_type.shape.dim}
    for value in inputs:
        name, tensor = text(value.name), value.type.tensor_type
        if not value.type.HasField("tensor_type"):
            raise ConvchainError(f"its input {name!r} is not a tensor.")
        if not tensor.HasField("shape") and name not in options.input_shapes:
            raise ConvchainError(f"its input {name!r} has no shape. Give one with --input-shape.")
        shape = _shape(value, taken) if tensor.HasField("shape") else options.input_shapes[name]
        types[name] = TensorType(shape, dtype_of(tensor.elem_type))
    return types


def _shape(value: ValueInfoProto, taken: set[str]) -> Shape:
    """Exporters write an unknown extent as a name, as "?", as -1 or 0, or not at all."""
    dims = value.type.tensor_type.shape.dim
    roles = ("batch", *(f"extent{axis}" for axis in range(1, len(dims))))
    if len(dims) == 4:
        roles = _CHANNELS_LAST_AXES if is_channels_last([dim.dim_value or None for dim in dims]) else _IMAGE_AXES
    shape: list = []
    for dim, role in zip(dims, roles, strict=False):
        name = _symbol_name(dim.dim_param)
        if dim.dim_value < 1 and (not name or symbol(name) in shape):
            name = next(x for x in (f"{role}{n or ''}" for n in itertools.count()) if x not in taken)
            taken.add(name)
        shape.append(dim.dim_value if dim.dim_value > 0 else symbol(name))
    return tuple(shape)


def _symbol_name(declared: str) -> str:
    name = text(declared)
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not keyword.iskeyword(name) else ""


def as_output(value: Value, declared: ValueInfoProto | None) -> Node:
    """Floats are computed in float32, and leave in the type that the model declares."""
    node, code = as_node(value), declared.type.tensor_type.elem_type if declared else 0
    return cast(node, dtype_of(code)) if code and dtype_of(code)[:3] == node.dtype[:3] else node


def check_declared(declared: Iterable[ValueInfoProto], values: Mapping[str, Value], repairs: Repairs) -> None:
    for info in declared:
        value, tensor = values.get(text(info.name)), info.type.tensor_type
        if value is None or not tensor.HasField("shape"):
            continue
        said = [dim.dim_value if dim.dim_value > 0 else "?" for dim in tensor.shape.dim]
        pairs = zip(said, value.shape, strict=False)
        if len(said) != len(value.shape) or any(a != b for a, b in pairs if a != "?" and isinstance(b, int)):
            fault = f"it is declared as [{', '.join(map(str, said))}]"
            repairs.add(f"tensor {text(info.name)!r}", fault, f"it is {shape_text(value.shape)}")


def default_sizes(graph: Graph, preferred: Mapping[str, int]) -> dict[str, int]:
    """A value for each symbol at which the network runs. It is what verification and photos use."""
    batches, channels, sides = set[str](), set[str](), set[str]()
    sequences = {node.inputs[0].shape[:2] for node in graph.nodes if isinstance(node.op, ops.Recurrence)}
    for node in graph.inputs.values():
        channel_axis = 3 if is_channels_last(node.shape) else 1 if node.rank > 2 else None
        roles = {0: batches, channel_axis: channels}
        if node.shape[:2] in sequences:  # steps first
            roles = {1: batches}
        elif node.shape[1::-1] in sequences:
            roles = {0: batches}
        for axis, dim in enumerate(node.shape):
            if isinstance(dim, Expr):
                roles.get(axis, sides).add(str(dim))
    is_image = max((node.rank for node in graph.inputs.values()), default=0) == 4
    groups = ((batches, _COUNTS), (channels, _CHANNEL_COUNTS), (sides, _IMAGE_SIDES if is_image else _OTHER_SIDES))
    for choice in itertools.product(*(options if names else [1] for names, options in groups)):
        sizes = {name: size for (names, _), size in zip(groups, choice, strict=True) for name in sorted(names)}
        sizes.update({name: size for name, size in preferred.items() if name in sizes})
        if graph.size_rules.allow(sizes):
            return sizes
    raise ConvchainError("no size was found at which the network runs. Give one with --size or --input-shape.")
