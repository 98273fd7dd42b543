"""What `to_caffe` writes, run by BVLC Caffe itself. `.ci/real-caffe` installs it."""

import os
import pickle
import subprocess

import numpy as np
import pytest

from tests.emit.caffe.graphs import GRAPHS, awkwardly_named
from tests.emit.samples import assert_same, sample
from tests.support import assert_as_recorded, cases

pytestmark = pytest.mark.skipif(
    not os.environ.get("CAFFE_PYTHON"), reason="needs real Caffe: run .ci/real-caffe, or set CAFFE_PYTHON"
)

# The first pass shows a layer that overwrites a constant or an input.
FORWARD = """
import pickle, sys, caffe, numpy as np
net = caffe.Net("model.prototxt", "model.caffemodel", caffe.TEST)
for name, values in pickle.load(sys.stdin.buffer).items():
    net.blobs[name].data[...] = values
net.forward()
pickle.dump({name: y.tolist() for name, y in net.forward().items()}, sys.stdout.buffer)
"""


def in_caffe(model, inputs, folder):
    model.to_caffe(folder / "model.prototxt", verify=False)
    done = subprocess.run(
        [os.environ["CAFFE_PYTHON"], "-c", FORWARD],
        input=pickle.dumps({name: x.tolist() for name, x in inputs.items()}, protocol=4),
        cwd=folder,
        env={**os.environ, "GLOG_minloglevel": "2"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return {name: np.array(values, "f4") for name, values in pickle.loads(done.stdout).items()}


def check(model, inputs, folder):
    outputs = in_caffe(model, inputs, folder)
    assert set(outputs) == set(model.outputs)
    assert_same([outputs[name] for name in model.outputs], model.run(inputs))


@pytest.mark.parametrize("name", GRAPHS)
def test_every_emitter(name, tmp_path):
    check(*sample(GRAPHS[name]), tmp_path)


def test_names_stay_text(tmp_path):
    check(*awkwardly_named(), tmp_path)


@cases(*(f"darknet/{name}" for name in ("act_mish", "act_swish*", "maxpool_*", "reorg", "route_groups", "upsample")))
def test_matches_darknet(case, tmp_path):
    assert_as_recorded(in_caffe(case.load(), case.inputs, tmp_path), case)


@cases("darknet/yolo_two_heads")
def test_decoded_boxes(case, tmp_path):
    check(case.load(head="boxes"), case.inputs, tmp_path)


@cases("caffe/argmax_*", "caffe/embed", "caffe/fork_interp", "caffe/fork_shuffle_channel", "caffe/lstm")
def test_caffe_and_its_forks(case, tmp_path):
    assert_as_recorded(in_caffe(case.load(), case.inputs, tmp_path), case)
