"""The graph: immutable nodes, each one op applied to earlier nodes and giving one tensor."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir.dims import Dim, Expr, Shape, shape_text, static_volume, substitute, symbols_in
from convchain.ir.dtypes import FLOATS, DTypes

MAX_TENSOR_ELEMENTS = 1 << 34
LARGEST_FLOAT = float(np.finfo(np.float32).max)


class ShapeError(ConvchainError):
    """An op cannot take these inputs. `at` adds the place in the model to the message."""


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str = "float32"

    @property
    def rank(self) -> int:
        return len(self.shape)

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return replace(self, shape=tuple(shape))

    def with_extent(self, axis: int, extent: Dim) -> TensorType:
        return self.with_shape((*self.shape[:axis], extent, *self.shape[axis + 1 :]))

    def __str__(self) -> str:
        return f"{self.dtype}{shape_text(self.shape)}"


@dataclass(frozen=True)
class Origin:
    """Where in the source model a node comes from."""

    layer: str = ""
    file: str = ""
    line: int | None = None

    def __str__(self) -> str:
        parts = (self.file, self.line and f"line {self.line}", self.layer and f"layer {self.layer}")
        return ", ".join(part for part in parts if part)


_origin: ContextVar[Origin] = ContextVar("origin")


@contextmanager
def at(origin: Origin) -> Iterator[None]:
    """Nodes made in this block remember `origin`, and shape errors name it."""
    token = _origin.set(origin)
    try:
        yield
    except ShapeError as error:
        raise ConvchainError(f"{origin}: {error}" if str(origin) else str(error)) from error
    finally:
        _origin.reset(token)


class Op:
    """Base of all ops: frozen dataclasses that hold attributes, data types, a shape rule and a NumPy meaning.

    Axes are never negative. Calling an op makes a node: `Sigmoid()(x)`.
    """

    # What each input may hold. The last entry also stands for any further inputs.
    input_dtypes: ClassVar[tuple[DTypes, ...]] = (FLOATS,)
    # Whether a rounding error in an input can change the output by much.
    discontinuous: ClassVar[bool] = False

    def infer(self, *inputs: Any, **_: Any) -> TensorType:
        """The output's type, given the inputs' types. Raises ShapeError."""
        raise NotImplementedError

    def equalities(self, *inputs: Any, **_: Any) -> Iterable[tuple[Dim, Dim]]:
        """Extents that must be equal. Where symbols leave that open, it is checked at run time."""
        return ()

    def positives(self, *inputs: Any, **_: Any) -> Iterable[Dim]:
        """What must be at least 1 at run time, besides the output's extents."""
        return ()

    def evaluate(self, *inputs: Any, **_: Any) -> np.ndarray:
        """The output, given the inputs' arrays, which it must not write to."""
        raise NotImplementedError

    def __call__(self, *inputs: Operand) -> Node:
        """Apply the op. Numbers and arrays become constants, of the dtype of the nodes beside them."""
        dtypes = [x.dtype for x in inputs if isinstance(x, Node) and x.dtype != "bool"]
        dtype = dtypes[0] if dtypes else "float32"
        return Node(self, tuple(x if isinstance(x, Node) else constant(x, dtype) for x in inputs))

    def bound(self, sizes: Mapping[str, int]) -> Self:
        """This op with the symbols in its attributes replaced by `sizes`."""

        def bind(value: Any) -> Any:
            if isinstance(value, TensorType):
                return value.with_shape(bind(value.shape))
            if isinstance(value, tuple):
                return tuple(map(bind, value))
            return substitute(value, sizes) if isinstance(value, Expr) else value

        op: Any = self
        return replace(op, **{item.name: bind(getattr(op, item.name)) for item in fields(op)})


@dataclass(frozen=True)
class Input(Op):
    name: str
    type: TensorType
    # Size rules that no op implies: each must be at least 1. On an input they survive rewrites and `--outputs`.
    assumed: tuple[Dim, ...] = ()

    def infer(self) -> TensorType:
        return self.type

    def positives(self) -> Iterable[Dim]:
        return self.assumed


@dataclass(frozen=True, eq=False)
class Constant(Op):
    value: np.ndarray

    def infer(self) -> TensorType:
        return TensorType(self.value.shape, self.value.dtype.name)

    def evaluate(self) -> np.ndarray:
        return self.value


