"""A verification says what it checked and what it could not, and its inputs can show a fault."""

import numpy as np
import onnx
import pytest

import convchain
from convchain import ConvchainError, audit
from convchain.ir import Origin, Window, at, ops
from convchain.verification import Mismatch, seeded_samples, verify
from tests.faults import with_fault
from tests.importers.darknet.cfgs import write
from tests.importers.onnx.files import built, loaded
from tests.support import MODELS, SHAPES, model_of, normal, placeholder

UINT8 = MODELS / "onnx/onnx_uint8_unverified"


def convolution(folder, **options):
    return loaded(built("c = Conv(x, w) y = Tanh(c)", [1, 3, 8, 8], w=normal(2, 3, 3, 3)), folder, **options)


def verification_of(model, folder, **options):
    return model.save(folder / "m.onnx", **options).verification


def test_a_checked_import_is_named(tmp_path):
    text = str(verification_of(convolution(tmp_path), tmp_path))
    assert text.splitlines()[1:] == ["Also checked: the import against onnxruntime, at [1, 3, 8, 8]."]


@pytest.mark.parametrize(
    ("case", "reason"),
    [("legacy_opset6_broadcast_axis", "onnxruntime cannot load"), ("bad_conv_bias_rank4", "onnxruntime is no judge")],
)
def test_the_command_says_that_an_import_was_not_checked(command, tmp_path, case, reason):
    ending = command("onnx", MODELS / "onnx" / case / "model.onnx", "-o", tmp_path / "m.onnx")
    assert ending.code == 0
    assert f"Not checked: the import, since {reason}" in " ".join(ending.out.split())


@pytest.mark.parametrize("options", [{"size": "dynamic"}, {"size": 12}, {"batch": 2}])
def test_a_resized_source_is_judged_at_its_declared_size(tmp_path, options):
    verification = verification_of(convolution(tmp_path, **options), tmp_path)
    assert verification.checked == ("the import against onnxruntime, at [1, 3, 8, 8]",)
    assert ["source.onnx declares other inputs" in what for what in verification.unchecked] == [True]


@pytest.mark.parametrize(
    "options", [{}, {"size": "dynamic"}, {"size": 12}, {"outputs": "c"}, {"outputs": "c", "batch": 2}]
)
def test_a_fault_in_the_import_is_stopped(tmp_path, monkeypatch, options):
    init = ops.Convolution.__init__
    monkeypatch.setattr(
        ops.Convolution, "__init__", lambda op, weight, *rest, **more: init(op, abs(weight), *rest, **more)
    )
    with pytest.raises(ConvchainError, match=r"onnxruntime reads .* differently"):
        verification_of(convolution(tmp_path, **options), tmp_path)


def test_a_size_that_was_not_varied_is_named(dynamic_shapes_onnx):
    found = audit(SHAPES / "shapes.cfg", against=dynamic_shapes_onnx, inputs={"input": normal(1, 3, 64, 96)})
    assert found.verification.unchecked == ("other sizes than batch 1, height 64, width 96",)


def test_an_artifact_without_layers_leaves_the_nms_inputs_unchecked():
    model = convchain.load(SHAPES / "shapes.cfg", head="nms")
    verification = verify(model.graph, model.metadata, model.run, trace=lambda *_: None)
    assert "Not checked: the boxes and scores before the NMS" in str(verification)


@pytest.mark.parametrize("suffix", [".onnx", ".so", ".relay"])
def test_an_xnor_nets_head_is_checked_behind_nms(tmp_path, suffix):
    def cfg(anchors):
        binary = "[convolutional] filters=4 size=3 pad=1 xnor=1 activation=leaky"
        head = f"[convolutional] filters=12 size=1 activation=linear [yolo] classes=1 num=2 anchors={anchors}"
        weights = normal(4 + 4 * 27 + 12 + 48) / 4
        weights[4 + 4 * 27 + 10] = -30  # so that the second anchor finds nothing
        return write(tmp_path, f"{binary} {head}", (3, 8, 8), weights)

    conversion = convchain.load(cfg("2,2,4,4"), head="nms", dialect="alexeyab").save(tmp_path / f"m{suffix}")
    assert conversion.verification.checked == ("the boxes and scores before the NMS",)
    with pytest.raises(ConvchainError, match="before the NMS"):
        audit(cfg("2,2,5,4"), against=conversion.path)


