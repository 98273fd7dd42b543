"""Faster R-CNN and R-FCN, from the prototxt to boxes on a photo. models/caffe holds the cases of single layers."""

import numpy as np
import pytest
from PIL import Image

import convchain
from convchain import ConvchainError
from convchain.options import Options
from convchain.runtime.photo_inputs import photo_inputs
from convchain.verification import Mismatch, verify
from tests.importers.caffe.nets import data, layer, load
from tests.importers.caffe.rcnn_nets import CLASSES, faster_rcnn, found_by_script, proposing, python_proposal, r_fcn
from tests.support import SAMPLE, normal, opened

MEANS = np.array([102.9801, 115.9465, 122.7717], "f4")


def loaded(folder, net, **options):
    lines, blobs = net
    return load(folder, *lines, blobs=blobs, **options)


def photo_of(width, height):
    noise = np.random.default_rng(0).integers(0, 60, (height, width, 3), np.uint8)
    return np.asarray(Image.open(SAMPLE).convert("RGB").resize((width, height))) // 4 * 3 + noise


def inputs_of(width, height):
    planes = (photo_of(width, height)[..., ::-1] - MEANS).transpose(2, 0, 1)
    return {"data": planes[None], "im_info": np.array([[height, width, 1]], "f4")}


@pytest.mark.parametrize(
    ("net", "route", "size"), [(faster_rcnn, "onnx", None), (r_fcn, "onnx", "dynamic"), (faster_rcnn, "tvm", "dynamic")]
)
def test_detections_are_those_of_the_script(tmp_path, net, route, size, monkeypatch):
    runner = opened(loaded(tmp_path, net(), size=size), route, tmp_path)
    photo = photo_of(64, 48) if size else photo_of(48, 32)
    input_size = (128, 96) if size else None
    outputs = runner.run_photo(photo, size=input_size)
    assert list(outputs) == ["bbox_pred", "cls_prob", "rois", "candidates"]
    if route == "tvm":
        monkeypatch.setattr("convchain.runtime.results.detections", pytest.fail)  # the module does it all, as for C
    for iou in (None, 0.8):
        found = runner.detect(photo, conf=0.01, iou=iou, size=input_size)
        want = found_by_script(outputs, 2, photo.shape[1::-1], 0.01, iou or 0.3)
        assert len(want) > 5
        np.testing.assert_allclose([[x.score, x.class_id, *x.box] for x in found], want, atol=1e-3)


def test_a_photo_is_prepared_as_the_script_does_and_the_file_reads_back(tmp_path):
    model = loaded(tmp_path, faster_rcnn())
    got, want = opened(model, "onnx", tmp_path).run_photo(photo_of(96, 64)), model.run(inputs_of(96, 64))
    np.testing.assert_allclose(got["candidates"], want["candidates"], atol=1e-3)
    again = convchain.load(tmp_path / "model.onnx")
    assert (again.metadata.head, again.metadata.preprocessing) == ("rcnn", model.metadata.preprocessing)
    np.testing.assert_allclose(again.run(inputs_of(96, 64))["candidates"], want["candidates"], atol=1e-3)


@pytest.mark.parametrize(("photo", "size"), [((500, 375), (800, 600)), ((100, 400), (250, 1000))])
def test_a_placeholder_size_follows_the_photo(tmp_path, photo, size):
    metadata = loaded(tmp_path, faster_rcnn(224, 224)).metadata
    inputs, _ = photo_inputs(metadata, photo_of(*photo), Options())
    assert inputs["data"].shape == (1, 3, *size[::-1])
    np.testing.assert_allclose(inputs["im_info"], [[*size[::-1], size[0] / photo[0]]])
    assert loaded(tmp_path, faster_rcnn(224, 224), size=224).inputs["data"].shape == (1, 3, 224, 224)


@pytest.mark.parametrize("options", [{}, {"outputs": "rois,cls_prob"}])
def test_unused_rows_find_nothing(tmp_path, options):
    outputs = loaded(tmp_path, faster_rcnn(), **options).run(inputs_of(96, 64))
    used = np.count_nonzero(outputs["rois"].any(axis=1))
    assert 20 < used < len(outputs["rois"]) == 300
    np.testing.assert_allclose(outputs["cls_prob"].sum(axis=1), np.arange(300) < used, atol=1e-6)


