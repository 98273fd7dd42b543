"""Recurrent layers, and those that serve them. Unless the state is exposed, every run starts from zeros."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, require_shape
from convchain.importers.caffe.weighted import dense
from convchain.ir import Node, ShapeError, ops
from convchain.ir.build import along, concat, filled, narrow, reshape, reverse, transpose
from convchain.ir.dims import shape_text, volume

_RECURRENT = ("recurrent_param", "num_output expose_hidden weight_filler bias_filler debug_info")
# Caffe's gates are input, forget, output and candidate. The IR has the middle two the other way round.
_GATE_ORDER = {ops.Lstm: [0, 2, 1, 3], ops.Rnn: [0]}


@kind("LSTM", *_RECURRENT)
def lstm(layer: CaffeLayer, x: Node, continues: Node, *others: Node) -> list[Node]:
    """With a static input, and with exposed states."""
    return _bvlc_recurrence(ops.Lstm, layer, x, continues, others)


@kind("RNN", *_RECURRENT)
def rnn(layer: CaffeLayer, x: Node, continues: Node, *others: Node) -> list[Node]:
    """With a static input, and with an exposed state."""
    hidden, *last = _bvlc_recurrence(ops.Rnn, layer, x, continues, others)
    width = layer.param.integer("num_output")
    y = dense(hidden, 2, layer.blob("kernel", (width, width), "weight_filler"), layer.bias(width))
    return [ops.Tanh()(y), *last]


@kind(
    "Lstm",
    "lstm_param",
    "num_output batch_size clipping_threshold weight_filler bias_filler",
    fork="CTPN, caffe-lstm",
)
def fork_lstm(layer: CaffeLayer, x: Node, continues: Node | None = None) -> Node:
    """On [T, N, ...]. On [T * N, ...] if it has `batch_size` or two axes, or if its weights say so."""
    width = layer.param.integer("num_output", least=1)
    stored = layer.stored[0].values.size if layer.stored else None
    has_flat_weights = stored == 4 * width * volume(x.shape[1:]) and x.shape[1:2] != (1,)
    is_flat = "batch_size" in layer.param or x.rank < 3 or has_flat_weights
    if is_flat:
        sequences = layer.param.integer("batch_size", 1, least=1)
        x = reshape(x, volume(x.shape[:1]) // sequences, sequences, volume(x.shape[1:]))
    steps, batch, *features = x.shape
    weight, feedback = (layer.blob("kernel", (4 * width, n), "weight_filler") for n in (volume(features), width))
    op = _with_weights(ops.Lstm, weight, layer.bias(4 * width), feedback)
    markers = continues and reshape(continues, steps, batch)
    (y,) = _run(op, reshape(x, steps, batch, volume(features)), markers)
    return reshape(y, steps * batch, width) if is_flat else y


@kind("ContinuationIndicator", "continuation_indicator_param", "time_step batch_size", fork="warpctc-caffe")
def continuation_indicator(layer: CaffeLayer) -> Node:
    """Markers that start each sequence once. An LSTM or RNN takes them at any length and batch."""
    steps, batch = (layer.param.integer(key, least=1) for key in ("time_step", "batch_size"))
    markers = ops.Expand((steps, batch))(along(ops.Min()(ops.Range(0, steps)(), 1), 0, 2))
    layer.context.single_starts.add(markers)
    return markers


@kind("Reverse", "reverse_param", "axis", fork="CTPN")
def reversed_axis(layer: CaffeLayer, x: Node) -> Node:
    """Along one axis."""
    return reverse(x, layer.axis(x, 0))


@kind("Transpose", "transpose_param", "dim", fork="CTPN")
def transposed(layer: CaffeLayer, x: Node) -> Node:
    """`dim` lists all axes in their new order."""
    return transpose(x, *layer.param.integers("dim"))


def _bvlc_recurrence(
    cell: type[ops.Lstm | ops.Rnn], layer: CaffeLayer, x: Node, continues: Node, others: Sequence[Node]
) -> list[Node]:
    width = layer.param.integer("num_output", least=1)
    exposed = cell.states if layer.param.flag("expose_hidden") else 0
    if x.rank < 2 or len(others) - exposed not in (0, 1):
        raise ShapeError(
            f"it takes a sequence [T, N, ...], its markers, at most one static input and {exposed} states, "
            f"but has {shape_text(x.shape)} and {len(others)} bottoms after the markers."
        )
    rows, (steps, batch, *features) = cell.gates * width, x.shape
    x = reshape(x, steps, batch, volume(features))
    weight, bias = layer.blob("kernel", (rows, x.shape[2]), "weight_filler"), layer.bias(rows)
    if len(others) > exposed:  # the static input is more features, which are the same at each step
        fixed, *others = others
        require_shape(fixed.shape[:1], (batch,))
        count = volume(fixed.shape[1:])
        weight = np.hstack([weight, layer.blob("kernel", (rows, count), "weight_filler")])
        x = concat([x, ops.Expand((steps, batch, count))(reshape(fixed, 1, batch, count))], 2)
    op = _with_weights(cell, weight, bias, layer.blob("kernel", (rows, width), "weight_filler"))
    for state in others:
        require_shape(state.shape, (1, batch, width))

    if continues in layer.context.single_starts and not exposed:
        if continues.shape != (steps, batch):
            finding = f"its markers are for {shape_text(continues.shape)} steps and sequences"
            layer.note(finding, f"taken for {shape_text((steps, batch))}")
        return _run(op, x, None)
    require_shape(continues.shape, (steps, batch))
    return _run(op, x, continues, others)


def _with_weights(
    cell: type[ops.Lstm | ops.Rnn], weight: np.ndarray, bias: np.ndarray, feedback: np.ndarray
) -> ops.Recurrence:
    def reordered(array: np.ndarray) -> np.ndarray:
        return array.reshape(cell.gates, -1)[_GATE_ORDER[cell]].reshape(1, *array.shape)

    return cell(weight=reordered(weight), bias=reordered(bias), feedback=reordered(feedback))


def _run(op: ops.Recurrence, x: Node, continues: Node | None, first: Sequence[Node] = ()) -> list[Node]:
    """The hidden states [T, N, H]. If the `first` states are given, the last ones follow, each [1, N, H]."""
    steps, batch, _ = x.shape
    op = replace(op, marks="continues" if continues else None, gives_states=bool(first))
    states = first or [filled(0, (1, batch, op.width))] * op.states
    rows = op(x, *states, *([continues] if continues else []))
    rows = reshape(rows, rows.shape[0], batch, op.width)
    return [narrow(rows, 0, 0, steps), *(narrow(rows, 0, steps + index, 1) for index in range(len(first)))]
