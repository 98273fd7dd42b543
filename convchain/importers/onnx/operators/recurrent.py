"""LSTM, GRU and RNN."""

from dataclasses import replace
from typing import Any, get_args, get_type_hints

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.onnx.call import Call, Unsupported, operator
from convchain.importers.onnx.file import text
from convchain.importers.onnx.values import is_plain
from convchain.ir import Node, ops
from convchain.ir.build import along, cast, filled, narrow, reshape, transpose
from convchain.ir.dims import shape_text
from convchain.ir.ops.recurrent import Activation

_KINDS: dict[str, type[ops.Recurrence]] = {"LSTM": ops.Lstm, "GRU": ops.Gru, "RNN": ops.Rnn}
_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS = {name.lower(): name for name in get_args(get_type_hints(Activation)["name"])}


@operator("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm(call: Call) -> list[Node]:
    """onnxruntime rounds the states by their range in each thread's share of the batch, so it has no one result."""
    call.repair(
        "onnxruntime rounds its input and states, in a way that depends on its threads", "only its weights are rounded"
    )
    weights = [_dequantized(call, 1, "W", 8), _dequantized(call, 2, "R", 10)]
    inputs = [call.input(), *weights, *call.inputs[3:8]]
    return recurrence(replace(call, step=replace(call.step, operator="LSTM"), inputs=inputs))


def _dequantized(call: Call, index: int, name: str, scale: int) -> np.ndarray:
    """The levels are transposed. There is a scale and a zero point for each direction, or for each of its rows."""
    levels = call.known(index, name).swapaxes(1, 2).astype("f4")
    scales, zero_points = (call.known(i, f"{name}'s scale").reshape(len(levels), -1, 1) for i in (scale, scale + 1))
    return (levels - zero_points) * scales


@operator(*_KINDS)
def recurrence(call: Call) -> list[Node]:
    call.ignore("output_sequence")  # before opset 7, it said whether Y is given
    kind, batch_first = _KINDS[call.step.operator], call.integer("layout", 0)
    clip = call.real("clip") if "clip" in call.step.attributes else None
    if batch_first not in (0, 1):
        raise ConvchainError(f"its layout must be 0 or 1, not {batch_first}.")
    if clip is not None and clip <= 0:
        raise ConvchainError(f"its clip must be above 0, not {clip:g}.")

    def time_first(x: Node) -> Node:
        return transpose(x, 1, 0, 2) if batch_first else x

    x, backward = time_first(call.node()), _BACKWARD[call.choice("direction", *_BACKWARD)]
    weight, feedback = call.weights(1, "W"), call.weights(2, "R")
    width = call.integer("hidden_size", feedback.shape[-1])
    if feedback.shape != (wanted := (len(backward), kind.gates * width, width)) or x.rank != 3:
        found = f"{shape_text(x.shape)} and {shape_text(feedback.shape)}"
        raise ConvchainError(f"it needs a sequence of three axes and an R of {shape_text(wanted)}, not {found}.")
    steps, batch, inputs = x.shape
    if not isinstance(inputs, int):  # the weights settle it
        x = reshape(x, steps, batch, weight.shape[-1])

    state = (len(backward), batch, width)
    first = [time_first(_first_state(call, i)) if call.has(i) else filled(0, state) for i in range(5, 5 + kind.states)]
    markers = [_valid_steps(call, x)] if call.has(4) and not _are_whole(call, x) else []
    op = kind(
        weight=weight,
        feedback=feedback,
        backward=backward,
        activations=_activations(call, kind, len(backward)),
        clip=clip,
        marks="is_valid" if markers else None,
        gives_states=any(call.wanted[1:]),
        **_biases_and_variant(call, kind, feedback),
    )
    rows = op(x, *first, *markers)
    y = narrow(rows, 0, 0, steps)
    last = [reshape(narrow(rows, 0, steps + i, 1), *state) for i in range(kind.states * op.gives_states)]
    if markers:  # onnxruntime gives zeros for a sequence of no steps
        last = [each * reshape(narrow(markers[0], 0, 0, 1), batch, 1) for each in last]
    return [transpose(y, 2, 0, 1, 3) if batch_first else y, *map(time_first, last)]


def _first_state(call: Call, index: int) -> Node:
    """Exporters store the zeros of the batch that they saw, where they would defeat `--batch`."""
    state, x, axis = call.node(index), call.node(), 1 - call.integer("layout", 0)
    if isinstance(state.op, ops.Constant) and state.rank == 3 and state.shape[axis] != x.shape[axis]:
        one = state.op.value.take([0], axis)
        if (state.op.value == one).all():
            call.repair(f"its first state fixes the batch at {state.shape[axis]}", f"changed to {x.shape[axis]}")
            return ops.Expand(state.type.with_extent(axis, x.shape[axis]).shape)(one)
    return state


def _are_whole(call: Call, x: Node) -> bool:
    """Whether `sequence_lens` is known to say that no sequence is padded."""
    if not isinstance(lengths := call.value(4), np.ndarray):
        return False
    if all(each == x.shape[0] for each in lengths.flat):
        return True
    if is_plain(lengths) and call.context.is_resized:
        raise ConvchainError(
            "its sequence_lens are constants, which would not follow the chosen shape. "
            "Keep the shape that the model declares, or export it at the new one."
        )
    return False


def _valid_steps(call: Call, x: Node) -> Node:
    lengths = reshape(cast(call.node(4), "float32"), 1, x.shape[1])
    return cast(ops.Greater()(lengths, along(ops.Range(0, x.shape[0])(), 0, 2)), "float32")


def _activations(call: Call, kind: type[ops.Recurrence], directions: int) -> tuple[Activation, ...]:
    """Those that take an alpha and a beta use up the two lists in order."""
    alphas, betas = ([*map(float, call.attribute(f"activation_{name}", ()))] for name in ("alpha", "beta"))
    listed = []
    for name in (text(x) if isinstance(x, bytes) else str(x) for x in call.attribute("activations", ())):
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"its activation {name} is none of {', '.join(_ACTIVATIONS.values())}.")
        given = {"slope": alphas, "offset": betas} if name.lower() == "hardsigmoid" else {}
        listed.append(
            Activation(_ACTIVATIONS[name.lower()], **{key: left.pop(0) for key, left in given.items() if left})
        )
    count = len(kind.usual_activations)
    own = tuple(listed[:count])
    # The default of RNN lists two, also for one direction.
    if 0 < len(own) < count or tuple(listed) not in (own * directions, own * 2):
        raise Unsupported(f"it must have the same {count} activations in each direction.")
    return () if own == kind.usual_activations else own


def _biases_and_variant(call: Call, kind: type[ops.Recurrence], feedback: np.ndarray) -> dict[str, Any]:
    directions, rows, width = feedback.shape
    both = call.weights(3, "B").reshape(directions, 2, rows) if call.has(3) else np.zeros((directions, 2, rows), "f4")
    fields: dict[str, Any] = {"bias": both.sum(axis=1)}
    if kind is ops.Gru and call.integer("linear_before_reset", 0):
        fields["bias"][:, -width:], fields["reset_bias"] = both[:, 0, -width:], both[:, 1, -width:]
    if kind is ops.Lstm and call.integer("input_forget", 0):
        raise Unsupported("input_forget is not supported.")
    if kind is ops.Lstm and call.has(7) and (peepholes := call.weights(7, "P")).any():
        fields["peepholes"] = peepholes.reshape(directions, 3, width)
    return fields
