"""Corners of the layers that the recorded cases leave out, and what is refused."""

import numpy as np
import pytest

import convchain
from tests.importers.darknet.cfgs import ONE, refusal, run, write
from tests.support import allocating_little

WEIGHTED_SUM = "[maxpool] [shortcut] from=0 weights_type=per_layer"


@pytest.mark.parametrize(
    ("layers", "shape", "weights", "x", "expected"),
    [
        # Darknet's division rounds toward zero, so a window that overhangs a little still gives a cell.
        ("[maxpool] size=3 stride=2 padding=0", (1, 2, 2), [], [-4, -1, -2, -3], [-1]),
        ("[local_avgpool] size=3 stride=2 padding=0", (1, 2, 2), [], [1, 2, 3, 6], [3]),
        ("[conv] size=2 stride=2 activation=linear", (1, 1, 2), [0.5, 1, 10, 7, 7], [2, 3], [32.5]),
        ("[maxpool] size=2 stride=2 padding=3", (1, 2, 2), [], [1, 2, 3, 4], [1, 2, 3, 4]),
        ("[maxpool] maxpool_depth=1 out_channels=2", (3, 1, 1), [], [-3, -2, -1], [-1, -2]),
        ("[lrn] size=5 alpha=1 beta=1 kappa=1", (2, 1, 1), [], [1, 2], [1 / 6, 2 / 6]),
        ("[lrn] size=2 alpha=1 beta=1 kappa=9", (3, 1, 1), [], [1, 2, 3], [1 / 10, 2 / 18, 3 / 14]),
        ("[upsample] stride=-2 scale=.5", (1, 2, 2), [], [1, 2, 3, 4], [5]),
        ("[reorg] extra=2", (1, 1, 2), [], [1, 2], [1, 2, 0, 0]),
        ("[reorg] flatten=1 reverse=1", (2, 1, 3), [], range(6), [0, 2, 4, 1, 3, 5]),
        ("[net] inputs=2 [connected] activation=linear", (), [1, 2, 3], [10, 100], [321]),
        (f"{ONE} {ONE} share_index=-1 dontload=1", (1, 1, 1), [1, 2], [3], [15]),
        (f"[maxpool] {ONE} dontload=1 [route] layers=0", (1, 1, 1), [], [3], [3]),
        ("[maxpool] [shortcut] from=0 weights_type=per_layer dontload=1", (1, 1, 1), [], [3], [6]),
        ("[maxpool] [cost] [route] layers=0 [cost] [cost]", (1, 1, 1), [], [3], [3]),
        (f"{WEIGHTED_SUM} weights_normalizion=relu", (1, 1, 1), [3, 1], [4.0001], [4]),
        ("[maxpool] stride=2,1 strideH=2 strideW=1 padding=0", (1, 2, 3), [], [1, 0, 0, 0, 0, 2], [1, 2]),
        ("[maxpool] size=1 stride=1,2", (1, 2, 2), [], [1, 2, 3, 4], [1, 3]),
        ("[activation] activation=SiLU#torch", (1, 1, 1), [], [np.log(3)], [0.75 * np.log(3)]),
        ("[conv] xnor=1 bin_output=1 activation=relu [maxpool]", (1, 1, 1), [0, 2], [-5], [-2]),
        ("[conv] xnor=1 bin_output=1 activation=relu [route] layers=-1", (1, 1, 1), [0, 2], [-5], [0]),
        ("[conv] xnor=1 bin_output=1 activation=relu [maxpool] [sam] from=0", (1, 1, 1), [0, 2], [-5], [0]),
    ],
)
def test_values(layers, shape, weights, x, expected, tmp_path):
    cfg = write(tmp_path, layers, shape or (0, 0, 0), weights)
    np.testing.assert_allclose(run(cfg, x).ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ("[conv] size=3 dilation=2", "scrambles"),
        ("[conv] numload=1 filters=2", "numload"),
        ("[conv] dontload=1", "random"),
        ("[conv] size=3 pad=1 xnor=1 dilation=2", "xnor"),
        ("[conv] groups=2 filters=2 flipped=1 [l2norm]", "flipped"),
        ("[conv] [conv] size=3 share_index=0", "share_index"),
        ("[conv] stride=2 antialiasing=1 [route] layers=-1", "before its blur"),
        ("[local] size=2 pad=1", "scrambles"),
        ("[maxpool] maxpool_zero_nonmax=1", "GPU"),
        ("[maxpool] maxpool_depth=1 antialiasing=1", "meaningless"),
        ("[maxpool] size=1 padding=2", "no pixel"),
        ("[softmax] spatial=1", "GPU"),
        ("[softmax] groups=3", "does not divide"),
        ("[softmax] [conv]", "flat"),
        ("[softmax] tree=absent.tree", "no tree file"),
        (f"[softmax] tree={'a' * 5000}", "there is no tree file"),
        ("[upsample] stride=-3", "multiples of 3"),
        ("[reorg] stride=4", "16 channels"),
        ("[reorg3d] stride=2 reverse=1", "16 channels"),
        ("[reorg] extra=1 flatten=1", "past the end"),
        ("[crop] crop_width=5", "crop_width=5 exceeds"),
        ("[lrn] size=11", "past the 4 channels"),
        ("[activation] activation=mish", "zeros"),
        ("[maxpool] [shortcut] from=0 activation=hard_mish", "zeros"),
        ("[maxpool] [maxpool] size=2 padding=0 [shortcut] from=0", "4x4 to one of 3x3"),
        ("[maxpool] [avgpool] [sam] from=0", "must be [4, 4, 4]"),
        ("[maxpool] [route] layers=0 groups=2 group_id=2", "group_id"),
        ("[route] layers=-1", "layer -1"),
        ("[maxpool] [cost] [dropout]", "reads [cost]"),
        ("[conv] filters=6 [region] classes=1 softmax=1 [conv] filters=6 [yolo] classes=1", "reads [region]"),
        ("[conv] filters=6 [region] classes=1 coords=5", "coords"),
        ("[conv] filters=6 [region] classes=1 background=1", "background"),
        ("[conv] filters=6 [yolo] classes=1 [conv] filters=7 [yolo] classes=2", "--head raw"),
        ("[net] inputs=6 [connected] output=6 [yolo] classes=1", "width"),
    ],
    ids=lambda text: text[:60],
)
def test_what_has_no_one_result_is_refused(layers, cause, tmp_path):
    assert cause in refusal(write(tmp_path, layers, (4, 4, 4)), random_weights=True)


