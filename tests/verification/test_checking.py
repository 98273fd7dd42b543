"""Verification stops faults, and raises no false alarms."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

import convchain
from convchain import ConvchainError
from convchain.artifact.formats import FORMATS
from convchain.ir import Window, ops, reference
from convchain.verification import Mismatch, seeded_samples, verify
from tests.faults import with_fault
from tests.support import SHAPES, TWO_HEADS, contents, model_of, normal, placeholder


def wrong_slope(op):
    return ops.LeakyRelu(0.11) if isinstance(op, ops.LeakyRelu) else op


def lost_bias(op):
    return replace(op, bias=op.bias * 0) if isinstance(op, ops.Conv) and len(op.bias) == 8 else op


def plant(monkeypatch, to, fault):
    """From now on, the emitter for `to` writes `fault(op)` in place of each op."""
    write = resolve_name(FORMATS[to].write)
    monkeypatch.setattr(
        FORMATS[to].write.replace(":", "."), lambda graph, *rest: write(with_fault(graph, fault), *rest)
    )


def judge(model, spoil):
    """Verify the reference against itself, after `spoil` has changed its outputs in place."""

    def run(inputs):
        spoil(outputs := model.run(inputs))
        return outputs

    return verify(model.graph, model.metadata, run)


def judge_with_rounding(model, error=2e-6):
    """Verify against the reference with each convolution rounded differently, as in any other runtime."""

    def rounded(node, value):
        noise = normal(*value.shape) * error * np.abs(value).mean()
        return value + noise if isinstance(node.op, ops.Conv) else value

    return verify(model.graph, model.metadata, lambda inputs: reference.run(model.graph, inputs, rounded))


@pytest.mark.parametrize("fault", [wrong_slope, lost_bias])
@pytest.mark.parametrize("to", FORMATS)
def test_a_fault_in_an_emitter_is_stopped(shapes, workspace, monkeypatch, to, fault):
    output = Path("out" + FORMATS[to].suffix)
    output.write_text("earlier")
    before = contents(workspace)
    plant(monkeypatch, to, fault)
    with pytest.raises(ConvchainError, match=r"Verification failed: output .* Nothing was written"):
        shapes.save(output)
    assert contents(workspace) == before


def test_no_verify_keeps_the_file_and_says_so(shapes, tmp_path, monkeypatch):
    plant(monkeypatch, "onnx", lost_bias)
    conversion = shapes.save(tmp_path / "out.onnx", verify=False)
    assert conversion.path.exists()
    assert str(conversion.verification) == "Not verified: it was switched off."


@pytest.mark.parametrize("head", ["raw", "packed", "nms"])
def test_a_fault_shows_through_each_head(tmp_path, monkeypatch, head):
    plant(monkeypatch, "onnx", wrong_slope)
    with pytest.raises(ConvchainError, match="Verification failed"):
        convchain.load(SHAPES / "shapes.cfg", head=head).to_onnx(tmp_path / "out.onnx")


@pytest.mark.parametrize("to", ["onnx", "tvm", "relay"])
def test_a_fault_is_stopped_where_nms_would_hide_it(tmp_path, monkeypatch, to):
    def in_the_first_head(op):
        return op.scaled(np.full(16, 1.1, "f4")) if isinstance(op, ops.Conv) and op.weight.shape[:2] == (16, 64) else op

    plant(monkeypatch, to, in_the_first_head)
    with pytest.raises(ConvchainError, match="a tensor before the NMS is off by"):
        convchain.load(SHAPES / "shapes.cfg", head="nms").save(tmp_path / f"out{FORMATS[to].suffix}")


def test_losing_the_only_detection_to_a_tie_proves_nothing():
    model = convchain.load(SHAPES / "shapes.cfg", head="nms")
    (sample,) = seeded_samples(model.graph, model.metadata)
    best = float(sample.expected["detections"][0, 0, 4])
    model = convchain.load(SHAPES / "shapes.cfg", head="nms", conf=best - 1e-7)
    sample = replace(sample, expected=model.run(sample.inputs))
    nothing = {"detections": np.zeros_like(sample.expected["detections"])}
    assert "rounding alone" in verify(model.graph, model.metadata, lambda _: nothing, [sample]).not_run


def test_a_fault_in_nms_is_stopped(tmp_path, monkeypatch):
    plant(monkeypatch, "onnx", lambda op: replace(op, threshold=1.0) if isinstance(op, ops.Nms) else op)
    model = convchain.load(TWO_HEADS, head="nms", iou=0.1)
    with pytest.raises(ConvchainError, match="Verification failed"):
        model.to_onnx(tmp_path / "out.onnx")


def test_the_input_makes_a_trained_detector_see_things():
    model = convchain.load(SHAPES / "shapes.cfg", head="nms")
    (sample,) = seeded_samples(model.graph, model.metadata)
    assert sample.expected["detections"][0, 0, 4] > 0.25


def test_a_dynamic_model_is_tried_at_two_sizes():
    model = convchain.load(SHAPES / "shapes.cfg", size="dynamic", batch="dynamic")
    first, second = (sample.inputs["input"].shape for sample in seeded_samples(model.graph, model.metadata))
    assert first == (1, 3, 160, 160)
    assert all(first[axis] != second[axis] for axis in (0, 2, 3))
    assert second[2] != second[3]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("head", ["raw", "boxes", "packed", "nms"])
def test_one_value_that_is_not_finite_is_a_mismatch(head, value):
    model = convchain.load(SHAPES / "shapes.cfg", head=head)
    with pytest.raises(Mismatch):
        judge(model, lambda outputs: next(iter(outputs.values())).put(-1, value))


def test_boxes_in_pixels_do_not_hide_an_error_in_the_scores():
    def spoil(outputs):
        outputs["output"][0, 5, 7] += 0.01

    with pytest.raises(Mismatch):
        judge(convchain.load(SHAPES / "shapes.cfg", head="packed"), spoil)


def test_an_error_in_one_box_shows(shapes):
    def spoil(outputs):
        outputs["boxes"][0, 7, 0] += 0.01

    with pytest.raises(Mismatch, match="output 'boxes' is off by"):
        judge(shapes, spoil)


@pytest.mark.parametrize(
    ("spoil", "finding"),
    [
        (lambda outputs: outputs.pop("scores"), "is missing"),
        (lambda outputs: outputs.update(scores=outputs["scores"][0]), r"is float32\[250, 3\]"),
        (lambda outputs: outputs.update(scores=outputs["scores"].astype("f8")), "is float64"),
    ],
)
def test_another_signature_is_a_mismatch(shapes, spoil, finding):
    with pytest.raises(Mismatch, match=finding):
        judge(shapes, spoil)


def test_outputs_that_are_all_zero_prove_nothing():
    x = placeholder(1, 3, 8, 8)
    assert "nothing to compare" in judge(model_of([x], [x * 0.0]), lambda outputs: None).not_run


def conv(x, weight):
    return ops.Conv(weight, np.zeros(len(weight), "f4"), Window.square(1, 1))(x)


def with_twin_channels():
    """Sixteen channels, of which the first two are equal but for rounding."""
    x, weight = placeholder(1, 8, 32, 32), normal(16, 8, 1, 1)
    weight[1] = weight[0] = np.abs(weight[0])
    return x, conv(x, weight)


def test_ties_in_argmax_raise_no_alarm():
    x, y = with_twin_channels()
    verification = judge_with_rounding(model_of([x], [ops.TopK(1, 1)(y)]))
    assert verification.ties > 0


def test_a_step_on_its_edge_raises_no_alarm():
    x, y = with_twin_channels()
    difference = conv(y, np.eye(16, dtype="f4")[:, :, None, None] - np.eye(16, dtype="f4")[1, :, None, None])
    model = model_of([x], [ops.Where()(ops.Greater()(difference, 0.0), 1.0, -1.0)])
    assert judge_with_rounding(model).ties > 0


def test_a_softmax_of_huge_ties_cannot_be_judged():
    x = placeholder(1, 8, 1, 1)
    model = model_of([x], [ops.Softmax(1)(conv(x, np.full((16, 8, 1, 1), 1e9, "f4")))])
    assert "rounding alone" in judge_with_rounding(model).not_run
    (sample,) = seeded_samples(model.graph, model.metadata)
    few_winners = replace(sample, expected={"y0": np.float32([0.25] * 4 + [0] * 12).reshape(1, 16, 1, 1)})
    assert "rounding alone" in verify(model.graph, model.metadata, model.run, [few_winners]).not_run


def test_a_fault_beside_ties_still_shows():
    x, y = with_twin_channels()
    with pytest.raises(Mismatch):
        judge(model_of([x], [ops.TopK(1, 1)(y)]), lambda outputs: outputs["y0"].fill(15))


def test_detections_of_equal_score_may_come_in_any_order():
    model = convchain.load(TWO_HEADS, head="nms")
    assert not judge_with_rounding(model).not_run
    (sample,) = seeded_samples(model.graph, model.metadata)
    rows = sample.expected["detections"]
    rows[0, 1, 4] = rows[0, 0, 4]
    swapped = rows[:, [1, 0, *range(2, rows.shape[1])]]
    assert verify(model.graph, model.metadata, lambda _: {"detections": swapped}, [sample]).errors == {"detections": 0}
    with pytest.raises(Mismatch):
        verify(model.graph, model.metadata, lambda _: {"detections": rows[:, ::-1]}, [sample])
