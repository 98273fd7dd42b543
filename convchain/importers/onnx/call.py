"""What an operator's function is given: one node's inputs and attributes, checked as they are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, TensorProto, helper

from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.file import TensorReader, text
from convchain.importers.onnx.repairs import EXPORT_AGAIN, Repairs
from convchain.importers.onnx.steps import Step
from convchain.importers.onnx.values import Listed, Value, as_node, depends_on_data, is_symbolic
from convchain.ir import Dim, Node
from convchain.ir.build import cast
from convchain.ir.dims import Expr, is_static, shape_text, static

_REQUIRED: Any = object()
# Before IR version 2 an attribute did not state its type.
_UNTYPED_FIELDS = ("f", "i", "s", "t", "floats", "ints")


class Unsupported(ConvchainError):
    """A valid node that convchain cannot convert. The refusal goes on to say where the graph can be cut."""


# Converts a subgraph once more: from its inputs to its outputs.
type Body = Callable[[Sequence[Value | Listed]], list[Value | Listed]]
# Puts values back where a MaxPool found its maxima.
type Unpooler = Callable[[Node], Node]


@dataclass
class Context:
    """What the nodes of one model share."""

    opsets: Sequence[int]  # more than one if the model declares none
    tensors: TensorReader
    repairs: Repairs
    rebatched: tuple[int, Dim] | None = None  # the declared batch and the chosen one, if they differ
    is_resized: bool = False  # the options chose shapes that the model does not declare
    slopes_are_per_channel: bool = False  # some PRelu has shown that this model's exporter meant that
    slopes_were_unclear: bool = False
    measured: list[Node] = field(default_factory=list)  # the tensors whose shapes were read
    unpoolers: dict[Node, Unpooler] = field(default_factory=dict)  # by a MaxPool's indices
    levels: dict[Node, Node] = field(default_factory=dict)  # for quantised tensors, the same numbers as floats

    def as_floats(self, x: Node) -> Node:
        return self.levels.get(x) or cast(x, "float32")

    def as_levels(self, whole: Node, dtype: str) -> Node:
        """`whole` holds only values that `dtype` has."""
        levels = cast(whole, dtype)
        self.levels[levels] = whole
        return levels


@dataclass
class Call:
    step: Step
    version: int  # the opset by whose rules to read the node
    inputs: Sequence[Value | Listed | None]
    wanted: Sequence[bool]  # for each output, whether anything reads it
    context: Context
    body_of: Callable[[GraphProto], Body]
    _read: set[str] = field(default_factory=lambda: {"consumed_inputs"})  # an old hint for memory reuse, always ignored

    def repair(self, fault: str, fix: str) -> None:
        self.context.repairs.add(self.step, fault, fix)

    def overrule_onnxruntime(self, subject: str) -> None:
        """Where it is known to be wrong. A model with a note is not verified against it."""
        self.repair(f"onnxruntime departs from the standard for {subject}", "the standard is followed")

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int = 0) -> Value | Listed:
        if index >= len(self.inputs) or (value := self.inputs[index]) is None:
            raise ConvchainError(f"its input {index + 1} is missing.")
        return value

    def value(self, index: int = 0) -> Value:
        if isinstance(value := self.input(index), Listed):
            raise ConvchainError(f"its input {index + 1} must be a tensor, not a sequence.")
        return value

    def values(self) -> list[Value]:
        return [self.value(index) for index in range(max(len(self.inputs), 1))]

    def node(self, index: int = 0) -> Node:
        return as_node(self.value(index))

    def known(self, index: int, name: str) -> np.ndarray:
        """An input that must not depend on the data. It may hold symbolic extents."""
        if isinstance(value := self.value(index), Node):
            if not depends_on_data(value):
                raise NeedsFixedShape(f"its input {name}")
            raise Unsupported(f"its input {name} is computed from the data, and must be a constant.")
        return value

    def weights(self, index: int, name: str) -> np.ndarray:
        if is_symbolic(array := self.known(index, name)):
            raise NeedsFixedShape(f"its input {name}")
        if array.dtype.kind != "f" or not array.size:
            raise ConvchainError(f"its input {name} must hold floats, not {array.dtype}{shape_text(array.shape)}.")
        if not np.isfinite(array := np.asarray(array, np.float32)).all():
            raise ConvchainError(f"its input {name} holds NaN or infinity: training diverged. Use earlier weights.")
        return array

    def flattened(self, array: np.ndarray, name: str) -> np.ndarray:
        """A vector, which old converters wrote with extra axes."""
        if array.ndim > 1 and array.size:
            if max(array.shape) != array.size:
                raise ConvchainError(f"its input {name} must be a vector, not {shape_text(array.shape)}.")
            self.repair(f"its input {name} has the shape {shape_text(array.shape)}", "read as a vector")
        return array.ravel()

    def vector(self, index: int, name: str) -> list[Any] | None:
        """What early opsets give as the attribute `name`, and later ones as an input."""
        attribute = self.attribute(name, None)
        listed = None if attribute is None else np.ravel(attribute).tolist()
        if not self.has(index):
            return listed
        items = self.flattened(self.known(index, name), name).tolist()
        if listed not in (None, items):
            raise ConvchainError(f"its attribute {name} says {listed}, but its input says {items}. {EXPORT_AGAIN}")
        return items

    def dims(self, index: int, name: str, default: Any = _REQUIRED) -> list[Dim]:
        items = self.vector(index, name)
        return self._default(name, default) if items is None else [self._whole(x, name) for x in items]

    def fixed(self, index: int, name: str, default: Any = _REQUIRED) -> list[int]:
        """Like `dims`, where no symbol will do."""
        if not is_static(items := self.dims(index, name, default)):
            raise NeedsFixedShape(f"its input {name}")
        return list(static(items))

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        self._read.add(name)
        if (proto := self.step.attributes.get(name)) is None:
            return self._default(name, default)
        untyped = (value for part, value in proto.ListFields() if part.name in _UNTYPED_FIELDS)
        value: Any = helper.get_attribute_value(proto) if proto.type != AttributeProto.UNDEFINED else next(untyped, [])
        return text(value) if isinstance(value, bytes) else value

    def tensor(self, name: str) -> np.ndarray:
        if not isinstance(proto := self.attribute(name), TensorProto):
            raise ConvchainError(f"its attribute {name} must be a tensor.")
        return self.context.tensors.read(proto)

    def body(self, name: str) -> Body:
        if not isinstance(graph := self.attribute(name), GraphProto):
            raise ConvchainError(f"its attribute {name} must be a graph.")
        return self.body_of(graph)

    def real(self, name: str, default: Any = _REQUIRED) -> float:
        if not isinstance(value := self.attribute(name, default), int | float) or np.isnan(value):
            raise ConvchainError(f"its attribute {name} must be a number.")
        return float(value)

    def integer(self, name: str, default: Any = _REQUIRED) -> int:
        return static([self._whole(self.attribute(name, default), name)])[0]

    def integers(self, name: str, default: Any = _REQUIRED) -> tuple[int, ...]:
        items = np.ravel(self.attribute(name, default)).tolist() or self._default(name, default)
        return static(self._whole(x, name) for x in items)

    def choice(self, name: str, *choices: str) -> Any:
        """The first choice is the default."""
        value = self.attribute(name, None) or choices[0]
        if value not in choices:
            hint = did_you_mean(str(value), choices)
            raise ConvchainError(f"its {name} is {value!r}, which is none of {', '.join(choices)}.{hint}")
        return value

    def axis(self, rank: int, default: Any = _REQUIRED) -> int:
        return checked_axes([self.integer("axis", default)], rank)[0]

    def ignore(self, *names: str) -> None:
        """For attributes that do not affect inference."""
        self._read.update(names)

    def check_all_was_read(self) -> None:
        if unread := [name for name in self.step.attributes if name not in self._read]:
            hint = did_you_mean(unread[0], self._read - self.step.attributes.keys())
            raise ConvchainError(f"the attribute {' and '.join(unread)} has no known meaning.{hint}")

    def _whole(self, value: Any, name: str) -> Dim:
        if isinstance(value, float) and value.is_integer():
            self.repair(f"its {name} is given in floats", "read as integers")
            return int(value)
        if not isinstance(value, int | Expr):
            raise ConvchainError(f"its {name} must be in whole numbers.")
        return value + 0  # a bool becomes an int

    def _default(self, name: str, default: Any) -> Any:
        if default is _REQUIRED:
            raise ConvchainError(f"it lacks its {name}.")
        return default


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise ConvchainError(f"{list(axes)} are not distinct axes of a tensor of rank {rank}.")
    return [axis % rank for axis in axes]


type Converter = Callable[[Call], Value | Listed | Sequence[Value | Listed]]
OPERATORS: dict[str, Converter] = {}


def operator[F: Converter](*names: str) -> Callable[[F], F]:
    """Registers the function that converts these operators. It returns the output, or a list of them."""

    def register(convert: F) -> F:
        OPERATORS.update(dict.fromkeys(names, convert))
        return convert

    return register
