"""Doing what a refusal says gives the net that was trained, or the part of it that the advice promises."""

import re
from dataclasses import dataclass, field

import numpy as np
import pytest

import convchain
from convchain import ConvchainError
from tests.importers.caffe.nets import data, layer, load, run
from tests.support import MODELS, normal

X = [[-1, 2]]
SOURCE = data(1, 2)
ABS = layer("AbsVal", top="a", name="abs")
DENSE = layer("InnerProduct", rest="inner_product_param { num_output: 1 }")
WEIGHTS = {"out": [[[1, 2]], [10]]}
SSD = MODELS / "refused/caffe_ssd_num_classes"


def refusal(folder, *lines, **options):
    with pytest.raises(ConvchainError) as error:
        load(folder, *lines, **options)
    return str(error.value)


@dataclass
class Remedy:
    advice: str  # words of the refusal
    text: str
    expected: list  # the output, once the advice is taken
    edit: tuple[str, str] = ("", "")
    then: dict = field(default_factory=dict)  # the options after
    first: dict = field(default_factory=dict)  # and before
    blobs: dict | None = None


def renaming(advice, front, kind, rest=""):
    """A layer that overwrites `a`, and one that reads it."""
    old, new = (layer(kind, "a", top, rest, name="over") + layer("Power", top) for top in "ab")
    return Remedy(f"{advice}. Give the top a new name, here and in the later", SOURCE + front + old, [1, 2], (old, new))


LOADER = layer("Python", "", "data")
CUT = {"outputs": "out"}
REMEDIES = [
    Remedy("Did you mean ReLU?", SOURCE + layer("Relu"), [0, 2], ("Relu", "ReLU")),
    Remedy("Did you mean data?", SOURCE + layer("ReLU", "date"), [0, 2], ("date", "data")),
    Remedy(
        "Did you mean negative_slope?",
        SOURCE + layer("ReLU", rest="relu_param { negative_slop: 2 }"),
        [-2, 2],
        ("slop", "slope"),
    ),
    Remedy(
        "Remove it only if it concerns nothing but training",
        SOURCE + layer("ReLU", rest="frozen: true"),
        [0, 2],
        ("frozen: true", ""),
    ),
    Remedy("Remove that field", SOURCE + layer("Dropout", rest="phase: TRAIN"), [-1, 2], ("phase: TRAIN", "")),
    Remedy("Pass --input-shape data=", LOADER + layer("ReLU"), [0, 2], then={"input_shapes": {"data": "1x2"}}),
    Remedy("Add an Input layer", "#\n" + layer("ReLU"), [0, 2], ("#", SOURCE)),
    Remedy("Add an Input", "#\n" + layer("ReLU") + layer("Flip", "out", "f"), [0, 2], ("#", SOURCE), CUT, CUT),
    Remedy("Remove one declaration", 'input: "data"' + SOURCE + layer("ReLU"), [0, 2], ('input: "data"', "")),
    Remedy("Pass --input-shape data=", 'input: "data"' + layer("ReLU"), [0, 2], then={"input_shapes": {"data": "1x2"}}),
    Remedy(
        "Choose outputs with --outputs",
        SOURCE + layer("ReLU") + layer("Silence", "out", "", name="end"),
        [0, 2],
        then={"outputs": "out"},
    ),
    Remedy(
        "Check bias_term",
        SOURCE + DENSE.replace(": 1", ": 1 bias_term: false"),
        [13],
        ("false", "true"),
        blobs=WEIGHTS,
    ),
    Remedy("Check num_output", SOURCE + DENSE.replace(": 1", ": 5"), [13], (": 5", ": 1"), blobs=WEIGHTS),
    Remedy(
        "No layer takes the weights of out.",
        SOURCE + DENSE.replace('name: "out"', 'name: "new"'),
        [13],
        ("new", "out"),
        blobs=WEIGHTS,
    ),
    renaming("which an earlier layer reads", ABS + layer("Silence", "a", "", name="s"), "Power"),
    renaming("what it reads", ABS, "Tile", "tile_param { tiles: 1 }"),
]