def test_other_kernels_show_behind_an_input_of_bytes():
    assert not audit(UINT8 / "model.onnx", against=UINT8 / "model.onnx").verification.unchecked
    with pytest.raises(ConvchainError, match="differs from"):
        audit(UINT8 / "model.onnx", against=UINT8 / "other.onnx")


def conv(x, weight):
    return ops.Conv(weight, np.ones(len(weight), "f4"), Window.square(1, 1))(x)


def assert_shows(model, fault):
    faulty = model_of(list(model.graph.inputs.values()), list(with_fault(model.graph, fault).outputs.values()))
    with pytest.raises(Mismatch):
        verify(model.graph, model.metadata, faulty.run)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int32", "int64", "bool"])
def test_an_image_of_any_type_shows_swapped_channels(dtype):
    x, weight = placeholder(1, 3, 8, 8, dtype=dtype), normal(2, 3, 1, 1)
    model = model_of([x], [conv(ops.Cast("float32")(x), weight)])
    swapped = ops.Conv(weight[:, ::-1], np.ones(2, "f4"), Window.square(1, 1))
    assert_shows(model, lambda op: swapped if isinstance(op, ops.Conv) else op)


@pytest.mark.parametrize(
    ("node", "shape", "dtype", "last"),
    [
        ("Gather(table, x)", [1, 1, 8, 8], "INT64", 4),
        ("Gather<axis = 1>(table, x)", [64], "INT32", 2),
        ("GatherElements(table, x)", [32, 3], "INT64", 4),
        ("GatherND(table, x)", [32, 2], "INT64", 2),
    ],
)
def test_indices_vary_and_stay_valid(tmp_path, node, shape, dtype, last):
    proto = built(f"y = {node}", shape, table=normal(5, 3))
    proto.graph.input[0].type.tensor_type.elem_type = getattr(onnx.TensorProto, dtype)
    model = loaded(proto, tmp_path)
    assert set(seeded_samples(model.graph, model.metadata)[0].inputs["x"].flat) == set(range(last + 1))
    verification = verification_of(model, tmp_path)
    assert (len(verification.checked), verification.unchecked) == (1, ())


def test_caffes_indices_in_floats_vary():
    model = convchain.load(MODELS / "caffe/embed/model.prototxt")
    assert all(
        len(np.unique(x.astype(int))) > 1 for x in seeded_samples(model.graph, model.metadata)[0].inputs.values()
    )


@pytest.mark.parametrize("branch", [ops.Tanh, ops.Sigmoid])
def test_both_sides_of_a_switch_are_tried(branch):
    x, switch = placeholder(1, 8), placeholder(name="switch", dtype="bool")
    model = model_of([x, switch], [ops.Where()(switch, ops.Tanh()(x), ops.Sigmoid()(x))])
    assert_shows(model, lambda op: ops.Exp() if isinstance(op, branch) else op)


def test_an_input_of_zeros_proves_nothing():
    model = convchain.load(UINT8 / "model.onnx")
    zeros = {name: np.zeros(x.shape, x.dtype) for name, x in model.inputs.items()}
    assert "only zeros" in audit(UINT8 / "model.onnx", against=UINT8 / "other.onnx", inputs=zeros).verification.not_run


def test_what_only_zeros_reach_is_named():
    x = placeholder(1, 3, 8, 8)
    dead = ops.LeakyRelu()(x - 1000)
    with at(Origin("late")):
        model = model_of([x], [conv(dead, normal(2, 3, 1, 1)), dead])
    assert verify(model.graph, model.metadata, model.run).unchecked == (
        "the weights of late, which only zeros reached",
        "output 'y1', which held nothing to compare",
    )


@pytest.mark.parametrize("option", [{"conf": 0.5}, {"iou": 0.5}, {"max_det": 5}])
def test_thresholds_are_refused_for_caffe(tmp_path, option):
    with pytest.raises(ConvchainError, match="does not apply with --to caffe"):
        convchain.load(SHAPES / "shapes.cfg", **option).to_caffe(tmp_path / "m.prototxt")
    assert not list(tmp_path.iterdir())
