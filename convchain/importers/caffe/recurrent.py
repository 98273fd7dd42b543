"""LSTM and RNN, unrolled. Unless the state is exposed, every run starts from zeros."""

from collections.abc import Callable, Iterator

import numpy as np

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, require_shape
from convchain.importers.caffe.weighted import dense
from convchain.ir import Node, ShapeError, constant, ops
from convchain.ir.build import concat, filled, narrow, reshape
from convchain.ir.dims import shape_text, static, volume

MAX_STEPS = 2048

_RECURRENT = ("recurrent_param", "num_output expose_hidden weight_filler bias_filler debug_info")
_sigmoid, _tanh = ops.Sigmoid(), ops.Tanh()


@kind("LSTM", *_RECURRENT)
def lstm(layer: CaffeLayer, x: Node, continues: Node, *others: Node) -> list[Node]:
    """Unrolled over a fixed number of steps."""
    width = layer.param.integer("num_output", least=1)
    projected, (hidden, cell) = _start(layer, x, others, gates=4, states=2)
    feedback, outputs = _feedback(layer, 4 * width, width), []
    for driven, keep in _steps(projected, continues):
        gates = driven + feedback(hidden * keep)
        admit, remember, show, news = (narrow(gates, 2, gate * width, width) for gate in range(4))
        cell = keep * _sigmoid(remember) * cell + _sigmoid(admit) * _tanh(news)
        hidden = _sigmoid(show) * _tanh(cell)
        outputs.append(hidden)
    return [concat(outputs, 0), *([hidden, cell] if layer.param.flag("expose_hidden") else [])]


@kind("RNN", *_RECURRENT)
def rnn(layer: CaffeLayer, x: Node, continues: Node, *others: Node) -> list[Node]:
    """Unrolled over a fixed number of steps."""
    width = layer.param.integer("num_output", least=1)
    projected, (hidden,) = _start(layer, x, others, gates=1, states=1)
    feedback, states = _feedback(layer, width, width), []
    for driven, keep in _steps(projected, continues):
        hidden = _tanh(driven + feedback(hidden * keep))
        states.append(hidden)
    y = _tanh(dense(concat(states, 0), 2, layer.blob("kernel", (width, width), "weight_filler"), layer.bias(width)))
    return [y, *([hidden] if layer.param.flag("expose_hidden") else [])]


def _start(layer: CaffeLayer, x: Node, others: tuple[Node, ...], gates: int, states: int) -> tuple[Node, list[Node]]:
    """What the inputs add to the gates at every step, and the first states, which are [1, N, width]."""
    width = layer.param.integer("num_output", least=1)
    given = states if layer.param.flag("expose_hidden") else 0
    if x.rank < 2 or len(others) - given not in (0, 1):
        raise ShapeError(
            f"it takes a sequence [T, N, ...], its markers, at most one static input and {given} states, "
            f"but has {shape_text(x.shape)} and {len(others)} bottoms after the markers."
        )
    rows, batch = gates * width, x.shape[1]
    projected = dense(x, 2, layer.blob("kernel", (rows, volume(x.shape[2:])), "weight_filler"), layer.bias(rows))
    if len(others) > given:
        fixed = others[0]
        require_shape(fixed.shape[:1], (batch,))
        weight = layer.blob("kernel", (rows, volume(fixed.shape[1:])), "weight_filler")
        projected += dense(fixed, 1, weight, np.zeros(rows, "f4"))
    first = list(others[-given:]) if given else [filled(0, (1, batch, width))] * states
    for state in first:
        require_shape(state.shape, (1, batch, width))
    return projected, first


def _feedback(layer: CaffeLayer, rows: int, width: int) -> Callable[[Node], Node]:
    weight = constant(layer.blob("kernel", (rows, width), "weight_filler").T.copy())  # one node for all steps
    return lambda hidden: ops.MatMul()(hidden, weight)


def _steps(projected: Node, continues: Node) -> Iterator[tuple[Node, Node]]:
    require_shape(continues.shape, projected.shape[:2])
    if not isinstance(projected.shape[0], int) or projected.shape[0] > MAX_STEPS:
        raise ShapeError(f"axis 0 of {shape_text(continues.shape)} is time: it must be fixed, and at most {MAX_STEPS}.")
    markers = reshape(continues, *continues.shape, 1)
    for time in range(*static(projected.shape[:1])):
        yield narrow(projected, 0, time, 1), narrow(markers, 0, time, 1)
