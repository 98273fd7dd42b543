"""LSTM, GRU and RNN against onnxruntime, in the reference, written back, unrolled and compiled."""

from itertools import product

import numpy as np
import pytest

import convchain
from convchain.ir import ops, reference
from convchain.ir.rewrites import decompose
from tests.emit.tvm.cpu.support import MACHINES, Compiled
from tests.importers.onnx.files import assert_like_onnxruntime, built, in_onnxruntime, loaded
from tests.support import IS_LONG, assert_close, normal, opened

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH = 'direction="bidirectional"'
WEIGHTS = {"w": normal(1, 3, 5), "r": normal(1, 3, 3)}
# Each has its operator, attributes and optional inputs.
LAYERS = {
    "lstm": ("LSTM", BOTH, "b"),
    "lstm with everything": ("LSTM", f"{BOTH}, clip=0.9", "b, lengths, h, c, p"),
    "keras lstm": (
        "LSTM",
        'activations=["HardSigmoid", "Relu", "Tanh"], activation_alpha=[0.3], activation_beta=[0.4]',
        'b, "", h',
    ),
    "gru": ("GRU", 'direction="reverse"', "b, lengths, h"),
    "pytorch gru": ("GRU", f"{BOTH}, linear_before_reset=1", 'b, "", h'),
    "rnn": ("RNN", f'{BOTH}, activations=["Relu", "Relu"]', '""'),
}


def recurrent(name, steps="steps", batch="batch", width=37):
    operator, attributes, optional = LAYERS[name]
    directions, rows = 1 + (BOTH in attributes), GATES[operator] * width
    outputs = ["y", "last_h", "last_c"][: 1 if name == "lstm" else 2 + (operator == "LSTM")]
    body = f"""lengths = Cast<to=6>(counts)
        {", ".join(outputs)} = {operator}<hidden_size={width}, {attributes}>(x, w, r, {optional})"""
    state = (directions, batch, width)
    shapes = {"w": (rows, 5), "r": (rows, width), "b": (2 * rows,), "p": (3 * width,)}
    weights = {key: normal(directions, *shape, seed=ord(key)) / 6 for key, shape in shapes.items()}
    inputs = {"x": (steps, batch, 5), "counts": (batch,), "h": state, "c": state}
    return built(body, inputs, outputs=" ".join(outputs), **weights)


def inputs_for(model, steps, batch):
    directions, _, width = model.inputs["h"].shape
    states = {name: normal(directions, batch, width, seed=ord(name)) for name in "hc"}
    return {"x": normal(steps, batch, 5), "counts": np.arange(steps, steps + batch, dtype="f4") % (steps + 1), **states}


@pytest.mark.parametrize("name", LAYERS)
def test_any_length_and_batch(name, tmp_path):
    model = loaded(proto := recurrent(name), tmp_path)
    written = opened(model, "onnx", tmp_path)
    for runner in (model, written, convchain.load(tmp_path / "model.onnx")):
        for steps, batch in ((1, 1), (6, 9)):
            assert_like_onnxruntime(runner, proto, inputs_for(model, steps, batch))


@pytest.mark.parametrize("width", [37, 1, 128] if IS_LONG else [37])
@pytest.mark.parametrize(
    ("name", "machine"),
    list(product(LAYERS, MACHINES))
    if IS_LONG
    else [("lstm with everything", "avx2"), ("gru", "neon"), ("pytorch gru", "avx512")],
)
def test_compiled(name, machine, width, tmp_path):
    model = loaded(proto := recurrent(name, width=width), tmp_path)
    module = Compiled(model, MACHINES[machine])
    for steps, batch, threads in ((1, 1, 5), (6, 9, 3), (3, 101, 1)):
        inputs = inputs_for(model, steps, batch)
        for got, want in zip(module(inputs, threads), in_onnxruntime(proto, inputs), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize(("layout", "shape"), [(0, ("steps", "batch", 5)), (1, ("batch", "steps", 5))])
def test_a_dynamic_length_is_verified_and_tuned_over_many_steps(layout, shape, tmp_path):
    proto = built(f"y = RNN<layout={layout}>(x, w, r)", shape, opset=14, **WEIGHTS)
    assert loaded(proto, tmp_path).metadata.default_sizes == {"steps": 32, "batch": 1}


@pytest.mark.parametrize("name", LAYERS)
def test_unrolled(name, tmp_path):
    model = loaded(proto := recurrent(name, steps=4), tmp_path)
    graph, inputs = decompose(model.graph, lambda node: isinstance(node.op, ops.Recurrence)), inputs_for(model, 4, 3)
    for got, want in zip(reference.run(graph, inputs).values(), in_onnxruntime(proto, inputs), strict=True):
        assert_close(got, want)


def test_a_target_without_loops_needs_a_fixed_length(tmp_path):
    with pytest.raises(convchain.ConvchainError, match=r"layer y: this target has no loops.*--input-shape"):
        loaded(recurrent("lstm"), tmp_path).to_relax()


def test_stored_zero_states_follow_the_chosen_batch(tmp_path):
    proto = built('y = RNN<hidden_size=3>(x, w, r, "", "", h)', (4, 1, 5), h=np.zeros((1, 1, 3), "f4"), **WEIGHTS)
    model = loaded(proto, tmp_path, input_shapes={"x": (4, 2, 5)})
    assert "fixes the batch at 1" in model.notes[0].finding
    assert_like_onnxruntime(
        model, built("y = RNN<hidden_size=3>(x, w, r)", (4, 2, 5), **WEIGHTS), {"x": normal(4, 2, 5)}
    )


def test_stored_lengths_do_not_cut_a_longer_sequence_short(tmp_path):
    proto = built('y = RNN<hidden_size=3>(x, w, r, "", lengths)', (4, 1, 5), lengths=np.array([4], "i4"), **WEIGHTS)
    with pytest.raises(convchain.ConvchainError, match="sequence_lens are constants"):
        loaded(proto, tmp_path, input_shapes={"x": (9, 1, 5)})
    assert loaded(proto, tmp_path, input_shapes={"x": (4, 2, 5)}).outputs["y"].shape == (4, 1, 2, 3)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ('activations=["Softsign"]', "Softsign is none of"),
        (f'{BOTH}, activations=["Relu", "Tanh"]', "same 1 activations"),
        ("activations=[7]", "7 is none of"),
        ("clip=0.0", "clip must be above 0"),
        ("layout=2", "layout must be 0 or 1"),
        ("hidden_size=4", r"an R of \[1, 4, 4\]"),
    ],
)
def test_refusals(attributes, message, tmp_path):
    directions = 1 + (BOTH in attributes)
    proto = built(f"y = RNN<{attributes}>(x, w, r)", (4, 1, 5), w=normal(directions, 3, 5), r=normal(directions, 3, 3))
    with pytest.raises(convchain.ConvchainError, match=message):
        loaded(proto, tmp_path)
