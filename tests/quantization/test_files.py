"""int8 ONNX files: what runtimes make of them, their two checks, and the commands."""

import re
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import convchain
from convchain import ConvchainError
from convchain.artifact.heads import DARKNET_HEADS
from convchain.emit.onnx.writer import Writer
from convchain.ir import ops
from convchain.quantization import layers
from convchain.quantization.photos import read_photos
from convchain.system.progress import silent
from tests.faults import write_retrained
from tests.quantization.nets import conv, forked
from tests.support import SAMPLE, SHAPES, contents, model_of, normal, placeholder


@pytest.fixture
def convert(samples, tmp_path):
    def converted(model, **options):
        file = samples(x=normal(12, *model.inputs["x"].shape[1:]))
        return model.to_onnx(tmp_path / "m.onnx", **{"precision": "int8", "calibrate": file, "min_snr": 0} | options)

    return converted


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("activation", [ops.LeakyRelu(0.1), ops.LeakyRelu(0), ops.Mish()], ids=repr)
def test_onnxruntime_runs_each_layer_on_integers(activation, symmetric, convert, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    onnxruntime.InferenceSession(path := convert(forked(activation), symmetric=symmetric), options)
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node)
    assert (counts["QLinearConv"], counts["QGemm"]) == (7, 1)
    onnx.checker.check_model(path, full_check=True)
    stored = [onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer if "zero_point" in x.name]
    assert {x.dtype.name for x in stored} == {"int8"}
    assert any(x.any() for x in stored) == (not symmetric and activation == ops.LeakyRelu(0))


def test_openvino_runs_each_layer_on_integers(convert):
    path, x = convert(model := forked()), normal(1, 3, 12, 12)
    compiled = pytest.importorskip("openvino").Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    kernels = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    weighted = [x for x in kernels if x["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    assert sum(x["runtimePrecision"].astype(str) in ("u8", "i8") for x in weighted) == 8
    want = model.run({"x": x})["y1"]
    assert np.square(compiled(x)["y1"] - want).mean() < want.var() / 300


def test_integer_kernels_give_the_models_values_at_full_scale(convert):
    """Here pairs of products would saturate on AVX2, if the weights took a whole byte."""
    x = placeholder(1, 32, 5, 5)
    inner = conv("inner", x)
    inner = replace(inner.op, weight=np.abs(inner.op.weight).clip(0.1))(x)
    model = model_of([x], [conv("last", inner, size=1)])
    runner, x = convchain.Runner(convert(model)), normal(1, 32, 5, 5, seed=7) * 2
    exact = layers.quantized(model.graph, runner.metadata.quantization)
    np.testing.assert_allclose(runner.run({"x": x})["y0"], replace(model, graph=exact).run({"x": x})["y0"], atol=1e-4)


def one_weight_moved(levels):
    levels = levels.copy()
    levels.flat[5] += 8
    return levels


@pytest.mark.parametrize(
    ("layer", "role", "fault"),
    [
        ("branch", "weight", one_weight_moved),
        ("depthwise", "scale", lambda scale: scale * 1.01),
        ("first", "zero_point", lambda zero_point: zero_point + 1),
        ("dense", "bias", lambda bias: bias + 0.02),
        ("side", "bias", lambda bias: bias + 0.02),
    ],
)
def test_conversion_catches_a_fault_in_the_file(layer, role, fault, convert, monkeypatch, tmp_path):
    constant = Writer.constant

    def faulty(w, value, dtype, kind="constant"):
        return constant(w, fault(value) if (w.layer, kind) == (layer, role) else value, dtype, kind)

    monkeypatch.setattr(Writer, "constant", faulty)
    with pytest.raises(ConvchainError, match="output 'y1' is off" if layer == "side" else f"diverges: layer {layer}"):
        convert(forked())
    assert not (tmp_path / "m.onnx").exists()


def test_conversion_catches_a_fault_that_the_file_and_its_model_share(convert, monkeypatch):
    """The choice of layers sees the right weights, so only the photos held out can tell."""
    rounded = layers.with_int8_weights
    monkeypatch.setattr(layers, "with_int8_weights", lambda op, scale: rounded(replace(op, bias=op.bias * 0), scale))
    with pytest.raises(ConvchainError, match=r"on the 3 photos held out, int8 leaves .* \(limit 18\)"):
        convert(forked(), min_snr=None)


@pytest.mark.parametrize(
    "options",
    [*({"head": head} for head in DARKNET_HEADS), {"batch": 2}, {"head": "nms", "size": "dynamic", "batch": "dynamic"}],
    ids=str,
)
def test_every_head_and_size(options, photos, shapes_onnx, tmp_path):
    model = convchain.load(SHAPES / "shapes.cfg", **options)
    conversion = model.save(tmp_path / "m.onnx", precision="int8", calibrate=photos)
    assert conversion.calibration.share_of_work > 0.5
    assert not conversion.verification.not_run and not conversion.verification.unchecked
    if model.metadata.nms:
        got, want = (convchain.Runner(path).detect(SAMPLE) for path in (conversion.path, shapes_onnx))
        assert sorted(x.class_id for x in got) == sorted(x.class_id for x in want)


def test_the_commands(command, workspace, photos):
    ending = command(
        "darknet", "shapes.cfg", "--precision", "int8", "--calibrate", photos, "--size", 128, "--letterbox"
    )
    assert re.search(r"int8 +\d+ of \d+ layers(?s:.*)[\d.]+ dB against fp32 on 3 other photos", ending.out + ending.err)
    line = re.search("convchain (eval .*)", ending.out + ending.err)[1].replace("LABELLED_PHOTOS", str(photos))
    assert "--size 128" in line and "--letterbox" in line
    assert command(*line.split(), "--max-drop", 3).code == 0
    assert "int8" in command("inspect", "shapes.onnx").out
    assert "QLinearConv" in command("bench", "shapes.onnx", "--layers", "--seconds", 0.01).out
    assert command("onnx", "shapes.onnx", "-o", "again.onnx").code == 0
    assert [x.class_id for x in convchain.Runner("again.onnx").detect(SAMPLE)] == [
        x.class_id for x in convchain.Runner("shapes.onnx").detect(SAMPLE)
    ]
    assert command("verify", "shapes.cfg", "--against", "shapes.onnx").code == 0
    write_retrained("shapes.weights", "other.weights")
    assert "differs from" in command("verify", "shapes.cfg", "other.weights", "--against", "shapes.onnx").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--precision int8", "needs --calibrate"),
        ("--calibrate PHOTOS", "--calibrate applies only with --precision int8"),
        ("--precision fp16 --min-snr 30", "--min-snr applies only with --precision int8"),
        ("--precision int8 --calibrate PHOTOS --min-snr nan", "--min-snr must be a number of dB"),
        ("--precision int8 --calibrate PHOTOS --to caffe", "For --to caffe, leave out --precision and --calibrate"),
        ("--precision int8 --calibrate PHOTOS --opset 11", "needs --opset 13"),
        ("--precision int8 --calibrate sample.png", "at least 8 different photos, and sample.png has 1"),
        ("--precision int8 --calibrate nowhere", "nowhere"),
    ],
)
def test_refusals(words, message, command, workspace, photos):
    before = contents(workspace)
    ending = command("darknet", "shapes.cfg", *words.replace("PHOTOS", str(photos)).split())
    assert ending.code == 1 and message in ending.err
    assert contents(workspace) == before


