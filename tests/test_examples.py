import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import convchain
from tests.support import ROOT

EXAMPLES = ROOT / "examples"


def train_to_deploy(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["train_to_deploy.py", *words])
    runpy.run_path(str(EXAMPLES / "train_to_deploy.py"), run_name="__main__")


def boxes_in(printed):
    return {line.split()[0]: json.loads(line.partition(" at ")[2]) for line in printed.splitlines() if " at " in line}


def test_inherited_weights_are_deployed_and_run_in_stock_tvm_alone(workspace, monkeypatch, capsys):
    Path("shapes.weights").rename("best.weights")
    Path("shapes.names").rename("obj.names")
    Path("obj.data").write_text("classes = 3\nnames = /content/darknet/data/obj.names\nbackup = /mydrive/backup\n")
    train_to_deploy(monkeypatch, "shapes.cfg", "sample.png", "--weights", "best.weights", "--data", "obj.data")
    printed = capsys.readouterr().out
    assert printed.count("Verified against") == 2
    assert sorted(ours := boxes_in(printed)) == ["circle", "square", "triangle"]

    script = "import runpy, sys; sys.modules['convchain'] = None; runpy.run_path(sys.argv.pop(1))"
    words = [sys.executable, "-c", script, EXAMPLES / "stock_tvm.py", "deploy/model.so", "sample.png"]
    stock = boxes_in(subprocess.check_output(words, text=True))
    assert stock == {label: pytest.approx(box, abs=15) for label, box in ours.items()}


@pytest.mark.skipif(not shutil.which("darknet"), reason="it needs Darknet: apt-get install darknet")
def test_training_comes_first(workspace, monkeypatch):
    Path("brief.cfg").write_text(
        "[net]\nbatch=1\nwidth=32\nheight=32\nchannels=3\nmax_batches=2\n"
        "[convolutional]\nfilters=8\nsize=8\nstride=8\nactivation=linear\n[yolo]\nmask=0\nanchors=8,8\nnum=1\nclasses=3\n"
    )
    Image.open("sample.png").save("0.jpg")
    Path("0.txt").write_text("0 0.24 0.3 0.31 0.36\n")
    Path("pictures.list").write_text("0.jpg\n")
    Path("brief.data").write_text("classes = 3\ntrain = pictures.list\nnames = shapes.names\nbackup = backup\n")
    train_to_deploy(monkeypatch, "brief.cfg", "sample.png", "--data", "brief.data")
    metadata = convchain.inspect("deploy/model.so").metadata
    assert (list(metadata.sources), metadata.names[0]) == (["brief.cfg", "brief_final.weights"], "circle")
