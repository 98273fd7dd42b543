"""Artifacts of the shapes detector, made once, and the command run in this process."""

import shutil
import sys
from dataclasses import dataclass

import pytest

import convchain
from convchain import cli
from convchain.system import onnx_runtime  # noqa: F401  (imported before any test does so, with its telemetry off)
from convchain.terminal import display
from tests.support import SHAPES


@pytest.fixture(scope="session")
def shapes():
    return convchain.load(SHAPES / "shapes.cfg")


@pytest.fixture(scope="session")
def shapes_onnx(shapes, tmp_path_factory):
    return shapes.to_onnx(tmp_path_factory.mktemp("shapes") / "shapes.onnx")


@pytest.fixture(scope="session")
def shapes_so(shapes, tmp_path_factory):
    """In a folder whose name would break an unquoted command for the linker."""
    return shapes.to_tvm(tmp_path_factory.mktemp('a folder\'s "name"') / "shapes.so")


@pytest.fixture(scope="session", params=["onnx", "so"])
def shapes_artifact(request):
    return request.getfixturevalue(f"shapes_{request.param}")


@pytest.fixture(scope="session")
def dynamic_shapes_onnx(tmp_path_factory):
    model = convchain.load(SHAPES / "shapes.cfg", size="dynamic", batch="dynamic")
    return model.to_onnx(tmp_path_factory.mktemp("shapes") / "dynamic.onnx")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The current folder, with a copy of the shapes detector and its sample picture."""
    for name in ("shapes.cfg", "shapes.weights", "shapes.names", "sample.png"):
        shutil.copy(SHAPES / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@dataclass(frozen=True)
class Ending:
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `convchain` with the given words."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["convchain", *map(str, words)])
        monkeypatch.setattr(display, "_quiet", False)
        monkeypatch.delenv("COLUMNS", raising=False)
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return Ending(ending.value.code, *capsys.readouterr())

    return run