def test_unsuitable_photos_are_left_out(shapes, photos, tmp_path):
    Image.new("RGB", (40, 30)).save(tmp_path / "black.png")
    Image.open(SAMPLE).point(lambda value: value // 20).save(tmp_path / "dark.png")
    (tmp_path / "broken.jpg").write_text("no photo")
    for index in range(8):
        shutil.copy(photos / "0.png", tmp_path / f"copy{index}.png")
    with pytest.raises(ConvchainError, match="has 1 besides") as refusal:
        read_photos(tmp_path, shapes.metadata, silent)
    assert all(part in str(refusal.value) for part in ("2 blank", "1 unreadable", "7 repeated"))

    (tmp_path / "train.txt").write_text("".join(f"{x}\n" for x in [*photos.glob("*.png"), tmp_path / "black.png"]))
    (tmp_path / "obj.data").write_text("train = train.txt\nvalid = none.txt\n")
    found = read_photos(tmp_path / "obj.data", shapes.metadata, silent)
    assert found.counts == (9, 3)
    assert len({x["input"].tobytes() for x in (*found.calibrating, *found.held_out)}) == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"input": x * 255}, "but photos give this model 0 to 1"),
        (lambda x: {"input": x * np.nan}, "finite numbers"),
        (lambda x: {"input": x * 0}, "has 0 besides 8 blank"),
        (lambda x: {"input": x[:, :, 1:]}, "do not fit the model"),
        (lambda x: {"a": x, "b": x}, r"must hold \['input'\]"),
    ],
)
def test_unsuitable_arrays_are_refused(change, message, shapes, samples):
    x = np.random.default_rng(0).random((8, *shapes.inputs["input"].shape[1:]), "f4")
    with pytest.raises(ConvchainError, match=message):
        read_photos(samples(**change(x)), shapes.metadata, silent)