def constant(value: Any, dtype: str = "float32") -> Node:
    return Node(Constant(np.asarray(value, dtype)), ())


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One tensor and how to compute it. A node whose shapes or data types do not fit cannot be made."""

    op: Op
    inputs: tuple[Node, ...]
    origin: Origin = field(default_factory=lambda: _origin.get(Origin()))
    type: TensorType = field(init=False)

    __array_ufunc__ = None  # so that `array * node` comes to __rmul__

    def __post_init__(self) -> None:
        types = [x.type for x in self.inputs]
        _check_dtypes(self.op, types)
        object.__setattr__(self, "type", self.op.infer(*types))
        for left, right in self.equalities():
            if isinstance(left - right, int):
                shapes = " and ".join(shape_text(x.shape) for x in types)
                raise ShapeError(f"{type(self.op).__name__} cannot take {shapes}: {left} is not {right}.")
        fixed = [dim for dim in self.shape if isinstance(dim, int)]
        if min(fixed, default=1) < 1:
            raise ShapeError(f"the result {shape_text(self.shape)} would be empty. Is the input too small?")
        if static_volume(fixed) > MAX_TENSOR_ELEMENTS:
            raise ShapeError(
                f"a tensor of {shape_text(self.shape)} exceeds the limit of {MAX_TENSOR_ELEMENTS:,} elements."
            )

    def equalities(self) -> list[tuple[Dim, Dim]]:
        """The pairs of extents that must be checked for equality at run time."""
        return [(a, b) for a, b in self.op.equalities(*(x.type for x in self.inputs)) if a != b]

    def positives(self) -> list[Expr]:
        """The symbolic extents that must be at least 1 at run time."""
        dims = (*self.shape, *self.op.positives(*(x.type for x in self.inputs)))
        return [dim for dim in dims if isinstance(dim, Expr)]

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.type} {self.origin.layer}>"

    def __add__(self, other: Operand) -> Node:
        return _arithmetic("Add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return _arithmetic("Sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return _arithmetic("Sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return _arithmetic("Mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return _arithmetic("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return _arithmetic("Div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


type Operand = Node | float | np.ndarray


def _check_dtypes(op: Op, inputs: Sequence[TensorType]) -> None:
    for index, x in enumerate(inputs):
        allowed = op.input_dtypes[min(index, len(op.input_dtypes) - 1)]
        if x.dtype not in allowed:
            which = f" as input {index + 1}" if len(inputs) > 1 else ""
            raise ShapeError(f"{type(op).__name__} takes {allowed.description}{which}, not {x}.")


def _arithmetic(name: str, left: Operand, right: Operand) -> Node:
    from convchain.ir import ops  # ops are built on this module

    return getattr(ops, name)()(left, right)


def ancestors(roots: Iterable[Node], inputs_of: Callable[[Node], Sequence[Node]] = attrgetter("inputs")) -> list[Node]:
    """`roots` and all that they are computed from, each node after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((x, False) for x in reversed(inputs_of(node)))]
    return order


def descendants(graph: Graph, roots: Iterable[Node]) -> set[Node]:
    """`roots`, and all that is computed from them."""
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


@dataclass(frozen=True, eq=False)
class Graph:
    """Named inputs and outputs. Its nodes are those that the outputs need, so none is ever dead.

    Each symbol is a whole extent of some input, from which a run reads its value.
    """

    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.inputs.values(), *self.outputs.values()])

    @cached_property
    def readers(self) -> dict[Node, list[Node]]:
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for x in dict.fromkeys(node.inputs):
                readers[x].append(node)
        return readers

    @cached_property
    def output_nodes(self) -> frozenset[Node]:
        return frozenset(self.outputs.values())

    def uses(self, node: Node) -> int:
        """How many nodes read `node`, plus one if it is an output."""
        return len(self.readers[node]) + (node in self.output_nodes)

    @property
    def symbols(self) -> list[str]:
        return sorted(symbols_in(dim for node in self.inputs.values() for dim in node.shape))

    @cached_property
    def size_rules(self) -> SizeRules:
        equal = dict.fromkeys(pair for node in self.nodes for pair in node.equalities())
        positive = dict.fromkeys(dim for node in self.nodes for dim in node.positives())
        return SizeRules(tuple(equal), tuple(positive))


@dataclass(frozen=True)
class SizeRules:
    """What the symbols must satisfy for a dynamic graph to run."""

    equal: tuple[tuple[Dim, Dim], ...] = ()
    positive: tuple[Dim, ...] = ()

    def allow(self, sizes: Mapping[str, int]) -> bool:
        return all(substitute(dim, sizes) > 0 for dim in self.positive) and all(
            substitute(a, sizes) == substitute(b, sizes) for a, b in self.equal
        )
