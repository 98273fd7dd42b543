"""Importing a module, or collecting the tests, leaves the process's settings as they were."""

import subprocess
import sys

from tests.support import ROOT

# The libraries come first, since what they set is not ours to answer for.
CHECK = """
import importlib, locale, logging, os, pkgutil, signal, sys, tempfile, threading, warnings
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnx, onnxruntime, PIL.Image, PIL.ImageFile, pytest, rich.console, tvm.relax, tvm.s_tir.dlight, typer
import tvm.backend.cuda.op, tvm.support.nvcc, tvm_ffi
from tvm.tirx.compilation_pipeline import PIPELINE_MAP

def settings():
    names = tvm_ffi.registry.list_global_func_names()
    return {
        "environment": dict(os.environ),
        "folders": (os.getcwd(), tempfile.gettempdir()),
        "recursion limit": sys.getrecursionlimit(),
        "hooks": (sys.excepthook, threading.excepthook, [*map(signal.getsignal, signal.valid_signals())]),
        "locale": locale.setlocale(locale.LC_ALL),
        "logging": (logging.root.level, [*logging.root.handlers]),
        "warnings": [*warnings.filters],
        "NumPy": (numpy.geterr(), numpy.get_printoptions()),
        "Pillow": (PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES),
        "TVM's pipelines": dict(PIPELINE_MAP),
        "TVM's functions": {name: tvm_ffi.get_global_func(name) for name in names},
    }

def check(action):
    changed = [name for name, value in settings().items() if value != before[name]]
    assert not changed, f"{action} changed {changed}"

before = settings()
import convchain
for module in pkgutil.walk_packages(convchain.__path__, "convchain."):
    if module.name != "convchain.__main__":
        importlib.import_module(module.name)
check("importing")
assert pytest.main(["--collect-only", "-qq", "-p", "no:cacheprovider"]) == 0
check("collecting")
"""


def test_importing_and_collecting_change_no_setting():
    process = subprocess.run([sys.executable, "-c", CHECK], cwd=ROOT, capture_output=True, text=True, check=False)
    assert not process.returncode, process.stdout[-2000:] + process.stderr
