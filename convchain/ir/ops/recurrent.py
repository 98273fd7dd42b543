"""Recurrent layers. Each cell's equations are written once, as nodes, for the reference, unrolling and the kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from convchain.ir import reference
from convchain.ir.dims import Dim, shape_text, static_volume
from convchain.ir.dtypes import FLOAT32
from convchain.ir.graph import Graph, Input, Node, Op, ShapeError, TensorType, constant
from convchain.ir.ops.elementwise import Clip, Greater, LeakyRelu, Sigmoid, Tanh, Where
from convchain.ir.ops.linear import Dense, MatMul
from convchain.ir.ops.movement import Reshape, Slice

# One step: from what the input adds to the gates, [N, gates * H], and the states, each [N, H], to the next states.
type Cell = Callable[..., list[Node]]


@dataclass(frozen=True)
class Activation:
    name: Literal["Sigmoid", "Tanh", "Relu", "HardSigmoid"]
    slope: float = 0.2  # this and the offset are for HardSigmoid
    offset: float = 0.5

    def __call__(self, x: Node) -> Node:
        if self.name == "HardSigmoid":
            return Clip(0, 1)(x * self.slope + self.offset)
        return {"Sigmoid": Sigmoid(), "Tanh": Tanh(), "Relu": LeakyRelu()}[self.name](x)


SIGMOID, TANH = Activation("Sigmoid"), Activation("Tanh")


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence(Op):
    """Runs a cell of width H along a sequence, in D independent directions. The gates are in ONNX's order.

    The inputs are the sequence [T, N, I], the first states, each [D, N, H], and with `marks` the markers [T, N].
    The result is the hidden state at each step, [T, D, N, H]. With `gives_states`, the last states follow on axis 0.
    """

    weight: np.ndarray | None  # [D, gates * H, I]. None: the sequence is already `projected`
    bias: np.ndarray  # [D, gates * H]
    feedback: np.ndarray  # [D, gates * H, H]
    activations: tuple[Activation, ...] = ()  # in place of the usual ones
    backward: tuple[bool, ...] = (False,)  # for each direction
    clip: float | None = None  # bounds what enters the gates
    # "continues": a marker multiplies the states before its step, so that 0 starts a new sequence.
    # "is_valid": markers of 0 pad the end of a sequence. Those steps give zeros, and leave the states as they are.
    marks: Literal["continues", "is_valid"] | None = None
    gives_states: bool = False

    gates: ClassVar[int]
    usual_activations: ClassVar[tuple[Activation, ...]]
    states: ClassVar[int] = 1
    input_dtypes = (FLOAT32,)

    @property
    def width(self) -> int:
        return self.feedback.shape[-1]

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        rows = (len(self.backward), self.gates * self.width)
        inputs = self.bias.size if self.weight is None else self.weight.shape[-1]
        has_rows = self.weight is None or self.weight.shape[:-1] == rows
        if not (has_rows and self.feedback.shape[:-1] == self.bias.shape == rows):
            raise ShapeError(f"a cell of width {self.width} needs weights and biases of {shape_text(rows)} rows.")
        if x.rank != 3 or x.shape[2] != inputs:
            raise ShapeError(f"the weights are for a sequence of [T, N, {inputs}], but the input is {x}.")
        if [other.rank for other in others] != [3] * self.states + [2] * bool(self.marks):
            raise ShapeError(f"{' and '.join(map(str, others))} are not the states and markers of {x}.")
        steps = x.shape[0] + self.states * self.gives_states
        return x.with_shape((steps, len(self.backward), x.shape[1], self.width))

    def equalities(self, x: TensorType, *others: TensorType) -> Iterable[tuple[Dim, Dim]]:
        wanted = [(len(self.backward), x.shape[1], self.width)] * self.states + [x.shape[:2]]
        pairs = zip(others, wanted, strict=False)
        return [pair for other, shape in pairs for pair in zip(other.shape, shape, strict=True)]

    def evaluate(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        steps, batch, _ = x.shape
        driven = x if self.weight is None else self._projection.evaluate(x.reshape(steps * batch, -1))
        driven = driven.reshape(steps, batch, len(self.backward), -1)
        markers = others[-1] if self.marks else np.ones((steps, batch), "f4")
        y = np.empty((steps + self.states, len(self.backward), batch, self.width), "f4")
        for direction, backward in enumerate(self.backward):
            graph, states = self.step_graph(direction, batch), [first[direction] for first in others[: self.states]]
            for time in range(steps)[:: -1 if backward else 1]:
                given = zip(graph.inputs, [driven[time, :, direction], markers[time, :, None], *states], strict=True)
                y[time, direction], *states = reference.run(graph, dict(given)).values()
            y[steps:, direction] = states
        return y if self.gives_states else y[:steps]

    def projected(self, x: Node) -> Node:
        """What the sequence adds to the gates, [T, N, D * gates * H]. One product serves all steps."""
        if self.weight is None:
            return x
        steps, batch, inputs = x.shape
        return Reshape((steps, batch, self.bias.size))(self._projection(Reshape((steps * batch, inputs))(x)))

    def stepper(self, direction: int) -> Callable[[Node, Node | None, Sequence[Node]], list[Node]]:
        """From a step's projected input, its markers [N, 1] and the states, to its result and the next states."""
        cell = self._cell(direction)

        def step(driven: Node, marker: Node | None, states: Sequence[Node]) -> list[Node]:
            if marker and self.marks == "continues":
                states = [state * marker for state in states]
            new = cell(driven, *states)
            if marker and self.marks == "is_valid":
                is_valid, pairs = Greater()(marker, 0), zip(new, states, strict=True)
                return [Where()(is_valid, new[0], 0), *(Where()(is_valid, *pair) for pair in pairs)]
            return [new[0], *new]

        return step

    def step_graph(self, direction: int, batch: Dim) -> Graph:
        """One step on its own. Its inputs and outputs are in the order of `stepper`."""
        states = {f"state_{index}": self.width for index in range(self.states)}
        widths = {"driven": self.gates * self.width, "marker": 1, **states}
        inputs = {name: Input(name, TensorType((batch, width)))() for name, width in widths.items()}
        driven, marker, *old = inputs.values()
        return Graph(inputs, dict(zip(["result", *states], self.stepper(direction)(driven, marker, old), strict=True)))

    @property
    def _projection(self) -> Dense:
        return Dense(np.asarray(self.weight).reshape(self.bias.size, -1), self.bias.ravel())

    def _cell(self, direction: int) -> Cell:
        """Its constants are made once, so that unrolled steps share them."""
        raise NotImplementedError

    def _split(self, x: Node) -> list[Node]:
        return [Slice(1, start, self.width)(x) for start in range(0, static_volume(x.shape[1:]), self.width)]

    def _activated(self, activation: int, x: Node) -> Node:
        return (self.activations or self.usual_activations)[activation](x)

    def _gate(self, activation: int, x: Node) -> Node:
        return self._activated(activation, x if self.clip is None else Clip(-self.clip, self.clip)(x))


