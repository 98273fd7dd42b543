"""Collects ONNX nodes and initializers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from convchain.emit.names import Names
from convchain.ir import Dim, Graph, TensorType
from convchain.ir.dims import is_static, substitute, symbols_in

_SHARED_CONSTANT_SIZE = 8


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def value_info(name: str, x: TensorType) -> ValueInfoProto:
    shape = [dim if isinstance(dim, int) else str(dim) for dim in x.shape]
    return helper.make_tensor_value_info(name, element_type(x.dtype), shape)


class Writer:
    def __init__(self, graph: Graph, opset: int) -> None:
        self.opset = opset
        self.names = Names([*graph.inputs, *graph.outputs])
        self.nodes: list[NodeProto] = []
        self.initializers: dict[str, np.ndarray] = {}
        self.layer = ""  # what new nodes are named after
        self._scope = self.nodes
        self._small_constants: dict[tuple, str] = {}
        self._extent_steps: dict[tuple, str] = {}
        self.inputs = {node: name for name, node in graph.inputs.items()}  # the tensor to read for each

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.add_many(op_type, 1, *inputs, **attributes)[0]

    def add_many(self, op_type: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self._fresh(op_type) for _ in range(count)]
        self._scope.append(helper.make_node(op_type, inputs, outputs, name=outputs[0], **attributes))
        return outputs

    def add_named(self, name: str, op_type: str, *inputs: str) -> str:
        name = self.names.fresh(name)
        self._scope.append(helper.make_node(op_type, inputs, [name], name=name))
        return name

    def constant(self, value: Any, dtype: str, role: str = "constant") -> str:
        array = np.asarray(value, dtype)
        if array.size > _SHARED_CONSTANT_SIZE or role != "constant":
            return self._initializer(array, role)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._small_constants:
            self._small_constants[key] = self._initializer(array, role)
        return self._small_constants[key]

    def integers(self, dims: Iterable[Dim]) -> str:
        """A vector of int64. Symbolic entries are computed from the inputs' shapes."""
        dims = tuple(dims)
        if is_static(dims):
            return self.constant(dims, "int64")
        places = {str(dim): (x, axis) for node, x in self.inputs.items() for axis, dim in enumerate(node.shape)}
        symbols = {name: self._extent(*places[name]) for name in sorted(symbols_in(dims))}
        parts = [self.integers([dim]) if isinstance(dim, int) else substitute(dim, symbols).name for dim in dims]
        return self.extent_step("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def extent_step(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Shape arithmetic is done once, and in the main graph, where loop bodies can see it too."""
        key = (op_type, *inputs)
        if key not in self._extent_steps:
            with self.scope(self.nodes):
                self._extent_steps[key] = self.add(op_type, *inputs, **attributes)
        return self._extent_steps[key]

    @contextmanager
    def scope(self, nodes: list[NodeProto]) -> Iterator[None]:
        """Within the block, new nodes go to `nodes`."""
        outer, self._scope = self._scope, nodes
        yield
        self._scope = outer

    def _extent(self, x: str, axis: int) -> _Extent:
        return _Extent(self, self.extent_step("Gather", self.extent_step("Shape", x), self.integers([axis])))

    def _fresh(self, role: str) -> str:
        return self.names.fresh(f"{self.layer}/{role}".lstrip("/"))

    def _initializer(self, array: np.ndarray, role: str) -> str:
        name = self._fresh(role)
        self.initializers[name] = array
        return name


@dataclass(frozen=True)
class _Extent:
    """A one-element tensor with the arithmetic that `substitute` needs."""

    writer: Writer
    name: str

    def _apply(self, op_type: str, other: _Extent | int) -> _Extent:
        operand = self.writer.integers([other]) if isinstance(other, int) else other.name
        return _Extent(self.writer, self.writer.extent_step(op_type, self.name, operand))

    def __add__(self, other: _Extent | int) -> _Extent:
        return self._apply("Add", other)

    def __mul__(self, other: _Extent | int) -> _Extent:
        return self._apply("Mul", other)

    def __floordiv__(self, other: int) -> _Extent:
        return self._apply("Div", other)