def test_random_weights_suit_photos(tmp_path):
    outputs = load(tmp_path, *faster_rcnn()[0], random_weights=True).run(inputs_of(96, 64))
    assert 0.2 < np.abs(outputs["bbox_pred"]).max() < 10


def test_classes_and_thresholds_are_recorded(tmp_path):
    model = loaded(tmp_path, faster_rcnn(), conf=0.5)
    assert model.metadata.known_class_count == CLASSES
    assert (model.metadata.nms.conf, model.metadata.nms.iou) == (0.5, 0.3)


def test_fast_rcnn_takes_any_number_of_regions(tmp_path):
    pooling = layer("ROIPooling", "data rois", rest="roi_pooling_param { pooled_h: 1 pooled_w: 1 }")
    runner = opened(load(tmp_path, data(1, 1, 2, 3), data(1, 5, name="rois"), pooling), "onnx", tmp_path)
    rois = np.array([[0, 0, 0, 1, 0], [0, 0, 0, 1, 1], [0, 9, 9, 9, 9]], "f4")
    out = runner.run({"data": np.arange(6, dtype="f4").reshape(1, 1, 2, 3), "rois": rois})["out"]
    assert out.ravel().tolist() == [1, 4, 0]


def test_openvino_finds_the_same_bins(tmp_path):
    """It divides by multiplying with the reciprocal. Many edges of bins are whole numbers, which that moves."""
    core, corners = pytest.importorskip("openvino").Core(), np.random.default_rng(0).integers(0, 100, (500, 2, 2))
    rois = np.pad(np.sort(corners, 1).reshape(-1, 4), ((0, 0), (1, 0))).astype("f4")
    inputs = {"data": normal(1, 49, 50, 50), "rois": rois}
    fields = "psroi_pooling_param { output_dim: 1 group_size: 7 spatial_scale: 0.5 }"
    pooling = layer("PSROIPooling", "data rois", rest=fields)
    model = load(tmp_path, *(data(*x.shape, name=name) for name, x in inputs.items()), pooling)
    compiled = core.compile_model(model.to_onnx(tmp_path / "m.onnx"), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(inputs)["out"], model.run(inputs)["out"], atol=1e-5)


def proposals(folder, settings, anchors=6):
    shapes = {"chances": (1, 2 * anchors, 4, 5), "deltas": (1, 4 * anchors, 4, 5)}
    inputs = [data(*shape, name=name) for name, shape in (shapes | {"im_info": (1, 3)}).items()]
    arrays = {name: normal(*shape) * 0.1 for name, shape in shapes.items()}
    return load(folder, *inputs, python_proposal(settings)).run(arrays | {"im_info": [[64.0, 80, 1]]})["rois"]