def _product_with(weight: np.ndarray) -> Callable[[Node], Node]:
    matrix = constant(weight.T.copy())
    return lambda x: MatMul()(x, matrix)


class Rnn(Recurrence):
    gates, usual_activations = 1, (TANH,)

    def _cell(self, direction: int) -> Cell:
        fed_back = _product_with(self.feedback[direction])
        return lambda driven, hidden: [self._gate(0, driven + fed_back(hidden))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Gru(Recurrence):
    """The gates are update, reset and candidate."""

    # [D, H]. With it, the reset gate acts on the candidate's feedback plus this bias, as in PyTorch and cuDNN.
    # Without, it acts on the hidden state, before the product.
    reset_bias: np.ndarray | None = None

    gates, usual_activations = 3, (SIGMOID, TANH)

    def _cell(self, direction: int) -> Cell:
        into_gates, into_candidate = map(_product_with, np.split(self.feedback[direction], [2 * self.width]))
        bias = None if self.reset_bias is None else constant(self.reset_bias[direction])

        def cell(driven: Node, hidden: Node) -> list[Node]:
            *given, candidate = self._split(driven)
            update, reset = (self._gate(0, a + b) for a, b in zip(given, self._split(into_gates(hidden)), strict=True))
            recalled = reset * (into_candidate(hidden) + bias) if bias else into_candidate(reset * hidden)
            return [(1 - update) * self._gate(1, candidate + recalled) + update * hidden]

        return cell


@dataclass(frozen=True, eq=False, kw_only=True)
class Lstm(Recurrence):
    """The gates are input, output, forget and candidate. The states are the hidden one and the memory."""

    peepholes: np.ndarray | None = None  # [D, 3, H]: the memory's weights in the first three gates

    gates, states, usual_activations = 4, 2, (SIGMOID, TANH, TANH)

    def _cell(self, direction: int) -> Cell:
        fed_back = _product_with(self.feedback[direction])
        peepholes = [] if self.peepholes is None else list(map(constant, self.peepholes[direction]))

        def cell(driven: Node, hidden: Node, memory: Node) -> list[Node]:
            sums = self._split(driven + fed_back(hidden))

            def gate(index: int, seen: Node) -> Node:
                return self._gate(0, sums[index] + seen * peepholes[index] if peepholes else sums[index])

            memory = gate(2, memory) * memory + gate(0, memory) * self._gate(1, sums[3])
            return [gate(1, memory) * self._activated(2, memory), memory]

        return cell
