import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from convchain import ConvchainError, zoo
from tests.faults import write_retrained
from tests.support import MODELS, SHAPES, contents, write_classifier


@pytest.fixture
def folder(tmp_path):
    for name in ("conv_bn", "yolo_single"):
        shutil.copytree(MODELS / "darknet" / name, tmp_path / "zoo" / name)
    return tmp_path / "zoo"


def statuses(folder, to="reference", record=False, **options):
    report = zoo.run(folder, None if record else to, record=record, **options)
    return {result.case: result.status for result in report.results}


def alter_baseline(case, name, change):
    arrays = dict(np.load(case / "expected.npz"))
    np.savez(case / "expected.npz", **arrays | {name: change(arrays[name])})


def test_an_altered_baseline_fails_the_run(folder, tmp_path, command):
    assert command("zoo", folder).code == 0
    alter_baseline(folder / "yolo_single", "scores", lambda y: y * 1.01)
    ending = command("zoo", folder, "--json", tmp_path / "zoo.json", "--junit", tmp_path / "zoo.xml")
    assert ending.code == 1
    assert [line.split() for line in ending.out.splitlines()[:3]] == [
        ["case", "reference", "onnx"],
        ["conv_bn", "right", "right"],
        ["yolo_single", "wrong", "wrong"],
    ]
    assert "yolo_single, onnx: scores is off by 9.9e-03" in ending.err
    assert json.loads((tmp_path / "zoo.json").read_text())["counts"] == {"right": 2, "wrong": 2}
    suite = ElementTree.parse(tmp_path / "zoo.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("4", "2")
    assert [case.get("classname") for case in suite.findall("testcase[failure]")] == ["yolo_single"] * 2


@pytest.mark.parametrize("change", [lambda y: y * np.nan, lambda y: y[..., 1:], lambda y: y[..., ::-1]])
def test_other_faults_in_a_baseline_fail_too(folder, change):
    alter_baseline(folder / "conv_bn", "raw_0", change)
    assert statuses(folder) == {"conv_bn": "wrong", "yolo_single": "right"}


def test_record_guards_a_users_own_models(workspace):
    Path("other").mkdir()
    write_classifier(Path("other"))
    assert "--record" in zoo.run(".", "reference").failures[0].detail
    assert set(statuses(".", record=True).values()) == {"recorded"}
    assert zoo.run(".").counts == {"right": 4}

    write_retrained("shapes.weights", "shapes.weights")
    assert statuses(".") == {workspace.name: "wrong", "other": "right"}


def test_record_guards_what_nms_hides(workspace):
    Path("case.json").write_text('{"options": {"head": "nms", "conf": 0.3}}')
    zoo.run(".", record=True)
    assert zoo.run(".", "reference,caffe").counts == {"right": 2}
    Path("shapes.cfg").write_text(Path("shapes.cfg").read_text().replace("44,44, 60,60", "144,144, 300,300", 1))
    assert zoo.run(".", "reference").failures[0].detail.startswith("boxes is off by")


def test_record_keeps_the_results_of_a_real_framework(folder):
    before = contents(folder)
    assert set(statuses(folder, record=True).values()) == {"kept"}
    assert contents(folder) == before


@pytest.mark.parametrize(("precision", "route"), [("int16", "tvm"), ("int8", "onnx"), ("int8", "tvm")])
def test_a_reduced_precision_still_guards_the_baseline(tmp_path, precision, route):
    case, options = tmp_path / "case", {"precision": precision}
    case.mkdir()
    (case / "net.cfg").write_text("[net]\nwidth=8\nheight=8\nchannels=64\n" + "[conv]\nfilters=64\nsize=3\n" * 2)
    (case / "case.json").write_text('{"options": {"random_weights": true}}')
    if precision == "int8":
        np.savez(tmp_path / "samples.npz", np.random.default_rng(0).random((8, 64, 8, 8), "f4"))
        options["calibrate"] = tmp_path / "samples.npz"
    zoo.run(case, record=True)
    assert statuses(case, route, **options) == {"case": "right"}
    alter_baseline(case, "output", lambda y: y * 1.002)
    assert statuses(case, route, **options) == {"case": "wrong"}


def test_every_route_runs():
    report = zoo.run(SHAPES, "reference,onnx,tvm,caffe,relay", jobs=1)
    assert {result.route: result.status for result in report.results} == dict.fromkeys(
        ["reference", "onnx", "tvm", "caffe", "relay"], "right"
    )


@pytest.mark.parametrize("lost", ["model.cfg", "model.weights", "input.npz", "expected.npz"])
def test_a_lost_file_is_a_regression(folder, lost):
    (folder / "conv_bn" / lost).unlink()
    assert statuses(folder)["conv_bn"] == "refused"


@pytest.mark.parametrize(
    ("info", "status"),
    [
        ('{"refuse": [["anything"]]}', "wrong"),
        ('{"options": {"size": 0}, "refuse": [["--size"]]}', "right"),
        ('{"options": {"size": 0}, "refuse": [["another cause"]]}', "wrong"),
        ('{"options": {"size": 0}, "may_refuse": true}', "excused"),
        ('{"options": {"size": 0}, "may_refuse": ["caffe"]}', "refused"),
        ('\ufeff{"tolerance": 0.001}\r\n', "right"),
        ('{"names": ["cat"]}', "wrong"),
        ('{"tolerance": "tight"}', "refused"),
        ('{"tolerance": NaN}', "refused"),
        ('{"format_version": 99}', "refused"),
        ("{", "refused"),
    ],
)
def test_case_json(folder, info, status):
    (folder / "conv_bn/case.json").write_text(info, encoding="utf-8")
    assert statuses(folder, only="conv") == {"conv_bn": status}


def test_linked_folders_count_once_and_hidden_ones_not_at_all(folder):
    (folder / "linked").symlink_to(MODELS / "darknet/sam")
    (folder / "loop").symlink_to(folder)
    (folder / "yolo_single").rename(folder / ".hidden")
    assert statuses(folder) == {"conv_bn": "right", "linked": "right"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"to": "onxx"}, "Did you mean onnx"),
        ({"only": "nothing"}, "No case"),
        ({"target": "llvm"}, "--to tvm"),
        ({"to": "tvm", "record": True}, "--to does not apply with --record"),
        ({"precision": "int16", "record": True}, "--precision does not apply with --record"),
        ({"precision": "int16", "to": "onnx"}, "only with --to tvm"),
        ({"precision": "int16", "to": "reference"}, "Name one with --to"),
        ({"calibrate": "photos"}, "only with --precision int8"),
        ({"jobs": 0}, "--jobs"),
        ({"json": "missing/zoo.json"}, "no folder"),
    ],
)
def test_bad_options_are_explained(folder, options, cause):
    with pytest.raises(ConvchainError, match=cause):
        zoo.run(folder, **options)


def test_an_empty_folder_does_not_pass(tmp_path):
    with pytest.raises(ConvchainError, match="no model"):
        zoo.run(tmp_path)


@pytest.mark.parametrize("name", ["model.cfg", "model.weights", "expected.npz", "case.json"])
def test_a_report_never_replaces_a_file_of_a_case(folder, name):
    before = contents(folder)
    with pytest.raises(ConvchainError, match="one of the inputs"):
        zoo.run(folder, json=folder / "conv_bn" / name)
    assert contents(folder) == before


def test_one_report_does_not_replace_the_other(folder, tmp_path):
    with pytest.raises(ConvchainError, match="the same file"):
        zoo.run(folder, json=tmp_path / "report", junit=tmp_path / "report")
