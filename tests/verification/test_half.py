"""fp16: layers that it cannot hold stay in fp32, and box decoding is held to a tight limit."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import convchain
from convchain import ConvchainError, audit
from convchain.ir import Window, ops
from tests.importers.onnx.files import built, loaded
from tests.support import MODELS, SHAPES, TWO_HEADS, model_of, normal, placeholder

CFG = SHAPES / "shapes.cfg"
WHITE = {"x": np.full((1, 3, 4, 4), 255, "f4")}
FLOAT16, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def amplifier(folder, gain, last="Identity", **options):
    """Three convolutions: one multiplies by `gain`, the next divides by it, and the third changes nothing."""
    weights = {"up": np.full((3, 3, 1, 1), gain / 3, "f4"), "down": np.full((3, 3, 1, 1), 1 / 3 / gain, "f4")}
    body = f"big = Conv(x, up) small = Conv(big, down) z = Conv(small, same) y = {last}(z)"
    same = np.eye(3, dtype="f4")[..., None, None] / 255
    return loaded(built(body, [1, 3, 4, 4], same=same, **weights), folder, **options)


def in_true_half(path, inputs):
    """ONNX's own evaluator computes each node in its declared type."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(str(path)).run(None, inputs)[0]


def weight_types(path):
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    return [types[node.input[1]] for node in graph.node if node.op_type == "Conv"]


@pytest.fixture
def all_in_half(monkeypatch):
    """Conversions keep no layer in fp32, as other converters do."""
    monkeypatch.setattr("convchain.verification.half.out_of_range", lambda *_: [])


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("options", [{}, {"scale": 1}], ids=["unknown range", "pixels"])
@pytest.mark.parametrize("gain", [300, 1e6, 1e-9])
def test_layers_beyond_the_range_stay_in_fp32(tmp_path, gain, options, verify):
    conversion = amplifier(tmp_path, gain, **options).save(tmp_path / "m.onnx", precision="fp16", verify=verify)
    np.testing.assert_allclose(in_true_half(conversion.path, WHITE), 1, rtol=3e-3)
    assert weight_types(conversion.path) == [FLOAT, FLOAT, FLOAT16]
    assert len(conversion.kept_in_fp32) == 2


def test_the_command_names_the_layers_that_stay_in_fp32(command, tmp_path):
    source = amplifier(tmp_path, 300).files[0]
    ending = command("onnx", source, "--precision", "fp16", "-o", tmp_path / "m.onnx")
    assert "values of big, small; kept in fp32" in " ".join(ending.err.split())


def test_a_stated_range_lets_all_layers_be_halved(tmp_path):
    conversion = amplifier(tmp_path, 300, scale=1 / 255).save(tmp_path / "m.onnx", precision="fp16")
    assert (weight_types(conversion.path), conversion.kept_in_fp32) == ([FLOAT16] * 3, ())
    assert "that fp16 does not overflow on inputs from 0 to 1" in conversion.verification.checked


def test_an_image_of_bytes_is_halved_too(tmp_path):
    path = convchain.load(MODELS / "onnx/onnx_uint8_unverified/model.onnx").to_onnx(
        tmp_path / "m.onnx", precision="fp16"
    )
    assert set(weight_types(path)) == {FLOAT16}


def test_a_conversion_that_overflows_is_stopped(tmp_path, all_in_half):
    with pytest.raises(ConvchainError, match=r"overflows fp16.*reaches 7\.65e\+04.*Use --precision fp32\.$"):
        amplifier(tmp_path, 300).to_onnx(tmp_path / "m.onnx", precision="fp16")
    assert amplifier(tmp_path, 300).save(tmp_path / "m.onnx", precision="fp32").verification.errors


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"], ids=["to infinity", "to a finite value"])
@pytest.mark.parametrize("foreign", [False, True])
def test_an_existing_file_that_overflows_fails(tmp_path, all_in_half, foreign, last):
    path = amplifier(tmp_path, 300, last).to_onnx(tmp_path / "m.onnx", precision="fp16", verify=False)
    if foreign:
        proto = onnx.load(path)
        del proto.metadata_props[:]
        onnx.save(proto, path)
    with pytest.raises(ConvchainError, match="overflows fp16"):
        audit(tmp_path / "source.onnx", against=path)
    assert audit(
        tmp_path / "source.onnx", against=path, scale=1 / 255 if foreign else None, inputs={"x": WHITE["x"] / 255}
    ).verification.errors


