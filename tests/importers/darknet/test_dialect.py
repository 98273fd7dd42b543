"""Telling the forks apart by the cfg and the weights."""

import numpy as np
import pytest

import convchain
from tests.importers.darknet.cfgs import ONE, notes, refusal, run, write
from tests.support import assert_as_recorded, cases

ALPHA = "[maxpool] [shortcut] from=0 alpha=3"
MODERN_VERSION = (0, 2, 5)


@cases(*(f"darknet/{name}*pjreddie" for name in ("batchnorm", "connected", "deconv", "logistic", "reorg", "shortcut")))
def test_pjreddie_is_inferred(case):
    model = convchain.load(case.model_file)
    assert "--dialect pjreddie" in str(model.notes[0])
    assert_as_recorded(model.run(case.inputs), case)


@cases("darknet/conv_xnor_*", "darknet/region_no_softmax*")
def test_what_cannot_be_inferred_is_refused(case):
    assert "--dialect" in refusal(case.model_file)


@cases("darknet/conv_xnor")
def test_bin_output_settles_the_fork_of_an_xnor_net(case):
    assert_as_recorded(convchain.load(case.model_file).run(case.inputs), case)


def test_signs_of_both_forks_are_refused(tmp_path):
    message = refusal(write(tmp_path, f"{ALPHA} activation=mish"))
    assert "alpha=3 on line 8" in message and "activation=mish on line 9" in message


def test_a_key_that_the_trainer_ignored_does_not_settle_the_fork(tmp_path):
    assert run(write(tmp_path, ALPHA, (1, 1, 1), weights=[]), [1]).item() == 4
    cfg = write(tmp_path, ALPHA, (1, 1, 1), weights=[], version=MODERN_VERSION)
    assert "written by a later fork" in refusal(cfg)
    assert run(cfg, [1], dialect="alexeyab").item() == 2
    assert "alexeyab does not read alpha" in notes(cfg, dialect="alexeyab")


def test_pjreddie_reports_the_later_keys_and_activations(tmp_path):
    cfg = write(tmp_path, "[maxpool] stride_x=2 [route] layers=0 groups=2 [activation] activation=gelu", (2, 1, 2))
    assert run(cfg, [-1, 1, 2, 3], dialect="pjreddie").tolist() == [[[0, 1]], [[2, 3]]]
    assert all(word in notes(cfg, dialect="pjreddie") for word in ("stride_x", "groups", "gelu"))


@pytest.mark.parametrize(("section", "dialect"), [("l2norm", "alexeyab"), ("empty", "pjreddie"), ("empty", "hank")])
def test_a_section_that_the_fork_lacks(section, dialect, tmp_path):
    assert f"the {dialect} fork has no [{section}]" in refusal(write(tmp_path, f"[{section}]"), dialect=dialect)


def test_extra_weights_hide_which_layout_a_batchnorm_has(tmp_path):
    weights = [2, 3, 1, 4, 9, 9]
    cfg = write(tmp_path, "[batchnorm]", (1, 1, 1), weights)
    assert "--dialect" in refusal(cfg, allow_extra_weights=True)
    assert run(cfg, [5], allow_extra_weights=True, dialect="pjreddie").item() == pytest.approx(4, 1e-4)
    write(tmp_path, "[batchnorm]", (1, 1, 1), weights, MODERN_VERSION)
    assert run(cfg, [5], allow_extra_weights=True).item() == pytest.approx(8, 1e-4)


def test_alexeyab_drops_the_groups_of_an_xnor_layer(tmp_path):
    cfg = write(tmp_path, "[conv] filters=2 groups=2 xnor=1 activation=linear", (2, 1, 1), [0, 0, 1, -3, 2, 4])
    assert "--dialect" in refusal(cfg)
    assert run(cfg, [7, -7], dialect="alexeyab").ravel().tolist() == [4, 0]


@pytest.mark.parametrize(
    ("settings", "layers", "dialect", "fit"),
    [
        ("", "[yolo] classes=1", None, "stretch"),
        ("letter_box=1", "[yolo] classes=1", None, "letterbox"),
        ("", "[yolo] classes=1", "pjreddie", "letterbox"),
        ("", "[detection] coords=4 side=2", "pjreddie", "stretch"),
        ("", "[avgpool] [softmax] [cost]", None, "crop"),
        ("", "[avgpool] [softmax]", "pjreddie", "letterbox"),
        ("", ONE, None, "stretch"),
    ],
)
def test_photos_are_prepared_as_the_forks_own_tool_does(settings, layers, dialect, fit, tmp_path):
    cfg = write(tmp_path, f"{settings} {layers}", (6, 2, 2), np.zeros(7 * (layers == ONE)))
    assert convchain.load(cfg, dialect=dialect).metadata.preprocessing.fit == fit


@pytest.mark.parametrize(
    ("layers", "given", "recorded"),
    [("[maxpool]", None, "alexeyab"), ("[maxpool]", "hank", "hank"), (ALPHA, None, "pjreddie")],
)
def test_the_metadata_names_the_fork(layers, given, recorded, tmp_path):
    assert convchain.load(write(tmp_path, layers), dialect=given).metadata.dialect == recorded


@pytest.mark.parametrize(
    ("keys", "version", "given", "fork", "expected"),
    [
        ("", (0, 2, 0), None, "pjreddie", 3),
        ("", MODERN_VERSION, None, "alexeyab", 3),
        ("", (0, 2, 0), "alexeyab", "alexeyab", 3),
        ("activation=mish", (0, 2, 0), None, "alexeyab", 3 * np.tanh(np.log1p(np.exp(3)))),
    ],
)
def test_alexeyab_once_had_strided_shortcuts(keys, version, given, fork, expected, tmp_path):
    cfg = write(tmp_path, f"[maxpool] [maxpool] stride=2 [shortcut] from=0 {keys}", (1, 2, 2), [], version)
    assert run(cfg, [1, 0, 0, 2], dialect=given).item() == pytest.approx(expected)
    assert convchain.load(cfg, dialect=given).metadata.dialect == fork


def test_hank_is_read_as_its_detector_test_and_told_where_predict_differs(tmp_path):
    cfg = write(tmp_path, "letter_box=1 [yolo] classes=1 anchors=1,1 nms_kind=greedynms", (6, 1, 1))
    metadata = convchain.load(cfg, dialect="hank").metadata
    assert (metadata.preprocessing.fit, metadata.nms.distance_power) == ("letterbox", 0.6)
    assert all(f"predict() ignores {key}" in notes(cfg, dialect="hank") for key in ("letter_box", "nms_kind"))
    assert "letter_box" not in notes(cfg, dialect="hank", letterbox=False)
    assert not notes(cfg)
