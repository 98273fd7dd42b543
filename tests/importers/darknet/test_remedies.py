"""Doing what a refusal says gives the model that was trained."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import convchain
from tests.importers.darknet.cfgs import ONE, refusal, run, write

TWICE = "[upsample] stride=1 scale=2"
SUM = "[maxpool] [shortcut] from=0"
STRIDED = "[maxpool] [maxpool] stride=2 [shortcut] from=0"
YOLO = "[yolo] classes=1"
SIGMOID_OF_1 = 1 / (1 + np.exp(-1))
PIXEL = [[[1]]]
SQUARE = [[[1, 2], [3, 4]]]
CELL = np.zeros((6, 1, 1))


@dataclass
class Remedy:
    advice: str  # words of the refusal
    layers: str
    x: list  # channels, rows and columns
    expected: list  # once the advice is taken
    edit: tuple[str, str] = ("", "")  # to the cfg
    then: dict = field(default_factory=dict)  # the options after
    first: dict = field(default_factory=dict)  # and before
    weights: list = field(default_factory=list)
    version: tuple = (0, 2, 0)


def fork(name):
    return {"dialect": name}


REMEDIES = [
    # Text
    Remedy("Did you mean convolutional?", "[convolutinal]", PIXEL, [SIGMOID_OF_1], ("tinal", "tional"), weights=[0, 1]),
    Remedy("Did you mean scale=", "[upsample] stride=1 scales=2", PIXEL, [2], ("scales", "scale")),
    Remedy("with this line, remove it", "[upsample] stride=1 scales=2", PIXEL, [1], ("scales=2", "")),
    Remedy("--dialect", "[upsample] stride=1 scales=2", PIXEL, [1], then=fork("alexeyab")),
    Remedy("Keep only the one", f"{TWICE} scale=3", PIXEL, [2], ("scale=3", "")),
    Remedy("--dialect", f"{TWICE} scale=3", PIXEL, [2], then=fork("pjreddie")),
    Remedy("Write the one", "[upsample] stride=1 scale", PIXEL, [2], ("scale", "scale=2")),
    Remedy("--dialect", "[upsample] stride=1 scale scale=2", PIXEL, [2], then=fork("hank")),
    Remedy("Write the number", f"{TWICE},5", PIXEL, [2.5], (",", ".")),
    Remedy("--dialect", f"{TWICE},5", PIXEL, [2], then=fork("alexeyab")),
    # Lists
    Remedy("Remove the comma", f"{TWICE} {TWICE} [route] layers=1,", PIXEL, [4], (",", "")),
    Remedy("Remove the comment", f"{TWICE} {TWICE} [route] layers=1#a,b", PIXEL, [4], ("#a,b", "")),
    Remedy("Add the comma", f"{TWICE} {TWICE} [route] layers=0~1", PIXEL, [2, 4], ("~", ",")),
    Remedy("--dialect", f"{YOLO} anchors=2~3", CELL, [0.5, 0.5, 2, 3], then=fork("hank")),
    Remedy("decimal points", f"{YOLO} anchors=0,6,~1,8", CELL, [0.5, 0.5, 0.6, 1.8], ("0,6,~1,8", "0.6,1.8")),
    # Activations
    Remedy("Did you mean leaky?", f"{SUM} activation=leeky", [[[-1]]], [-0.2], ("leeky", "leaky")),
    Remedy("activation=relu: write that", f"{SUM} activation=prelu", [[[-1]]], [0], ("prelu", "relu")),
    Remedy("Remove it if", f"{SUM} activation=leaky#x", [[[-1]]], [-0.2], ("#x", "")),
    *(
        Remedy("leave out --dialect", "[activation] activation=silu", PIXEL, [SIGMOID_OF_1], first=fork(name))
        for name in ("alexeyab", "pjreddie")
    ),
    Remedy("write activation=relu", f"{SUM} activation=silu", PIXEL, [2], ("silu", "relu"), *[fork("alexeyab")] * 2),
    # Strides
    *(
        Remedy(
            "add stride_x=1 and leave out --dialect",
            "[maxpool] size=1 stride=2,1",
            SQUARE,
            [1, 2],
            ("2,1", "2 stride_x=1"),
            first=fork(name),
        )
        for name in ("alexeyab", "pjreddie", "hank")
    ),
    Remedy("add stride_x=1", f"{ONE} stride=2,1", SQUARE, [1, 2], ("2,1", "2 stride_x=1"), weights=[0, 1]),
    Remedy("rename the key stride_x", "[maxpool] size=1 stride=2 strideW=1", SQUARE, [1, 2], ("strideW", "stride_x")),
    # Forks
    Remedy("leave out --dialect", f"{STRIDED} activation=relu6", SQUARE, [5], first=fork("hank")),
    Remedy("Leave out --dialect", "[logistic]", PIXEL, [SIGMOID_OF_1], first=fork("alexeyab")),
    Remedy("Leave out --dialect", f"{SUM} alpha=3", PIXEL, [4], first=fork("hank")),
    Remedy("Remove the key", f"{SUM} alpha=3", PIXEL, [2], ("alpha=3", ""), version=(0, 2, 5)),
    Remedy("Remove what", f"{SUM} alpha=3 activation=relu6", [[[4]]], [6], ("alpha=3", "")),
    Remedy("--dialect", f"{ONE} xnor=1 padding=1 stride=2", PIXEL, [-2] * 4, then=fork("alexeyab"), weights=[0, 2]),
    Remedy("--dialect", f"{ONE} xnor=1 padding=1 stride=2", PIXEL, [0] * 4, then=fork("pjreddie"), weights=[0, 2]),
    # Outputs
    *(
        Remedy("--outputs upsample_0", f"{TWICE} {tail}", PIXEL, [2], then={"outputs": "upsample_0"}, weights=stored)
        for tail, stored in [
            ("[contrastive]", []),
            ("[lstm] [lstm]", [1] * 32),
            ("[cost] [dropout]", []),
            (f"{ONE} dontload=1", []),
        ]
    ),
    Remedy(
        "--head raw", f"{YOLO} [conv] filters=7 [yolo] classes=2", CELL, [0] * 6, then={"head": "raw"}, weights=[1] * 49
    ),
    Remedy("Give classes", "[yolo] classes=2 anchors=2,3", CELL, [0.5, 0.5, 2, 3], ("classes=2", "classes=1")),
    Remedy(
        "--head nms",
        f"{YOLO} anchors=1,1",
        CELL,
        [0, 0, 1, 1, 0.25, 0],
        then={"head": "nms", "conf": 0.1, "max_det": 1},
        first={"head": "raw", "conf": 0.1, "max_det": 1},
    ),
    # Weights
    Remedy(
        "pass --allow-extra-weights",
        ONE,
        SQUARE,
        [3, 5, 7, 9],
        then={"allow_extra_weights": True},
        weights=[1, 2, 3, 4],
    ),
    Remedy(
        "Use the whole cfg that trained it, and choose layers with --outputs",
        ONE,
        SQUARE,
        [3, 5, 7, 9],
        (ONE, f"{ONE} {ONE}"),
        then={"outputs": "0"},
        weights=[1, 2, 3, 4],
        version=(0, 0, 0),
    ),
    Remedy(
        "would fit 2 classes",
        "[connected] output=1 activation=linear",
        PIXEL,
        [4, 6],
        ("t=1", "t=2"),
        weights=[1, 2, 3, 4],
    ),
    *(
        Remedy(
            "--size does not apply",
            "[connected] activation=linear",
            SQUARE,
            [10],
            first=options,
            weights=[0, 1, 1, 1, 1],
        )
        for options in ({"size": 3}, {"size": 1}, {"size": 1, "allow_extra_weights": True})
    ),
]


@pytest.mark.parametrize("remedy", REMEDIES, ids=lambda remedy: remedy.advice[:30])
def test_taking_the_advice(remedy, tmp_path):
    def written(layers):
        return write(tmp_path, layers, np.shape(remedy.x), remedy.weights, remedy.version)

    assert remedy.advice in refusal(written(remedy.layers), **remedy.first)
    got = run(written(remedy.layers.replace(*remedy.edit)), remedy.x, **remedy.then)
    np.testing.assert_allclose(got.ravel(), remedy.expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("layers", "advice", "size"),
    [
        ("[maxpool] [maxpool] stride=2 [upsample] [route] layers=0,2 [maxpool]", "with --size", 32),
        ("[maxpool] [maxpool] stride=2 [upsample] [shortcut] from=0", "with --size", 32),
        ("[upsample] stride=-2", "another --size", 4),
        ("[crop] crop_width=5", "larger --size", 5),
    ],
)
def test_taking_the_advice_on_size(layers, advice, size, tmp_path):
    cfg = write(tmp_path, layers, (1, 3, 3))
    message = refusal(cfg)
    assert advice in message and "--dialect" not in message
    assert convchain.load(cfg, size=size).inputs["input"].shape == (1, 1, size, size)


def test_putting_the_tree_file_beside_the_cfg(tmp_path):
    cfg = write(tmp_path, "[softmax] tree=data/t.tree", (3, 1, 1))
    assert "beside the cfg" in refusal(cfg)
    (tmp_path / "t.tree").write_text("animal -1\ndog 0\ncat 0\n")
    assert run(cfg, [0, 0, 0]).tolist() == [1, 0.5, 0.5]


@pytest.mark.parametrize("name", ["hardswish", "h_swish", "sigmoid", "prelu", "leakyrelu"])
def test_an_activation_of_another_framework_is_not_steered_to_a_different_one(name, tmp_path):
    message = refusal(write(tmp_path, f"{SUM} activation={name}"))
    assert "--dialect" not in message and "Did you mean" not in message