@pytest.mark.parametrize(
    ("layers", "shape", "cause"),
    [
        ("[conv] filters=2000000", (1, 1, 1), "limit"),
        ("[conv] filters=1000000", (1000000, 1, 1), "limit"),
        ("[conv] filters=30000 xnor=1 flipped=1", (30000, 1, 1), "the file ends in"),
        ("[local] size=1001", (1, 1001, 1001), "too large"),
        ("[maxpool]", (2000000, 1, 1), "limit"),
        ("[maxpool]" + " [route] layers=-1,-1" * 30, (1, 1, 1), "limit"),
        ("[upsample] stride=1000000", (1, 1, 1), "limit"),
        ("[lrn] [conv]", (100000, 1, 1), "the file ends in"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_absurd_sizes_are_refused_before_anything_is_allocated(layers, shape, cause, tmp_path):
    cfg = write(tmp_path, layers, shape, weights=[])
    with allocating_little():
        assert cause in refusal(cfg)


@pytest.mark.parametrize(
    ("section", "floats"),
    [
        ("[contrastive] classes=1 temperature=1.0", 0),
        ("[iseg] classes=1 ids=2", 0),
        ("[history] history_size=3 [conv]", 1 + 3),
        ("[rnn] output=3 hidden=2", (2 + 2) + (2 + 4) + (3 + 6)),
        ("[gru] output=2 [connected] output=1", 3 * (2 + 2) + 3 * (2 + 4) + (1 + 2)),
        ("[lstm] output=2 batch_normalize=1", 4 * (8 + 2) + 4 * (8 + 4)),
        ("[conv] binary=1", 2),
        ("[softmax] spatial=1", 0),
        ("[maxpool] maxpool_zero_nonmax=1", 0),
    ],
)
def test_an_unsupported_layer_matters_only_if_an_output_depends_on_it(section, floats, tmp_path):
    layers = f"{ONE} {section} [route] layers=0 {ONE}"
    cfg = write(tmp_path, layers, (1, 1, 1), [1, 2, *[9] * floats, 3, 4])
    assert run(cfg, [10]).item() == 3 + 4 * (1 + 2 * 10)
    assert "--outputs conv_0" in refusal(cfg, outputs="1")


def test_too_many_layers(tmp_path):
    assert "100,000" in refusal(write(tmp_path, "[empty] " * 100_001))


def test_five_thousand_layers_convert(tmp_path):
    cfg = write(tmp_path, f"{ONE} [shortcut] from=-1 " * 2500, (1, 2, 2), [0, 0.5] * 2500)
    model = convchain.load(cfg)
    model.to_onnx(tmp_path / "m.onnx", verify=False)
    assert model.run({"input": np.full((1, 1, 2, 2), 3, "f4")})["output"].tolist() == [[[[3, 3], [3, 3]]]]


@pytest.mark.parametrize(
    ("layers", "stored", "fitting"),
    [
        ("[conv] filters=12 [yolo] classes=1 num=2", 2 * (5 + 4) * 3, 4),
        ("[conv] filters=10 batch_normalize=1 [avgpool] [softmax]", 7 * 6, 7),
        ("[connected] output=24 [detection] coords=4 side=2", 4 * (5 + 3) * 3, 3),
    ],
)
def test_weights_for_another_class_count_say_which(layers, stored, fitting, tmp_path):
    assert f"would fit {fitting} classes" in refusal(write(tmp_path, layers, (2, 1, 1), np.ones(stored)))


def test_short_weights_name_the_layer_where_they_end(tmp_path):
    assert "line 9, layer conv_1" in refusal(write(tmp_path, f"{ONE} {ONE} {ONE}", weights=[1, 1, 1]))


@pytest.mark.parametrize(("scale", "mean"), [(3e38, 0), (1, 3e38)])
def test_a_batch_norm_that_overflows_is_refused(scale, mean, tmp_path):
    assert "overflows" in refusal(write(tmp_path, "[batchnorm]", weights=[0, scale, mean, 0.01]))
