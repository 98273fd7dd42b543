"""Files that release 0.1.0 wrote still open in `run`, `inspect`, `verify` and `zoo`. `0.1.0/make.sh` made them."""

import json
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import convchain
from tests.support import SAMPLE, assert_close

RELEASE = Path(__file__).parent / "0.1.0"
YOLO, SSD = RELEASE / "sources/yolo/model.cfg", RELEASE / "sources/ssd/model.prototxt"
FILES = {
    file.parent.name: file for file in RELEASE.glob("artifacts/*/model.*") if file.suffix not in (".npz", ".caffemodel")
}
on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the module is for x86-64 Linux"
)
LOADED_TVM = pytest.param("tvm", marks=on_x86_linux)


@pytest.mark.parametrize("name", ["onnx", "nms", "ssd", LOADED_TVM])
def test_run_finds_what_the_release_found(name, command, tmp_path):
    ending = command("run", FILES[name], SAMPLE, "-o", tmp_path / "found.json")
    assert ending.code == 0, ending.err
    (got,), (want,) = (
        json.loads((folder / "found.json").read_text())["photos"].values() for folder in (tmp_path, FILES[name].parent)
    )
    assert want
    assert [item["label"] for item in got] == [item["label"] for item in want]
    for key in ("score", "box"):
        assert_close(*(np.array([item[key] for item in found]) for found in (got, want)))


@pytest.mark.parametrize(
    ("name", "head", "names", "conf"),
    [
        *((name, "boxes", ["cat", "dog"], 0.25) for name in ("onnx", "tvm", "relay")),
        ("nms", "nms", ["cat", "dog"], 0.2),
        ("caffe", "raw", ["cat", "dog"], None),
        ("ssd", "ssd", [], 0.1),
    ],
)
def test_inspect_shows_what_was_recorded(name, head, names, conf, command):
    ending = command("inspect", FILES[name], "--json")
    assert ending.code == 0, ending.err
    shown = json.loads(ending.out)["metadata"]
    assert (shown["head"], shown["names"], shown["nms"] and shown["nms"]["conf"]) == (head, names, conf)
    assert shown["preprocessing"]["scale"] == pytest.approx([1 / 64 if name == "ssd" else 1 / 255])
    assert command("inspect", FILES[name]).code == 0


@pytest.mark.parametrize("name", ["onnx", "nms", "ssd", LOADED_TVM, "caffe", "relay"])
def test_verify_passes(name, command):
    ending = command("verify", SSD if name == "ssd" else YOLO, "--against", FILES[name])
    assert ending.code == 0, ending.err
    assert "Verified against the reference" in ending.out + ending.err


@on_x86_linux
def test_a_module_from_before_the_c_interface_runs_on_tvm(monkeypatch):
    path = RELEASE.with_name("c74d2ba") / "model.so"
    runner, inputs = convchain.Runner(path, threads=2), dict(np.load(YOLO.with_name("input.npz")))
    (want,) = json.loads(FILES["tvm"].with_name("found.json").read_text())["photos"].values()
    for result in runner.detect_many([SAMPLE] * 9):
        assert_close(np.array([item.box for item in result.found]), np.array([item["box"] for item in want]))
    assert any("Conv" in label for label, _ in runner.time_layers(inputs))
    assert any(layer.startswith("conv") for layer, _ in runner.trace(inputs))
    monkeypatch.setitem(sys.modules, "tvm", None)
    with pytest.raises(convchain.ConvchainError, match="needs TVM"):
        convchain.Runner(path)


def test_thresholds_that_the_ssd_never_applied_are_noted():
    notes = " ".join(convchain.audit(SSD, against=FILES["ssd"]).notes)
    assert "nms.conf is 0.1, not 0.3" in notes and "nms.max_det is 100, not 15" in notes


def test_an_ssds_own_thresholds_are_still_compared(tmp_path):
    source = Path(shutil.copytree(SSD.parent, tmp_path / "ssd"), SSD.name)
    artifact = convchain.load(source, conf=0.4, max_det=5).to_onnx(tmp_path / "ssd.onnx")
    assert convchain.audit(source, against=artifact).notes == []
    with pytest.raises(convchain.ConvchainError, match=r"nms.conf is 0.4, not 0.5"):
        convchain.audit(source, against=artifact, conf=0.5)


@pytest.mark.parametrize(("folder", "count"), [("sources", 2), ("artifacts", 3)])
def test_zoo_matches_the_baselines(folder, count, command, tmp_path):
    """A `.so` or a `.relay` is no source, nor is ONNX with an NMS, so of the artifacts only three are cases."""
    shutil.copytree(RELEASE / folder, tmp_path / "zoo", ignore=shutil.ignore_patterns("nms"))
    ending = command("zoo", tmp_path / "zoo", "--json", tmp_path / "report.json")
    assert ending.code == 0, ending.out + ending.err
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [result["status"] for result in results] == ["right"] * 2 * count
