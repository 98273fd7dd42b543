"""Nets as they were trained: their data layers become inputs, and their losses are left out."""

import numpy as np
import pytest

from convchain import ConvchainError
from tests.importers.caffe.nets import data, layer, load, run
from tests.support import opened

LOADER = layer("Python", "", "data label", 'python_param { module: "m" layer: "Loader" }', name="load")
RELU = layer("ReLU")
SHAPE = {"input_shapes": {"data": "1x2"}}


def dense(bottom, top):
    return layer("InnerProduct", bottom, top, "inner_product_param { num_output: 2 }")


@pytest.mark.parametrize(
    "judges",
    [
        [layer("Yolov3", "out label", "judge")],
        [layer("Python", "out", "judge", 'python_param { layer: "DiceLoss" }')],
        [layer("Python", "out", "judge", "loss_weight: 1")],
        [layer("EvalDetection", "out", "judge")],
        [layer("Margin", "out label", "judge"), layer("SmoothL1LossOHEM", "judge label", "loss")],
        [layer("Data", "", "truth"), layer("Score", "out truth", "judge")],
    ],
    ids=["reads labels", "python class", "loss_weight", "type", "feeds a loss", "labels apart"],
)
def test_an_unknown_loss_is_left_out_and_reported(judges, tmp_path):
    model = load(tmp_path, LOADER, RELU, *judges, **SHAPE)
    assert run(model, [[-1, 2]]) == {"out": [[0, 2]]}
    assert "only training needs" in str(model.notes[0]) and "judge" in str(model.notes[0])
    assert "prepare them as it did" in str(model.notes[1])


@pytest.mark.parametrize(
    "rest",
    [
        [layer("Excite", "out label", "mixed"), layer("TanH", "mixed", "end"), layer("HingeLoss", "end label", "loss")],
        [layer("Cluster", "out", "boxes"), layer("Accuracy", "boxes label", "score")],
        [layer("Engine", "data label", "end")],
        [layer("LossyCodec", "out", "end")],
        [layer("PolyEval", "out", "curve"), dense("curve", "end")],
    ],
    ids=["in the middle", "in front of a judge", "the whole net", "only its name", "in front of weights"],
)
def test_an_unknown_layer_that_inference_may_need_is_refused(rest, tmp_path):
    with pytest.raises(ConvchainError, match="is not supported"):
        load(tmp_path, LOADER, RELU, *rest, **SHAPE)


def test_the_label_may_come_first(tmp_path):
    lines = layer("Python", "", "label data"), dense("data", "out"), layer("HingeLoss", "out label", "loss")
    with pytest.raises(ConvchainError, match=r"Pass --input-shape data=NxCxHxW\.$"):
        load(tmp_path, *lines, random_weights=True)
    model = load(tmp_path, *lines, random_weights=True, **SHAPE)
    assert (list(model.inputs), list(model.outputs)) == (["data"], ["out"])


def test_a_top_that_is_given_a_shape_is_no_label(tmp_path):
    loader, shapes = layer("Python", "", "data twin label"), {"data": "1x2", "twin": "1x2"}
    loss = layer("ContrastiveLoss", "out other label", "loss")
    model = load(tmp_path, loader, RELU, layer("AbsVal", "twin", "other"), loss, input_shapes=shapes)
    outputs = model.run({"data": [[-1.0, 2]], "twin": [[-3.0, 4]]})
    assert {name: y.tolist() for name, y in outputs.items()} == {"other": [[3, 4]], "out": [[0, 2]]}
    with pytest.raises(ConvchainError, match="Warp is not supported"):
        load(tmp_path, loader, RELU, layer("Warp", "out twin", "other"), loss, input_shapes=shapes)


def test_every_missing_shape_is_asked_for_at_once(tmp_path):
    with pytest.raises(ConvchainError, match="--input-shape data=NxCxHxW --input-shape label=SHAPE"):
        load(tmp_path, LOADER, layer("Eltwise", "data label"))


def annotated(*resizes, rest=""):
    blocks = " ".join(f"resize_param {{ {fields} }}" for fields in resizes)
    return layer("AnnotatedData", "", "data label", f"transform_param {{ mean_value: [1, 2, 3] {blocks} }} {rest}")


@pytest.mark.parametrize(
    ("fields", "fit", "grey"),
    [("resize_mode: WARP", "stretch", 127.5), ("resize_mode: FIT_LARGE_SIZE_AND_PAD pad_value: 9", "letterbox", 9)],
)
def test_resize_param_gives_the_size_and_the_fit(fields, fit, grey, tmp_path):
    model = load(tmp_path, annotated(f"height: 4 width: 6 {fields}"), RELU, layer("Yolov3", "out label", "loss"))
    how = model.metadata.preprocessing
    assert (model.inputs["data"].shape, how.fit, how.letterbox_grey) == ((1, 3, 4, 6), fit, grey)


@pytest.mark.parametrize(("field", "bar"), [("", [0.5] * 3), ("use_letterbox_resize: false", [1, 0, 0.2])])
def test_xilinx_prepares_a_yolos_photos_as_darknet_does(field, bar, tmp_path):
    transform = f"transform_param {{ yolo_height: 4 yolo_width: 8 {field} }} include {{ phase: TRAIN }}"
    runner = opened(load(tmp_path, layer("ImageData", "", "data label", transform), RELU), "onnx", tmp_path)
    (planes,) = runner.run_photo(np.full((2, 2, 3), (255, 0, 51), np.uint8))["out"]
    assert planes.shape == (3, 4, 8)
    np.testing.assert_allclose(planes[:, 0, [0, 4]].T, [bar, [1, 0, 0.2]], atol=1e-6)


def test_a_net_that_is_only_trained_at_several_sizes(tmp_path):
    source = annotated("height: 4 width: 4", "height: 8 width: 8", rest="include { phase: TRAIN }")
    lines = source, RELU, layer("Yolov3", "out label", "loss")
    with pytest.raises(ConvchainError, match="does not give the shape of data"):
        load(tmp_path, *lines)
    model = load(tmp_path, *lines, size=8)
    assert (model.inputs["data"].shape, model.metadata.preprocessing.mean) == ((1, 3, 8, 8), (1, 2, 3))


def test_a_deploy_net_keeps_an_unknown_layer_that_reads_its_second_input(tmp_path):
    with pytest.raises(ConvchainError, match="is not supported"):
        load(tmp_path, data(1, 2), data(1, 3, name="info"), RELU, layer("Decode", "out info", "boxes"))
