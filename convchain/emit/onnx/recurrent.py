"""Recurrences as LSTM, GRU and RNN. Those cannot start anew within a sequence, so Caffe's markers need a Scan."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from convchain.emit.onnx.operators import emit, emit_nodes
from convchain.emit.onnx.writer import Writer, element_type, value_info
from convchain.ir import Node, ops
from convchain.ir.build import reshape

_DIRECTIONS = {(False,): "forward", (True,): "reverse", (False, True): "bidirectional"}


@emit.register
def _recurrence(op: ops.Lstm | ops.Gru | ops.Rnn, node: Node, w: Writer, *inputs: str) -> str:
    known = {ops.Input(name, x.type)(): name for x, name in zip(node.inputs, inputs, strict=True)}
    y, *last = (_as_scan if op.marks == "continues" else _as_operator)(op, w, known)
    if not op.gives_states:
        return y
    return w.add("Concat", y, *(w.add("Reshape", state, w.integers((1, *node.shape[1:]))) for state in last), axis=0)


def _as_operator(op: ops.Recurrence, w: Writer, known: dict[Node, str]) -> list[str]:
    x, *states = list(known.values())[: 1 + op.states]
    lengths = ""
    if op.marks:
        *_, markers = known
        counts = reshape(ops.ReduceSum((0,))(markers), markers.shape[1])
        lengths = w.add("Cast", emit_nodes(w, [counts], known)[counts], to=element_type("int32"))

    attributes, peepholes, feedback_bias = _attributes(op), [], np.zeros_like(op.bias)
    if isinstance(op, ops.Gru) and op.reset_bias is not None:
        feedback_bias[:, -op.width :], attributes["linear_before_reset"] = op.reset_bias, 1
    if isinstance(op, ops.Lstm) and op.peepholes is not None:
        peepholes = [w.constant(op.peepholes.reshape(len(op.backward), -1), "float32", "peepholes")]
    arrays = {"weight": op.weight, "feedback": op.feedback, "bias": np.hstack([op.bias, feedback_bias])}
    weights = [w.constant(array, "float32", role) for role, array in arrays.items()]
    outputs = 1 + op.states * op.gives_states
    return w.add_many(type(op).__name__.upper(), outputs, x, *weights, lengths, *states, *peepholes, **attributes)


def _attributes(op: ops.Recurrence) -> dict[str, Any]:
    """Those that are None are left out, since some runtimes take only the defaults."""
    listed = op.activations * len(op.backward)
    hard = [activation for activation in listed if activation.name == "HardSigmoid"]
    return {
        "hidden_size": op.width,
        "direction": _DIRECTIONS[op.backward],
        "clip": op.clip,
        "activations": [activation.name for activation in listed] or None,
        "activation_alpha": [activation.slope for activation in hard] or None,
        "activation_beta": [activation.offset for activation in hard] or None,
    }


def _as_scan(op: ops.Recurrence, w: Writer, known: dict[Node, str]) -> list[str]:
    """For one direction, forward."""
    x, *first, markers = known
    steps, batch, _ = x.shape
    given = [*(reshape(state, batch, op.width) for state in first), op.projected(x), reshape(markers, steps, batch, 1)]
    outer = emit_nodes(w, given, known)

    step = op.step_graph(0, batch)
    (driven, marker, *old), (result, *new) = step.inputs.values(), step.outputs.values()
    inputs = {x: w.names.fresh(f"{w.layer}/{name}") for name, x in step.inputs.items()}
    nodes: list[NodeProto] = []
    with w.scope(nodes):
        names = emit_nodes(w, new, inputs)
        outputs = [value_info(w.add("Identity", names[y]), y.type) for y in (*new, result)]
    declared = [value_info(inputs[x], x.type) for x in (*old, driven, marker)]
    body = helper.make_graph(nodes, w.names.fresh("step"), declared, outputs)
    *last, y = w.add_many("Scan", len(outputs), *(outer[x] for x in given), body=body, num_scan_inputs=2)
    return [w.add("Reshape", y, w.integers((steps, 1, batch, op.width))), *last]
