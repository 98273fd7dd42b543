"""The PyTorch trainers and the smaller forks, against NumPy that follows their source."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import convchain
from tests.importers.darknet.cfgs import ONE, notes, refusal, run, write
from tests.support import ROUTES, assert_as_recorded, cases, normal, opened

HEAD = "[yolo] classes=1 anchors=3,5 scale_x_y=1.05 nms_kind=greedynms"
YOLOR = (
    "[reorg] [convolutional] batch_normalize=1 filters=4 size=1 activation=silu [route_lhalf] layers=-1 "
    "[implicit_add] filters=2 [implicit_mul] filters=6 [route] layers=2 [shift_channels] from=3 "
    f"[convolutional] filters=6 size=1 activation=linear [control_channels] from=4 {HEAD}"
)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def yolor_weights():
    """Their variances are so small that the epsilon shows."""
    shapes = {
        "shift": 4,
        "gain": 4,
        "mean": 4,
        "variance": 4,
        "first": (4, 8),
        "add": 2,
        "mul": 6,
        "bias": 6,
        "last": (6, 2),
    }
    rng = np.random.default_rng(0)
    weights = {name: rng.uniform(-1, 1, shape) for name, shape in shapes.items()}
    return weights | {"variance": np.full(4, 1e-4), "gain": weights["gain"] * 0.02}


def flat(weights):
    return np.concatenate([x.ravel() for x in weights.values()])


@pytest.mark.parametrize("route", ROUTES)
def test_yolor_is_inferred_and_computed_by_its_rules(route, tmp_path):
    w, x = yolor_weights(), normal(2, 4, 6)
    cells = np.concatenate([x[:, ::2, ::2], x[:, 1::2, ::2], x[:, ::2, 1::2], x[:, 1::2, 1::2]]).reshape(8, 6).T
    y = (cells @ w["first"].T - w["mean"]) / np.sqrt(w["variance"] + 1e-4) * w["gain"] + w["shift"]
    t = sigmoid((((y * sigmoid(y))[:, :2] + w["add"]) @ w["last"].T + w["bias"]) * w["mul"])
    grid = [(column, row) for row in range(2) for column in range(3)]
    boxes = np.hstack([(t[:, :2] * 2 - 0.5 + grid) * 2, (t[:, 2:4] * 2) ** 2 * [3, 5]]) / [6, 4, 6, 4]

    model = convchain.load(write(tmp_path, YOLOR, x.shape, flat(w), (0, 2, 5)))
    got = opened(model, route, tmp_path).run({"input": x[None]})
    np.testing.assert_allclose(got["boxes"][0], boxes, atol=1e-5)
    np.testing.assert_allclose(got["scores"][0], t[:, 4:5] * t[:, 5:], atol=1e-5)
    how = model.metadata.preprocessing
    assert (how.fit, how.letterbox_grey, model.metadata.nms.distance_power) == ("letterbox", 114, None)
    assert ["--dialect yolor" in str(note) for note in model.notes] == [True]


def test_weights_that_yolor_saved_without_its_implicit_values(tmp_path):
    saved = {name: x for name, x in yolor_weights().items() if name not in ("add", "mul")}
    assert "module.implicit.data" in refusal(write(tmp_path, YOLOR, (2, 4, 6), flat(saved)))


@pytest.mark.parametrize(
    ("dialect", "keys", "box"),
    [
        ("yolor", "activation=linear [yolo]", [1, 1, 6.75, 11.25]),
        ("yolor", "activation=logistic [yolo] new_coords=1 scale_x_y=2", [1, 1, 6.75, 11.25]),
        ("ultralytics", "activation=linear [yolo] scale_x_y=2", [0.75, 0.75, 9, 15]),
    ],
    ids=["yolor", "adapted for darknet", "ultralytics"],
)
def test_each_trainers_boxes(dialect, keys, box, tmp_path):
    cfg = write(
        tmp_path, f"[convolutional] filters=6 {keys} classes=1 anchors=3,5", (1, 1, 1), [np.log(3)] * 6 + [0] * 6
    )
    np.testing.assert_allclose(run(cfg, dialect=dialect)[0], box, rtol=1e-6)


@pytest.mark.parametrize(
    ("layers", "dialect", "expected"),
    [
        (f"{ONE} batch_normalize=1", "ultralytics", [-100, -200, -300]),
        ("[maxpool] size=2 stride=1", "ultralytics", [0, 0, 0]),
        ("[maxpool] size=2 stride=1", "alexeyab", [-1, -2, -3]),
        ("[maxpool] size=3 stride=2", "ultralytics", [-1, -2]),
        ("[local_avgpool] size=3 stride=1", "yolor", [-3 / 9, -6 / 9, -5 / 9]),
        ("[dropout] [shortcut] from=0 activation=leaky", "yolor", [-2, -4, -6]),
    ],
)
def test_layers_that_pytorch_computes_otherwise(layers, dialect, expected, tmp_path):
    cfg = write(tmp_path, layers, (1, 1, 3), [0, 1, 0, 0, 1] * (ONE in layers))
    np.testing.assert_allclose(run(cfg, [-1, -2, -3], dialect=dialect).ravel(), expected, rtol=1e-6)


def test_a_trainers_pool_drops_an_odd_row(tmp_path):
    assert run(write(tmp_path, "[maxpool] size=2 stride=2", (1, 3, 3)), range(9), dialect="yolor").item() == 4


@pytest.mark.parametrize("lacking", ["[conv] activation=relu", "[conv] activation=linear dilation=1", "[activation]"])
def test_silu_beside_what_yolor_lacks(lacking, tmp_path):
    front = f"[conv] activation=silu {lacking} [conv] filters=6 activation=linear"
    assert "read as swish" in notes(write(tmp_path, front), random_weights=True)
    message = refusal(write(tmp_path, f"{front} {HEAD}"), random_weights=True)
    assert "--dialect yolor" in message and "write swish" in message


@pytest.mark.parametrize(
    ("layers", "dialect", "words"),
    [
        ("[dropout] [shortcut] from=0 weights_type=per_feature", "ultralytics", "does not save them"),
        ("[dropout] [maxpool] stride=2 [shortcut] from=0", "yolor", "which yolor cannot do"),
        (f"{ONE} stride=1 stride_x=2", "yolor", "ignores stride_x"),
        ("[dropout] [implicit_add] filters=3 [route] layers=0 [shift_channels] from=1", None, "Check its filters"),
        ("[dropout] [channel_slice] from=0 start=1 end=9", None, "no range of the 4 channels"),
        (
            "[dropout] [maxpool] stride=2 [channel_slice] from=0 start=0",
            None,
            "would read this map of 4x4 as one of 2x2",
        ),
        ("[channel_shuffle] groups=3", None, "does not divide"),
        ("[maxpool] stride_x=2 [yolo4]", None, "sowson's fork, which ignores stride_x=2"),
    ],
)
def test_what_has_no_one_meaning(layers, dialect, words, tmp_path):
    assert words in refusal(write(tmp_path, layers, (4, 4, 4)), dialect=dialect, random_weights=True)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("[channel_shuffle]", [0, 3, 1, 4, 2, 5]),
        ("[channel_shuffle] groups=3", [0, 2, 4, 1, 3, 5]),
        ("[dropout] [channel_shuffle] [channel_slice] from=-2 axis=1 start=1 end=3", [1, 2]),
        ("[dropout] [channel_shuffle] [split] from=-2", [0, 1, 2, 3, 4, 5]),
    ],
)
def test_the_sections_of_darknet_cg(layers, expected, tmp_path):
    assert run(write(tmp_path, layers, (6, 1, 1)), range(6)).ravel().tolist() == expected


def test_depthwise_convolutional(tmp_path):
    x, kernels, (bias, gain, mean), variance = normal(2, 5, 5), normal(2, 3, 3, seed=1), normal(3, 2, seed=2), [1, 4]
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))[:, ::2, ::2]
    y = (np.einsum("chwyx,cyx->hwc", windows, kernels) - mean) / np.sqrt(np.add(variance, 1e-5)) * gain + bias
    layers = "[depthwise_convolutional] batch_normalize=1 size=3 stride=2 pad=1 activation=relu"
    cfg = write(tmp_path, layers, x.shape, [*bias, *gain, *mean, *variance, *kernels.ravel()])
    np.testing.assert_allclose(run(cfg, x), y.clip(0).transpose(2, 0, 1), atol=1e-5)


@cases("darknet/yolo_new_coords", "darknet/yolo_scale*")
def test_yolo4_is_alexeyabs_head(case, tmp_path):
    (cfg := tmp_path / "m.cfg").write_text(case.model_file.read_text().replace("[yolo]", "[yolo4]"))
    assert_as_recorded(convchain.load(cfg, case.folder / "model.weights").run(case.inputs), case)
