"""Following a refusal's advice gives the model that the file holds, or the part of it that the advice promises."""

import re

import onnx
import pytest

import convchain
from convchain import ConvchainError
from convchain.ir import Window, ops
from tests.importers.onnx.files import assert_like_onnxruntime, built, loaded
from tests.support import MODELS, assert_close, model_of, normal, opened, placeholder

SHAPE, DYNAMIC = (2, 2, 6, 8), ("n", 2, "h", "w")
INPUTS = {"x": normal(*SHAPE)}
CONSTANTS = {"w": normal(2, 2, 1, 1), "zeros": [0, 0], "two": [2], "four": [4], "sizes": [2, 2, 3, 3]}
EXTENTS = "s = Shape(x) hw = Slice(s, two, four) "


def refusal(proto, folder, **options):
    with pytest.raises(ConvchainError) as error:
        loaded(proto, folder, **options)
    return str(error.value)


@pytest.mark.parametrize(
    "body",
    [
        EXTENTS + "t = Concat<axis = 0>(zeros, hw, zeros, hw) y = Pad(x, t)",
        EXTENTS + "m = Min(hw, four) y = Slice(x, zeros, m)",
        EXTENTS + "m = Mod<fmod = 1>(hw, four) f = Cast<to = 1>(m) t = ReduceSum(f) y = Add(x, t)",
        "y = Squeeze(x)",
        'y = Conv<strides = [5, 5], auto_pad = "SAME_LOWER", kernel_shape = [3, 3]>(x, k)',
        "y = ConvTranspose<output_shape = [11, 15], strides = [2, 2]>(x, w)",
        'y = Resize<mode = "linear", antialias = 1>(x, , , sizes)',
        'y = Resize<keep_aspect_ratio_policy = "not_larger", axes = [2, 3]>(x, , , square)',
        "y = Resize(x, , scales)",
    ],
)
def test_fixing_the_sizes(body, tmp_path):
    proto = built(body, DYNAMIC, 19, k=normal(2, 2, 3, 3), square=[4, 4], scales=[1, 1, 0.7, 1.3], **CONSTANTS)
    assert "--batch and --size, or in place of the names in --input-shape x=n,2,h,w." in refusal(proto, tmp_path)
    for options in ({"batch": 2, "size": "8x6"}, {"input_shapes": {"x": "2,2,6,8"}}):
        assert_like_onnxruntime(loaded(proto, tmp_path, **options), proto, INPUTS)


@pytest.mark.parametrize(
    "rest",
    [
        "y = Atan(a)",
        "b = Sin(a) y = Relu(b)",
        "y = Conv(a, a)",
        "y = Mod(a, a)",
        "b, y = Dropout(a)",
        "y = NonMaxSuppression(a, a)",
        "y = AveragePool<kernel_shape = [2, 2], strides = [2, 2], dilations = [2, 2], ceil_mode = 1, "
        "count_include_pad = 1>(a)",
    ],
)
def test_cutting_the_graph(rest, tmp_path):
    front = "c = Conv(x, w) a = Relu(c) z = Tanh(c) "
    proto = built(front + rest, SHAPE, 19, outputs="y z", **CONSTANTS)
    (names,) = re.findall(r"use --outputs (\S+)\.$", refusal(proto, tmp_path))
    model = loaded(proto, tmp_path, outputs=names)
    assert set(model.outputs) == {"a", "z"}
    assert_like_onnxruntime(model, built(front, SHAPE, outputs=" ".join(model.outputs), **CONSTANTS), INPUTS)


def test_cutting_where_tensors_are_overwritten(tmp_path):
    proto = built("t = Relu(x) t = Tanh(t) t = Atan(t) y = Abs(t)", SHAPE)
    (names,) = re.findall(r"use --outputs (\S+)\.$", refusal(proto, tmp_path))
    assert_like_onnxruntime(loaded(proto, tmp_path, outputs=names), built("t = Relu(x) y = Tanh(t)", SHAPE), INPUTS)


def test_no_cut_is_offered_in_front_of_the_first_layer(tmp_path):
    assert "--outputs" not in refusal(built("y = Atan(x)", SHAPE), tmp_path)


def _without_opset(proto):
    del proto.opset_import[:]


def _stamp(opset):
    return lambda proto: proto.opset_import.add(version=opset)


def _without_shape(proto):
    proto.graph.input[0].type.tensor_type.ClearField("shape")


def _misspell(proto):
    proto.graph.node[0].attribute[0].name = "axiss"


def _respell(proto):
    proto.graph.node[0].attribute[0].name = "axis"


@pytest.mark.parametrize(
    ("damage", "advice", "mend", "options"),
    [
        (_without_opset, "Set opset_import to the one that it was exported at", _stamp(11), {}),
        (_without_shape, "Give one with --input-shape", None, {"input_shapes": {"x": SHAPE}}),
        (_misspell, "Did you mean axis?", _respell, {}),
    ],
)
def test_supplying_what_the_file_lacks(damage, advice, mend, options, tmp_path):
    original, proto = (built("y = Softmax<axis = 2>(x)", SHAPE, 11) for _ in range(2))
    damage(proto)
    assert advice in refusal(proto, tmp_path)
    if mend:
        mend(proto)
    assert_like_onnxruntime(loaded(proto, tmp_path, **options), original, INPUTS)


