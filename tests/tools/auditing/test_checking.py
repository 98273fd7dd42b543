"""`convchain verify`, on our own artifacts and on those of another converter."""

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

import convchain
from convchain import ConvchainError, audit
from convchain.ir import Origin, at, ops
from tests.faults import altered, write_retrained
from tests.support import SAMPLE, SHAPES, model_of, normal, placeholder

CFG = SHAPES / "shapes.cfg"


def as_from_another_converter(path, channels_last=False):
    """Rewrites the file with no metadata, no meaningful names, and its outputs in reverse."""
    model, names = onnx.load(path), {"": ""}
    graph = model.graph
    del model.metadata_props[:], graph.value_info[:]
    graph.output.reverse()
    if channels_last:
        (x,) = graph.input
        graph.node.insert(0, helper.make_node("Transpose", ["nhwc"], [x.name], perm=(0, 3, 1, 2)))
        batch, channels, height, width = (dim.dim_value for dim in x.type.tensor_type.shape.dim)
        x.CopyFrom(helper.make_tensor_value_info("nhwc", onnx.TensorProto.FLOAT, (batch, height, width, channels)))
        for y in graph.output:
            graph.node.append(helper.make_node("Transpose", [y.name], [y.name + "_nhwc"], perm=(0, 2, 3, 1)))
            y.CopyFrom(helper.make_tensor_value_info(y.name + "_nhwc", onnx.TensorProto.FLOAT, [None] * 4))

    def anonymous(name):
        return names.setdefault(name, f"t{len(names)}")

    for node in graph.node:
        node.name, node.input[:], node.output[:] = "", map(anonymous, node.input), map(anonymous, node.output)
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = anonymous(value.name)
    onnx.save(model, path)
    return path


def test_a_sound_artifact_passes(shapes_artifact):
    result = audit(str(CFG), against=str(shapes_artifact))
    assert (list(result.verification.errors), result.notes) == (["boxes", "scores"], [])


@pytest.mark.parametrize(
    "options", [{"head": "nms", "conf": 0.1}, {"size": "96x64", "batch": 2}, {"size": "dynamic"}, {"outputs": "conv_4"}]
)
def test_the_options_of_the_conversion_need_not_be_repeated(tmp_path, options):
    model = convchain.load(CFG, **options)
    assert list(audit(CFG, against=model.to_onnx(tmp_path / "m.onnx")).verification.errors) == list(model.outputs)


@pytest.mark.parametrize(("options", "outputs"), [({}, ["raw_0", "raw_1"]), ({"outputs": "conv_4"}, ["conv_4"])])
def test_a_caffe_artifact_passes(tmp_path, options, outputs):
    result = audit(CFG, against=convchain.load(CFG, **options).to_caffe(tmp_path / "m.prototxt"))
    assert (list(result.verification.errors), result.notes) == (outputs, [])


def test_another_converters_prototxt_passes(shapes, tmp_path):
    path = shapes.to_caffe(tmp_path / "m.prototxt")
    path.write_text("".join(line for line in path.read_text().splitlines(True) if not line.startswith("#")))
    result = audit(CFG, against=path)
    assert (list(result.verification.errors), result.notes) == (["raw_0", "raw_1"], [])


def test_random_weights_do_not_pass_for_the_trained_ones(workspace):
    noise = convchain.load("shapes.cfg", random_weights=True).to_onnx("noise.onnx")
    with pytest.raises(ConvchainError, match=r"(?s)differs from.*has random weights"):
        audit("shapes.cfg", against=noise)
    assert audit("shapes.cfg", against=noise, random_weights=True).verification.errors
    (workspace / "shapes.weights").unlink()
    assert audit("shapes.cfg", against=noise).verification.errors


def test_another_converters_half_precision_has_its_own_limit(tmp_path):
    path = convchain.load(CFG, outputs="conv_4").to_onnx(tmp_path / "m.onnx")
    model = onnx.load(as_from_another_converter(path))
    (y,) = model.graph.output
    model.graph.node.append(helper.make_node("Cast", [y.name], ["half"], to=onnx.TensorProto.FLOAT16))
    y.name, y.type.tensor_type.elem_type = "half", onnx.TensorProto.FLOAT16
    onnx.save(model, path)
    assert audit(CFG, against=path, outputs="conv_4").verification.tolerance == 3e-2


@pytest.mark.parametrize(("layer", "line"), [("conv_0", 20), ("conv_4", 52), ("conv_10", 88), ("conv_18", 137)])
@pytest.mark.parametrize("foreign", [False, True])
def test_the_layer_with_altered_weights_is_named(shapes, tmp_path, command, layer, line, foreign):
    path = altered(shapes, layer).to_onnx(tmp_path / "m.onnx")
    ending = command("verify", CFG, "--against", as_from_another_converter(path) if foreign else path)
    assert (ending.code, ending.out) == (1, "")
    assert f"The first layer that diverges: shapes.cfg, line {line}, layer {layer}." in ending.err


