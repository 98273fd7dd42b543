"""What a tensor is during import: a node, or an array if it is known without running the model.

Unlike nodes, arrays may be empty, and as arrays of objects they hold the symbolic extents of `extents.py`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.extents import Ratio, ratio
from convchain.ir import Dim, Graph, Node, Op, TensorType, build, constant, ops, reference
from convchain.ir.dims import Expr, is_static, shape_text, static_volume
from convchain.ir.graph import ancestors

type Value = Node | np.ndarray


@dataclass(frozen=True)
class Listed:
    """One of ONNX's sequences. Its length is known during import, so it never reaches the graph."""

    items: tuple[Value, ...] = ()


# The most elements that a constant may gain over those that it is computed from. VGG's largest layer has 103 million.
MAX_CONSTANT_GROWTH = 1 << 28
_MAX_SYMBOLIC_ELEMENTS = 64


def is_symbolic(value: Value | Listed) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def is_plain(value: Value | Listed) -> bool:
    """Whether `value` is an array of numbers."""
    return isinstance(value, np.ndarray) and value.dtype != object


def depends_on_data(node: Node) -> bool:
    return any(isinstance(x.op, ops.Input) for x in ancestors([node]))


def array_of(items: Iterable[Any], shape: Sequence[int] = (-1,)) -> np.ndarray:
    """Extents as an array, which holds plain numbers if no symbol is left."""
    items = [x.simplified() if isinstance(x, Ratio) else x for x in items]
    if any(isinstance(x, Expr | Ratio) for x in items):
        return np.array(items, object).reshape(shape)
    kinds = {type(x) for x in items}
    return np.array(items, "float32" if float in kinds else "bool" if kinds == {bool} else "int64").reshape(shape)


def each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """`function` of the elements of small arrays, some of them symbolic."""
    stretched = np.broadcast_arrays(*arrays)
    _check_is_small(stretched[0])
    return array_of(map(function, *(x.ravel().tolist() for x in stretched), strict=True), stretched[0].shape)


def as_nodes(*values: Value) -> list[Node]:
    """Floats of any width become float32. Integer constants take the width of the nodes beside them."""
    integers = [x.dtype for x in values if isinstance(x, Node) and "int" in x.dtype]
    nodes = [as_node(x) for x in values]
    return [
        build.cast(node, integers[0]) if integers and node is not x and "int" in node.dtype else node
        for x, node in zip(values, nodes, strict=True)
    ]


def as_node(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    if not value.size:
        raise ConvchainError(f"a tensor of {shape_text(value.shape)} is empty, which is not supported here.")
    if is_plain(value):
        return constant(value, "float32" if value.dtype.kind == "f" else value.dtype.name)
    _check_is_small(value)
    items = value.ravel().tolist()
    if all(isinstance(x, int | Expr) for x in items):
        parts = [ops.Range(x, 1, "int64")() for x in items]
    else:
        parts = [constant([x]) if isinstance(x, float) else ratio(x).node() for x in items]
    return build.reshape(build.concat(parts, 0), *value.shape)


def moved(op: Op, *values: Value) -> Value:
    """The result of an op that only moves values, and so can work on any array."""
    arrays = [x for x in values if isinstance(x, np.ndarray)]
    if len(arrays) == len(values):
        result = op.infer(*(TensorType(x.shape, "int64") for x in arrays))
        if is_static(result.shape) and not (isinstance(op, ops.Slice) and isinstance(op.start, Expr)):
            check_growth(result.shape, arrays)
            array = op.evaluate(*arrays)
            if is_symbolic(array):
                return each(lambda item: item, array)
            return array
    return op(*(as_nodes(*values) if isinstance(op, ops.Concat) else map(as_node, values)))


def reshaped(value: Value, shape: Iterable[Dim]) -> Value:
    return moved(ops.Reshape(tuple(shape)), value)


def computed(node: Node) -> np.ndarray:
    """The value of a node that is made of constants alone."""
    graph = Graph({}, {"value": node})
    sources = [x.op.value for x in graph.nodes if isinstance(x.op, ops.Constant)]
    for x in graph.nodes:
        check_growth(x.shape, sources)
    return reference.run(graph, {})["value"]


def check_growth(shape: Sequence[Dim], sources: Iterable[np.ndarray] = ()) -> None:
    if static_volume(shape) > max([MAX_CONSTANT_GROWTH, *(x.size for x in sources)]):
        raise ConvchainError(
            f"a computed constant of {shape_text(shape)} exceeds the limit of {MAX_CONSTANT_GROWTH:,} elements."
        )


def _check_is_small(array: np.ndarray) -> None:
    if array.size > _MAX_SYMBOLIC_ELEMENTS:
        raise NeedsFixedShape(f"a constant of {shape_text(array.shape)}")