@pytest.mark.parametrize(
    "settings",
    [
        "{'feat_stride': 16, 'scales': [1, 2.0], 'ratios': [.5, 1, 2], 'base_size': 16}",
        "feat_stride: 16 # of conv5\\nscales:\\n- 1\\n- 2\\n",
        '\\"scales\\": (1, 2)\\r\\n\\"feat_stride\\": 16',
    ],
)
def test_settings_as_people_write_them(tmp_path, settings):
    want = proposals(tmp_path, "'feat_stride': 16 \\n'scales': !!python/tuple [1, 2]")
    assert want.any()
    np.testing.assert_array_equal(proposals(tmp_path, settings), want)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("'feat_stride': 16", "9 anchors need bottoms of 18 and 36 channels, not 12 and 24"),
        ("'scales': [1, 2]", "needs one feat_stride"),
        ("'feat_stride': 16, 'shift': 2", "has the key shift"),
        ("'feat_stride': 16, 'scales': [1, -2]", "scales in param_str must hold numbers"),
        ("'feat_stride': 16, 'scales': [1, 0]", "all above 0"),
        ("'feat_stride': 0, 'scales': [1, 2]", "one feat_stride above 0"),
        ("16", "cannot be read"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(ConvchainError, match=rf"line 4, layer proposal: .*{message}"):
        proposals(tmp_path, settings)


def test_text_proposals(tmp_path):
    code = 'python_param { module: "layers.text_proposal_layer" layer: "ProposalLayer" param_str: "feat_stride: 16" }'
    inputs = [data(1, 20, 2, 3, name="chances"), data(1, 20, 2, 3, name="deltas"), data(1, 3, name="im_info")]
    model = load(tmp_path, *inputs, layer("Python", "chances deltas im_info", "rois scores", code))
    chances, deltas = normal(1, 20, 2, 3), np.zeros((1, 20, 2, 3), "f4")
    deltas[0, 4:6, 1, 2] = 0.5, np.log(2)
    out = model.run({"chances": chances, "deltas": deltas, "im_info": [[50.0, 45, 1]]})
    # The first anchor spans rows 2 to 12. The third spans -3 to 18, so in the last cell it has 22 rows around 23.5.
    np.testing.assert_allclose(out["rois"][[0, 52]], [[0, 1.5, 15, 12.5], [32, 12.5, 44, 49]], atol=1e-5)
    assert out["scores"][[0, 52], 0].tolist() == [chances[0, 10, 0, 0], chances[0, 12, 1, 2]]


def test_intels_detection_output_takes_regions(tmp_path):
    fields = (
        "num_classes: 2 share_location: false normalized: false input_width: 200 input_height: 100 keep_top_k: 2 "
        "code_type: CENTER_SIZE variance_encoded_in_target: true"
    )
    detect = layer("DetectionOutput", "deltas chances rois", rest=f"detection_output_param {{ {fields} }}")
    model = load(tmp_path, data(1, 16, name="deltas"), data(1, 4, name="chances"), data(1, 1, 10, name="rois"), detect)
    inputs = {"deltas": [[9, 9, 9, 9, 0.5, 0, 0, np.log(2), *[0] * 8]], "chances": [[0.4, 0.6, 0.1, 0.9]]}
    out = model.run(inputs | {"rois": [[[0.0, 20, 30, 60, 50, *[0] * 5]]]})["out"]
    np.testing.assert_allclose(out[0, 0], [[0, 1, 0.6, 0.2, 0.2, 0.4, 0.6], [-1] * 7], atol=1e-6)


def test_a_batch_is_refused(tmp_path):
    with pytest.raises(ConvchainError, match="one image at a time"):
        loaded(tmp_path, proposing(64, 96), batch=2)


@pytest.mark.parametrize("options", [{"to": "caffe"}, {"to": "relay"}, {"to": "tvm", "target": "metal"}])
def test_targets_without_roi_pooling_refuse(tmp_path, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConvchainError, match=r"layer pooled: this target has no ROI max-pooling\. Use --to onnx"):
        loaded(tmp_path, faster_rcnn()).save(**options)


def test_the_last_opset_with_roi_pooling(tmp_path):
    model = loaded(tmp_path, faster_rcnn())
    with pytest.raises(ConvchainError, match=r"layer pooled: .* Give --opset 21 or less"):
        model.to_onnx(tmp_path / "m.onnx", opset=22)
    assert model.to_onnx(tmp_path / "m.onnx", opset=21).exists()


def test_verification_allows_for_reordered_regions_but_for_no_fault(tmp_path):
    model = loaded(tmp_path, faster_rcnn())

    def reordered(inputs):
        outputs = model.run(inputs)
        return {name: y.reshape(300, -1)[::-1].reshape(y.shape) for name, y in outputs.items()}

    assert verify(model.graph, model.metadata, reordered).errors.keys() == model.outputs.keys()
    for name in model.outputs:

        def faulty(inputs, name=name):
            outputs = model.run(inputs)
            return outputs | {name: outputs[name] * np.float32(1.01)}

        with pytest.raises(Mismatch, match=f"output '{name}'"):
            verify(model.graph, model.metadata, faulty)


def test_eval_finds_its_own_detections(tmp_path):
    photo, names = photo_of(96, 64), ["a", "b", "c"]
    runner = opened(loaded(tmp_path, faster_rcnn()), "onnx", tmp_path)
    Image.fromarray(photo).save(tmp_path / "photo.png")
    labels = ""
    for found in runner.detect(photo, conf=0.5):
        low, high = np.reshape(found.box, (2, 2)) / (96, 64)
        labels += " ".join(map(str, [found.class_id - 1, *(low + high) / 2, *high - low])) + "\n"
    (tmp_path / "photo.txt").write_text(labels)
    (tmp_path / "valid.txt").write_text("photo.png\n")
    (tmp_path / "obj.names").write_text("\n".join(names))
    (tmp_path / "obj.data").write_text("classes=3\nvalid=valid.txt\nnames=obj.names\n")
    (result,) = convchain.evaluate([runner.path], data=tmp_path / "obj.data").results
    assert result.map > 0.99
