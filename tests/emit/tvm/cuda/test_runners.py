"""Runners and commands on GPUs."""

import os
import subprocess
import sys

import pytest

from convchain import ConvchainError, Runner
from convchain.runtime.runner import read_metadata
from tests.emit.tvm.cuda.real_gpu import only_emulated
from tests.support import ROOT, write_classifier

# As much of PyTorch as importing TVM touches. Like the real one, it starts CUDA to see whether there is a GPU.
PYTORCH = """
import ctypes

class cuda:
    def is_available():
        ctypes.CDLL("libcudart.so.13").cudaGetDeviceCount(ctypes.byref(ctypes.c_int()))

def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (), {})
"""


@pytest.fixture
def python(emulator, tmp_path):
    path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))

    def run(archs, *arguments, **variables):
        settings = {"EMULATOR_FLAGS": "-O0", "EMULATOR_LOG": "log", "MALLOC_PERTURB_": "165", "PYTHONPATH": path}
        environment = emulator.environment(archs, sanitized=False) | settings | variables
        command = [sys.executable, "-m", *arguments]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(
    ("checks", "archs"),
    [
        ("threads", "86"),
        ("lifetimes candidates heads layers", "86"),
        ("steady_calls photos", "90"),
        pytest.param("two_gpus", "86,90", marks=only_emulated),
        pytest.param("later_gpu", "90,130", marks=only_emulated),
    ],
)
def test_runner(python, checks, archs):
    """Checks share a process where they can, since importing TVM takes longer than most of them."""
    process = python(archs, "tests.emit.tvm.cuda.runner_checks", *checks.split())
    assert not process.returncode and not process.stderr, process.stderr


@only_emulated
def test_a_command_converts_for_the_chosen_gpu_and_verifies_there(python, tmp_path):
    (tmp_path / "torch.py").write_text(PYTORCH)
    command = ["convchain", "darknet", write_classifier(tmp_path), "--target", "cuda", "-o", "m.so", "--device"]
    process = python("75,80,86", *command, "1", CUDA_VISIBLE_DEVICES="0,2")
    assert "Verified" in process.stdout + process.stderr
    assert read_metadata(tmp_path / "m.so").target["arch"] == "sm_86"

    process = python("86", "convchain", "bench", "m.so", "--device", "1")
    assert process.returncode and "Cannot use GPU 1" in process.stderr


def test_zoo_runs_on_the_gpu_beside_pytorch(python, tmp_path):
    (tmp_path / "torch.py").write_text(PYTORCH)
    case = ROOT / "tests/released/0.1.0/sources/yolo"
    process = python("86", "convchain", "zoo", case, "--to", "tvm", "--target", "cuda")
    assert not process.returncode, process.stdout + process.stderr


@pytest.mark.parametrize(
    "words",
    [
        "darknet net.cfg",
        "darknet net.cfg --to tvm",
        "caffe net.prototxt --to tvm --target opencl",
        "zoo . --to tvm --target llvm",
        "run ARTIFACT dog.jpg",
        "bench ARTIFACT",
        "verify net.cfg --against ARTIFACT",
        "eval net.cfg ARTIFACT --data photos",
    ],
)
def test_a_command_that_uses_no_nvidia_gpu_refuses_a_device(command, shapes_artifact, monkeypatch, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    ending = command(*(shapes_artifact if word == "ARTIFACT" else word for word in words.split()), "--device", 0)
    assert ending.code and "--device applies only to --target cuda" in ending.err


@pytest.mark.parametrize(("device", "words"), [(0, "runs on the CPU"), (-1, "counted from 0"), ("cuda:0", "number")])
def test_a_device_that_cannot_be_meant_is_refused(shapes_artifact, device, words):
    with pytest.raises(ConvchainError, match=words):
        Runner(shapes_artifact, device=device)
