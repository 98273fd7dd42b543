"""Heads, cuts, and dynamic shapes."""

import shutil

import numpy as np
import pytest

import convchain
from convchain.options import flag
from tests.importers.darknet.cfgs import refusal, run, write
from tests.support import MODELS, ROUTES, SAMPLE, TWO_HEADS, assert_close, cases, normal, opened


@pytest.mark.parametrize("route", ROUTES)
def test_one_dynamic_artifact_takes_several_sizes_and_batches(route, tmp_path):
    dynamic = opened(convchain.load(TWO_HEADS, size="dynamic", batch="dynamic"), route, tmp_path)
    for width, height in ((24, 16), (40, 72), (104, 32)):
        for batch in (1, 3):
            inputs = {"input": normal(batch, 3, height, width)}
            expected = convchain.load(TWO_HEADS, size=(width, height), batch=batch).run(inputs)
            for name, got in dynamic.run(inputs).items():
                assert_close(got, expected[name])
    with pytest.raises(convchain.ConvchainError, match="nearest size that works"):
        dynamic.run({"input": normal(1, 3, 16, 28)})


@cases("darknet/*")
def test_dynamic_shapes_give_what_fixed_ones_give(case):
    def load(**shapes):
        return case.load(**shapes)

    _, channels, height, width = case.inputs["input"].shape
    if any(word in case.model_file.read_text() for word in ("[conn", "[local]")) or "softmax_tree" in case.folder.name:
        dynamic, size = load(batch="dynamic"), (width, height)
    else:
        dynamic, size = load(batch="dynamic", size="dynamic"), (3 * width, 2 * height)
    inputs = {"input": normal(3, channels, size[1], size[0])}
    for got, want in zip(dynamic.run(inputs).values(), load(batch=3, size=size).run(inputs).values(), strict=True):
        assert_close(got, want)


def test_weights_that_fit_one_size_cannot_be_dynamic():
    assert "--size" in refusal(MODELS / "darknet/connected/model.cfg", size="dynamic")