@pytest.mark.parametrize(
    "body",
    [
        'y = Conv<pads = [2, 2, 0, 0], auto_pad = "SAME_UPPER">(x, w)',
        'y = Conv<auto_pad = "SAME">(x, w)',
        "y = Conv<strides = [1, 1], stride = [2, 2]>(x, w)",
        "y = Conv<group = 1, group = 2>(x, w)",
        "y = ReduceSum<axes = [3]>(x, two)",
        "y = Relu(x) y = Tanh(x)",
    ],
)
def test_a_file_with_two_readings_gets_no_advice_to_pick_one(body, tmp_path):
    assert not re.search("Remove|Rename|Did you mean", refusal(built(body, SHAPE, **CONSTANTS), tmp_path))


def test_copying_the_missing_weights(tmp_path):
    proto = built("y = Conv(x, w)", SHAPE, w=CONSTANTS["w"])
    original = onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "weights/w.bin")
    proto.graph.initializer[0].ClearField("raw_data")
    assert refusal(proto, tmp_path).endswith(f"Copy that file to {tmp_path / 'weights/w.bin'}.")
    (tmp_path / "weights").mkdir()
    CONSTANTS["w"].tofile(tmp_path / "weights/w.bin")
    assert_like_onnxruntime(loaded(proto, tmp_path), original, INPUTS)


def test_giving_a_size_where_none_was_found(tmp_path):
    proto = built("y = Reshape(x, t)", (1, 1, "h", "w"), t=[7, 11])
    assert "Give one with --size" in refusal(proto, tmp_path)
    assert_like_onnxruntime(loaded(proto, tmp_path, size="11x7"), proto, {"x": normal(1, 1, 7, 11)})


def test_giving_a_shape_where_size_does_not_apply(tmp_path):
    proto = built("y = Relu(x)", ("n", "length"))
    assert "Use --input-shape" in refusal(proto, tmp_path, size=8)
    assert loaded(proto, tmp_path, input_shapes={"x": "1x8"}).outputs["y"].shape == (1, 8)


def test_size_fixes_an_extent_that_inputs_share(tmp_path):
    proto = built("y = Mul(x, mask)", {"x": ("n", 3, "width", "height"), "mask": ("n", 1, "width", "height")})
    assert [x.shape for x in loaded(proto, tmp_path, size="8x6", batch=2).inputs.values()] == [
        (2, 3, 6, 8),
        (2, 1, 6, 8),
    ]
    assert str(loaded(proto, tmp_path, size="dynamic").inputs["mask"]) == "float32[n, 1, height, width]"


def test_batch_is_refused_where_it_would_do_nothing(tmp_path):
    assert "--batch does not apply" in refusal(built("y = Relu(x)", ()), tmp_path, batch=2)


def test_windows_of_four_axes_go_to_a_cpu_module(tmp_path):
    x, inputs = placeholder(1, 1, 3, 3, 3, 3), {"x": normal(1, 1, 3, 3, 3, 3)}
    model = model_of([x], [ops.MaxPool(Window.square(2, rank=4))(x)])
    with pytest.raises(ConvchainError, match="Use --to tvm"):
        model.to_relay(tmp_path / "model.relay")
    assert_close(opened(model, "tvm", tmp_path).run(inputs)["y0"], model.run(inputs)["y0"])


def test_relay_takes_the_boxes_of_a_model_whose_nms_it_lacks(tmp_path):
    cfg = tmp_path / "model.cfg"
    cfg.write_text((MODELS / "shapes/shapes.cfg").read_text().replace("[yolo]", "[yolo]\nnms_kind=diounms"))
    weights = MODELS / "shapes/shapes.weights"
    with pytest.raises(ConvchainError, match="Use --head boxes"):
        convchain.load(cfg, weights, head="nms").to_relay(tmp_path / "model.relay")
    assert convchain.load(cfg, weights, head="boxes").save(tmp_path / "model.relay").verification.errors


def test_the_refusal_of_nms_names_the_boxes_and_scores_of_every_class(tmp_path):
    classes = range(20)
    body = "boxes = Relu(x) " + " ".join(
        f"s{c} = Gather<axis = 2>(boxes, zero) scores{c} = Transpose<perm = [0, 2, 1]>(s{c}) "
        f"kept{c} = NonMaxSuppression(boxes, scores{c})"
        for c in classes
    )
    proto = built(body, (1, 5, 4), outputs=" ".join(f"kept{c}" for c in classes), zero=[0])
    (names,) = re.findall(r"how many boxes .* use --outputs (\S+)\.$", refusal(proto, tmp_path))
    assert set(loaded(proto, tmp_path, outputs=names).outputs) == {"boxes", *(f"scores{c}" for c in classes)}