@pytest.mark.parametrize(
    ("layer", "options", "named"),
    [
        ("conv_0", {}, r"layer conv_0\.[^\n]*scale\.$"),
        ("conv_17", {"size": "dynamic"}, r"layer conv_17\.[^\n]*scale\.$"),
        ("conv_4", {}, r"layer shortcut_5\..*no result of conv_4,"),
    ],
)
def test_the_layer_is_named_in_a_module(tmp_path, layer, options, named):
    module = altered(convchain.load(CFG, **options), layer).to_tvm(tmp_path / "m.so")
    with pytest.raises(ConvchainError, match=named):
        audit(CFG, against=module)


def edited_cfg(folder, old, new):
    (folder / "edited.cfg").write_text(CFG.read_text().replace(old, new, 1))
    return folder / "edited.cfg"


def test_a_head_with_other_anchors_is_named(shapes_artifact, tmp_path):
    with pytest.raises(ConvchainError, match=r"diverges: .*layer yolo_13\."):
        audit(edited_cfg(tmp_path, "44,44", "50,44"), SHAPES / "shapes.weights", against=shapes_artifact)


def test_layers_are_matched_though_their_numbers_have_moved(tmp_path):
    model = convchain.load(edited_cfg(tmp_path, "[upsample]", "[dropout]\n[upsample]"), SHAPES / "shapes.weights")
    with pytest.raises(ConvchainError, match=r"diverges: .*layer conv_17\."):
        audit(CFG, against=altered(model, "conv_18").to_tvm(tmp_path / "m.so"))


@pytest.mark.parametrize("suffix", [".onnx", ".so", ".relay"])
def test_a_fault_shows_in_a_head_that_finds_nothing(tmp_path, suffix):
    cfg = edited_cfg(tmp_path, "44,44, 60,60", "144,144, 300,300")
    artifact = convchain.load(cfg, SHAPES / "shapes.weights", head="nms").save(tmp_path / f"m{suffix}").path
    with pytest.raises(ConvchainError, match=r"(?s)before the NMS.*diverges: .*layer yolo_13\."):
        audit(CFG, against=artifact)


@pytest.mark.parametrize("suffix", [".onnx", ".so"])
def test_a_fault_behind_nms_shows_though_the_layers_are_renumbered(tmp_path, suffix):
    artifact = convchain.load(CFG, head="nms").save(tmp_path / f"m{suffix}").path
    cfg = edited_cfg(tmp_path, "[maxpool]", "[dropout]\n[maxpool]")
    cfg.write_text(cfg.read_text().replace("layers=-1,7", "layers=-1,8"))
    assert audit(cfg, SHAPES / "shapes.weights", against=artifact).verification.errors
    cfg.write_text(cfg.read_text().replace("mask=2,3", "mask=3,2"))
    with pytest.raises(ConvchainError, match=r"diverges: .*layer yolo_14\."):
        audit(cfg, SHAPES / "shapes.weights", against=artifact)


SSD = """
input: "data" input_shape {{ dim: 1 dim: 4 dim: 1 dim: 2 }}
input: "conf" input_shape {{ dim: 1 dim: 8 }}
input: "loc" input_shape {{ dim: 1 dim: 16 }}
layer {{ name: "priors" type: "PriorBox" bottom: "data" bottom: "data" top: "priors"
         prior_box_param {{ min_size: 1 min_size: {size} }} }}
layer {{ name: "out" type: "DetectionOutput" bottom: "loc" bottom: "conf" bottom: "priors" top: "out"
         detection_output_param {{ num_classes: 2 keep_top_k: 1 }} }}
"""


@pytest.mark.parametrize("suffix", [".onnx", ".so", ".relay"])
def test_a_wrong_prior_shows_though_its_box_is_not_chosen(tmp_path, suffix):
    for size in (2, 3):
        (tmp_path / f"{size}.prototxt").write_text(SSD.format(size=size))
    artifact = convchain.load(tmp_path / "2.prototxt").save(tmp_path / f"m{suffix}").path
    inputs = {"data": normal(1, 4, 1, 2), "conf": [[0, 0.9, 0, 0.1, 0, 0.2, 0, 0.1]], "loc": normal(1, 16) / 9}
    assert audit(tmp_path / "2.prototxt", against=artifact, inputs=inputs).verification.errors
    with pytest.raises(ConvchainError, match="before the NMS"):
        audit(tmp_path / "3.prototxt", against=artifact, inputs=inputs)


def test_another_converters_nms_is_said_to_hide_its_layers(tmp_path):
    path = as_from_another_converter(convchain.load(CFG, head="nms").to_onnx(tmp_path / "m.onnx"))
    assert "before the NMS, since the artifact's layers cannot be compared" in str(
        audit(CFG, against=path, head="nms").verification
    )