@cases("darknet/yolo_two_heads", "darknet/detection", "darknet/region_softmax")
def test_packed_holds_darknets_boxes_in_pixels(case):
    height, width = case.inputs["input"].shape[2:]
    rows = np.concatenate([case.expected["boxes"] * [width, height, width, height], case.expected["scores"]], 2)
    packed = case.load(head="packed").run(case.inputs)["output"]
    np.testing.assert_allclose(packed, rows.transpose(0, 2, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("route", ROUTES)
@cases("darknet/yolo_two_heads")
def test_rows_hold_darknets_corners_best_score_and_class(case, route, tmp_path):
    boxes, scores = case.expected["boxes"] * (case.inputs["input"].shape[:1:-1] * 2), case.expected["scores"]
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    want = np.dstack([centres - halves, centres + halves, scores.max(2), scores.argmax(2)])
    rows = opened(case.load(head="rows"), route, tmp_path).run(case.inputs)["output"]
    np.testing.assert_allclose(rows, want, rtol=5e-4, atol=5e-4)


@pytest.mark.parametrize(
    ("head", "route", "nms_kind"),
    [
        ("packed", "onnx", "default"),
        ("nms", "onnx", "default"),
        ("nms", "onnx", "greedynms"),
        ("nms", "tvm", "greedynms"),
    ],
)
def test_every_head_detects_the_same(head, route, nms_kind, tmp_path):
    cfg = tmp_path / "model.cfg"
    cfg.write_text(f"{TWO_HEADS.read_text()}\nnms_kind={nms_kind}\n")
    shutil.copy(TWO_HEADS.with_suffix(".weights"), tmp_path)
    rule = {"conf": 0.3, "iou": 0.2}
    expected = opened(convchain.load(cfg, **rule), "onnx", tmp_path).detect(SAMPLE)
    found = opened(convchain.load(cfg, head=head, **rule), route, tmp_path).detect(SAMPLE)
    assert len(expected) > 3
    assert [x.class_id for x in found] == [x.class_id for x in expected]
    np.testing.assert_allclose([(x.score, *x.box) for x in found], [(x.score, *x.box) for x in expected], atol=0.01)


@pytest.mark.parametrize(
    ("keys", "survivors"),
    [("", 1), ("nms_kind=greedynms beta_nms=9", 2), ("nms_kind=diounms beta_nms=9", 1), ("nms_kind=diounms", 2)],
)
def test_nms_kind(keys, survivors, tmp_path):
    # Two boxes of 1.5 by 1, half a unit apart: the IoU is 0.5, and r ** 0.6 is 0.17.
    cfg = write(tmp_path, f"[yolo] classes=1 anchors=3,1 {keys}", (6, 1, 2))
    rows = run(cfg, [0] * 8 + [9, 8, 9, 9], head="nms")
    assert np.count_nonzero(rows[:, 4]) == survivors
    np.testing.assert_allclose(rows[0], [-1, 0, 2, 1, 1, 0], atol=1e-3)
    assert np.count_nonzero(run(cfg, [0] * 8 + [9, 8, 9, 9], head="nms", nms="iou")[:, 4]) == 1
    assert convchain.load(cfg, nms="iou").metadata.nms.distance_power is None


def test_a_tree_region_thresholds_objectness_apart_from_the_score(tmp_path):
    (tmp_path / "t.tree").write_text("animal -1\ndog 0\ncat 0\n")
    cfg = write(tmp_path, "[region] classes=3 softmax=1 tree=t.tree", (8, 1, 1))
    for objectness, score in ((0, 0.75), (-2, 0)):
        x = [0, 0, 0, 0, objectness, 0, np.log(3), 0]
        assert run(cfg, x, head="nms")[0, 4] == pytest.approx(score)
    assert run(cfg, x, head="nms", conf=0.1, dialect="pjreddie")[0, 4:] == pytest.approx([1 / (1 + np.exp(2)), 1])


def test_outputs_cut_the_graph_by_name_or_number():
    inputs = {"input": normal(1, 3, 16, 24)}
    raw = convchain.load(TWO_HEADS, head="raw").run(inputs)
    cut = convchain.load(TWO_HEADS, outputs=["8", "conv_3"]).run(inputs)
    assert list(cut) == ["8", "conv_3"]
    assert_close(cut["8"], raw["raw_1"])
    assert_close(cut["conv_3"], raw["raw_0"])
    assert "Did you mean conv_3?" in refusal(TWO_HEADS, outputs="conv3")
    assert "--head does not apply" in refusal(TWO_HEADS, outputs="3", head="nms")


@pytest.mark.parametrize("option", [{"conf": 0.5}, {"iou": 0.5}, {"max_det": 5}, {"nms": "iou"}], ids=str)
@pytest.mark.parametrize(
    ("case", "chosen"),
    [
        ("yolo_single", {"head": "raw"}),
        ("yolo_single", {"head": "raw", "outputs": "0"}),
        ("conv_basic", {"head": "raw"}),
        ("conv_basic", {}),
        ("region_tree", {}),
        ("region_tree", {"head": "packed"}),
    ],
    ids=str,
)
def test_nms_options_are_refused_where_there_are_no_detections(case, chosen, option):
    cfg = MODELS / "darknet" / case / "model.cfg"
    convchain.load(cfg, **chosen)
    assert f"{flag(*option)} does not apply" in refusal(cfg, **chosen, **option)


@pytest.mark.parametrize("option", [{"letterbox": True}, {"mean": 1}, {"allow_extra_weights": True}], ids=str)
def test_options_for_photos_and_weights_are_refused_where_there_are_none(option, tmp_path):
    assert f"{flag(*option)} does not apply" in refusal(write(tmp_path, "[net] inputs=2 [softmax]"), **option)