@pytest.mark.parametrize("remedy", REMEDIES, ids=lambda remedy: remedy.advice[:40])
def test_following_the_advice(remedy, tmp_path):
    assert remedy.advice in refusal(tmp_path, remedy.text, blobs=remedy.blobs, **remedy.first)
    model = load(tmp_path, remedy.text.replace(*remedy.edit), blobs=remedy.blobs, **remedy.then)
    assert run(model, X) == {"out": [remedy.expected]}


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ([layer("Flip", "a"), layer("ReLU", "out", "end")], {"a": [[1, 2]]}),
        ([layer("Flip", "a", "a", name="flip")], {"abs": [[1, 2]]}),
        ([layer("Python", "a data"), layer("ReLU", top="side")], {"a": [[1, 2]], "side": [[0, 2]]}),
        ([layer("Flip", top="f"), layer("Power", "a", "b"), layer("Eltwise", "b f")], {"b": [[1, 2]]}),
    ],
    ids=["in a chain", "in place", "beside an output", "on a branch"],
)
def test_cutting_the_net(rest, expected, tmp_path):
    message = refusal(tmp_path, SOURCE, ABS, *rest)
    (names,) = re.findall(r"use --outputs (\S+)\.$", message)
    assert "Did you mean" not in message
    assert run(load(tmp_path, SOURCE, ABS, *rest, outputs=names), X) == expected


def test_no_cut_is_offered_where_it_has_no_name(tmp_path):
    assert "--outputs" not in refusal(tmp_path, SOURCE, layer("Flip"))
    front = SOURCE, layer("AbsVal")
    assert "delete the others" in refusal(tmp_path, *front, layer("Flip", "out", name="flip"))
    assert run(load(tmp_path, *front), X) == {"out": [[1, 2]]}


def ssd(folder, *edits, **options):
    text = (SSD / "model.prototxt").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / "ssd.prototxt").write_text(text)
    return convchain.load(folder / "ssd.prototxt", SSD / "model.caffemodel", **options)


THREE_CLASSES = ("num_classes: 21", "num_classes: 3")


@pytest.mark.parametrize("options", [{}, {"size": "dynamic", "batch": "dynamic"}])
def test_an_ssd_is_told_its_number_of_classes(tmp_path, options):
    with pytest.raises(ConvchainError, match=r"line 12.*num_classes is 21.*Write 3 here, and in the Reshape"):
        ssd(tmp_path, **options)
    rows = ssd(tmp_path, THREE_CLASSES, **options).run({"data": normal(1, 3, 32, 32)})["found"][0, 0]
    assert set() < set(rows[:, 1]) - {-1} <= {1, 2}


def test_wrong_priors_are_not_blamed_on_num_classes(tmp_path):
    with pytest.raises(ConvchainError, match=r"12 priors need 48 offsets.*aspect_ratio"):
        ssd(tmp_path, THREE_CLASSES, ("min_size: 16", "min_size: 16 aspect_ratio: 2"))


def test_an_ssd_that_keeps_every_box_takes_any_max_det(tmp_path):
    """No larger keep_top_k could help it."""
    assert ssd(tmp_path, THREE_CLASSES, max_det=500).metadata.nms.max_det == 500


@pytest.mark.parametrize("option", [{"conf": 0.5}, {"max_det": 2}, {"iou": 0.5}])
def test_thresholds_are_refused_where_they_would_do_nothing(tmp_path, option):
    with pytest.raises(ConvchainError, match="does not apply"):
        ssd(tmp_path, THREE_CLASSES, outputs="found", **option)
    with pytest.raises(ConvchainError, match="does not apply"):
        convchain.load(ssd(tmp_path, THREE_CLASSES).to_onnx(tmp_path / "ssd.onnx"), **option)


@pytest.mark.parametrize("option", [{"mean": 1}, {"scale": 2}, {"channel_order": "rgb"}, {"letterbox": True}])
def test_photo_options_are_refused_without_an_image(tmp_path, option):
    assert "no input is an image" in refusal(tmp_path, SOURCE, ABS, **option)


def test_a_mean_file_beside_mean_values_is_settled_by_the_option(tmp_path):
    np.save(tmp_path / "mean.npy", np.ones((3, 4, 4)))
    source = layer("ImageData", "", "data", 'transform_param { crop_size: 4 mean_file: "mean.npy" mean_value: 5 }')
    assert "Choose one with --mean" in refusal(tmp_path, source, ABS)
    assert load(tmp_path, source, ABS, mean=5).metadata.preprocessing.mean == (5,)