def test_a_module_from_another_format_is_matched_by_value(shapes, tmp_path):
    module = convchain.load(altered(shapes, "conv_10").to_onnx(tmp_path / "m.onnx")).to_tvm(tmp_path / "m.so")
    with pytest.raises(ConvchainError, match=r"layer conv_10\."):
        audit(CFG, against=module)


@pytest.mark.parametrize("suffix", [".relay", ".prototxt"])
def test_the_layer_is_named_in_an_interpreted_file(tmp_path, suffix):
    model = convchain.load(CFG, head="raw")
    assert audit(CFG, against=model.save(tmp_path / f"sound{suffix}").path).verification.errors
    with pytest.raises(ConvchainError, match=r"layer conv_4\."):
        audit(CFG, against=altered(model, "conv_4").save(tmp_path / f"altered{suffix}").path)


@pytest.mark.parametrize(("old", "new"), [("nn.conv2d", "nn.other"), ("groups=1", "parts=1"), ("%0 =", "%x =")])
def test_edited_relay_text_is_refused(shapes, tmp_path, old, new):
    path = shapes.to_relay(tmp_path / "m.relay")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ConvchainError, match="not as convchain writes"):
        audit(CFG, against=path)


def test_the_input_is_never_the_layer_that_diverges(tmp_path):
    x = placeholder(1, 3, 8, 8)
    with at(Origin("gate")):
        right, wrong = ops.Sigmoid()(x), ops.Tanh()(x)
    source, other = (model_of([x], [y]).to_onnx(tmp_path / f"{n}.onnx") for n, y in enumerate([right, wrong]))
    with pytest.raises(ConvchainError, match=r"diverges: .*layer gate"):
        audit(source, against=other)


def test_of_two_altered_layers_the_first_is_named(shapes, tmp_path):
    with pytest.raises(ConvchainError, match=r"layer conv_2\."):
        audit(CFG, against=altered(shapes, "conv_9", "conv_2").to_onnx(tmp_path / "m.onnx"))


def test_the_layer_is_named_in_an_onnx_source_too(shapes, shapes_onnx, tmp_path):
    with pytest.raises(ConvchainError, match=r"diverges: .*layer conv_7"):
        audit(shapes_onnx, against=altered(shapes, "conv_7").to_onnx(tmp_path / "m.onnx"))


@pytest.mark.parametrize(("head", "channels_last"), [("boxes", False), ("packed", False), ("raw", True)])
def test_another_converters_outputs_are_paired_by_shape(tmp_path, head, channels_last):
    model = convchain.load(CFG, head=head, size="96x64")
    result = audit(CFG, against=as_from_another_converter(model.to_onnx(tmp_path / "m.onnx"), channels_last))
    assert list(result.verification.errors) == list(result.pairs) == list(model.outputs)
    assert all(theirs.startswith("t") for theirs in result.pairs.values())


def test_outputs_that_cannot_be_paired_are_listed(tmp_path):
    cut = as_from_another_converter(convchain.load(CFG, outputs="conv_4").to_onnx(tmp_path / "cut.onnx"))
    with pytest.raises(ConvchainError, match=r"cannot be paired by shape.*\[1, 32, 20, 20\].*--outputs"):
        audit(CFG, against=cut)
    assert audit(CFG, against=cut, outputs="conv_4").verification.errors["conv_4"] < 1e-5


def test_the_users_own_input_is_used(shapes_onnx, tmp_path):
    x = normal(1, 3, 160, 160)
    np.save(tmp_path / "x.npy", x)

    def errors(inputs):
        return audit(CFG, against=shapes_onnx, inputs=inputs).verification.errors

    assert errors({"input": x}) == errors([tmp_path / "x.npy"]) != errors(None)
    assert errors(SAMPLE) == errors(np.asarray(Image.open(SAMPLE))) != errors(None)


def test_an_artifact_of_other_weights_says_so(shapes_artifact, tmp_path):
    write_retrained(SHAPES / "shapes.weights", tmp_path / "newer.weights")
    with pytest.raises(ConvchainError, match=r"(?s)differs from.*its shapes\.weights had other contents"):
        audit(CFG, tmp_path / "newer.weights", against=shapes_artifact)


def test_an_input_on_which_nothing_is_found_proves_nothing(command, tmp_path):
    convchain.load(CFG, head="nms").to_onnx(tmp_path / "nms.onnx")
    Image.new("RGB", (64, 64), "white").save(tmp_path / "blank.png")
    ending = command("verify", CFG, "--against", tmp_path / "nms.onnx", "--input", tmp_path / "blank.png")
    assert (ending.code, ending.out.startswith("Not verified")) == (1, True)


def test_two_conversions_of_one_source_are_not_said_to_differ_in_their_files(shapes_onnx, dynamic_shapes_onnx):
    assert audit(shapes_onnx, against=dynamic_shapes_onnx).notes == []