def test_rounding_that_onnxruntime_skips_is_seen(tmp_path):
    def shifted(x, bias):
        return ops.Conv(np.ones((1, 1, 1, 1), "f4"), np.float32([bias]), Window.square(1, 1))(x)

    x = placeholder(1, 1, 8, 8)
    model = model_of([x], [shifted(ops.Abs()(shifted(x, 4096)), -4096)])  # at 4096, float16 counts in fours
    with pytest.raises(ConvchainError, match="Use --precision fp32"):
        model.to_onnx(tmp_path / "m.onnx", precision="fp16")


@pytest.mark.parametrize("head", ["boxes", "packed", "nms"])
@pytest.mark.parametrize(
    ("old", "new"), [("44,44", "48,44"), ("44,44", "44.9,44"), ("[yolo]", "[yolo]\nscale_x_y=1.2")]
)
def test_a_small_fault_in_decoding_fails(tmp_path, head, old, new):
    path = convchain.load(CFG, head=head).to_onnx(tmp_path / "m.onnx", precision="fp16")
    assert "box decoding to 1e-04" in audit(CFG, against=path).verification.checked
    (tmp_path / "edited.cfg").write_text(CFG.read_text().replace(old, new, 1))
    with pytest.raises(ConvchainError, match=r"(?s)limit 1e-04.*diverges: .*layer yolo_13\."):
        audit(tmp_path / "edited.cfg", SHAPES / "shapes.weights", against=path)


@pytest.mark.parametrize("head", ["boxes", "nms"])
@pytest.mark.parametrize("case", ["region_softmax", "gaussian_yolo", "yolo_new_coords"])
def test_decoding_is_held_tight_in_each_kind_of_head(tmp_path, case, head):
    cfg = MODELS / "darknet" / case / "model.cfg"
    path = convchain.load(cfg, head=head).to_onnx(tmp_path / "m.onnx", precision="fp16")
    before, anchors = cfg.read_text().replace("anchors = ", "anchors=").split("anchors=", 1)
    numbers, rest = anchors.split("\n", 1)
    wider = ",".join(str(float(number) * 1.02) for number in numbers.split(","))
    (tmp_path / "edited.cfg").write_text(f"{before}anchors={wider}\n{rest}")
    with pytest.raises(ConvchainError, match="limit 1e-04"):
        audit(tmp_path / "edited.cfg", cfg.with_suffix(".weights"), against=path)


def test_decoding_is_checked_in_a_file_that_was_halved_later(shapes_onnx, tmp_path):
    path = convchain.load(shapes_onnx).to_onnx(tmp_path / "m.onnx", precision="fp16")
    assert "box decoding to 1e-04" in audit(CFG, against=path).verification.checked


def test_a_dynamic_detector_raises_no_alarm(tmp_path):
    model = convchain.load(TWO_HEADS, head="nms", size="dynamic", batch="dynamic")
    verification = model.save(tmp_path / "m.onnx", precision="fp16").verification
    assert ("box decoding to 1e-04" in verification.checked, verification.unchecked) == (True, ())


def magnifier(folder, shift=0.0):
    """Like a detector on noise: every score is tiny, so an error in a logit is the same share of its score."""
    first, last = normal(8, 3, 3, 3) / 4, np.float32([1, -1] * 4).reshape(1, 8, 1, 1)
    offsets = {"up": np.full(8, 70, "f4"), "down": np.float32([shift - 5])}
    body = "h = Conv(x, first, up) logits = Conv(h, last, down) y = Sigmoid(logits)"
    folder.mkdir(exist_ok=True)
    return loaded(built(body, [1, 3, 34, 34], first=first, last=last, **offsets), folder, scale=1 / 255)


def test_rounding_that_a_sigmoid_magnifies_is_no_fault(tmp_path):
    conversion = magnifier(tmp_path).save(tmp_path / "m.onnx", precision="fp16")
    (moved,) = conversion.verification.unchecked
    assert "of the 1,024 values of 'y', which fp16 rounding alone moves by up to" in moved
    assert audit(tmp_path / "source.onnx", against=conversion.path).verification.unchecked == (moved,)


@pytest.mark.parametrize("shift", [-0.125, 0.125])
def test_a_fault_of_about_the_size_of_that_rounding_is_one(tmp_path, shift):
    path = magnifier(tmp_path / "wrong", shift=shift).to_onnx(tmp_path / "m.onnx", precision="fp16", verify=False)
    with pytest.raises(ConvchainError, match="limit 3e-02"):
        audit(magnifier(tmp_path).files[0], against=path)


def test_a_fault_in_the_rewrite_does_not_excuse_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("convchain.ir.rewrites.precision._halved", lambda x, _: (x + 0.125 * (x == -5)).astype("f2"))
    with pytest.raises(ConvchainError, match="limit 3e-02"):
        magnifier(tmp_path).to_onnx(tmp_path / "m.onnx", precision="fp16")
