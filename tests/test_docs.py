"""The manual's examples run, and its tables agree with the code."""

import json
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer
from PIL import Image

import convchain
from convchain.artifact import caffe_schema
from convchain.cli import app
from convchain.importers import files
from convchain.importers.caffe.prototxt import MAX_NESTING
from convchain.importers.darknet.cfg import MAX_COUNT
from convchain.importers.mean import MAX_MEAN_BYTES
from convchain.importers.names import MAX_LABEL
from convchain.importers.onnx.call import OPERATORS
from convchain.importers.onnx.file import MAX_MODEL_BYTES
from convchain.importers.onnx.operators.nms import FUSED
from convchain.ir.detection import MAX_NMS_CANDIDATES
from convchain.ir.graph import MAX_TENSOR_ELEMENTS
from convchain.options import MAX_DETECTIONS
from tests.doc_tables import TABLES, with_current_tables
from tests.support import MODELS, ROOT

WITH_EXAMPLES = ["api", "architecture", "c", "commands", "deploying", "evaluation", "verification", "zoo"]


def text_of(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["../README", *WITH_EXAMPLES])
def test_examples(page, command, tmp_path, monkeypatch):
    """The `sh` blocks but for what installs or tests, and then the `python` blocks as one script."""
    monkeypatch.chdir(tmp_path)
    Path("models").symlink_to(MODELS)
    steps = [step.strip() for block in blocks(text_of(page), "sh") for step in re.split("&&|\n", block.strip())]
    script = [block for block in blocks(text_of(page), "python") if "cv2" not in block or find_spec("cv2")]
    assert steps or script
    for step in steps:
        if step.startswith("convchain "):
            ending = command(*shlex.split(step)[1:])
            assert ending.code == 0, f"{step}\n{ending.err}"
        elif not re.search(r"venv|pip", step):
            subprocess.run(step, shell=True, check=True)
    for program in blocks(text_of(page), "c"):
        Path("main.c").write_text(program, encoding="utf-8")
        subprocess.run("cc -Wall -Werror main.c ./shapes.so && ./a.out", shell=True, check=True)
    if script:
        Path("page.py").write_text("\n".join(script), encoding="utf-8")
        subprocess.run([sys.executable, "page.py"], check=True)


def test_every_option_is_in_the_manual():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for item in commands for option in item.params for flag in (*option.opts, *option.secondary_opts)}
    assert "--max-det" in flags
    assert [flag for flag in flags if flag.startswith("-") and f"`{flag}`" not in text_of("commands")] == []


def test_every_metadata_key_is_in_the_manual(shapes):
    assert [key for key in json.loads(shapes.metadata.to_json()) if f"`{key}`" not in text_of("artifacts")] == []


@pytest.mark.parametrize("page", TABLES, ids=lambda page: page.stem)
def test_the_tables_of_layers_are_current(page):
    assert page.read_text(encoding="utf-8") == with_current_tables(page), "run: python -m tests.doc_tables"


def test_the_manual_lists_exactly_our_onnx_operators():
    rows = text_of("onnx").split("| Family | Operators |\n|---|---|\n")[1].split("\n\n")[0].splitlines()
    assert {name for row in rows for name in row.split("|")[2].strip().split(", ")} == set(OPERATORS) - {FUSED}


def test_the_stated_limits_are_the_real_ones():
    stated = re.findall(r"\| ([\d,]+) ?(\w*) \|$", text_of("limits"), re.MULTILINE)
    assert [int(number.replace(",", "")) << {"": 0, "MiB": 20, "GiB": 30}[unit] for number, unit in stated] == [
        files.MAX_TEXT_BYTES,
        files.MAX_LAYERS,
        MAX_NESTING,
        MAX_COUNT,
        files.MAX_WEIGHT_BYTES,
        MAX_MODEL_BYTES,
        caffe_schema.MAX_CAFFEMODEL_BYTES + 1,
        MAX_TENSOR_ELEMENTS,
        MAX_DETECTIONS,
        2 * Image.MAX_IMAGE_PIXELS,
        MAX_MEAN_BYTES,
        MAX_LABEL,
    ]
    assert f"best {MAX_NMS_CANDIDATES:,} pairs" in text_of("limits")


def test_every_public_name_has_a_docstring():
    undocumented = [name for name in convchain.__all__ if (getattr(convchain, name).__doc__ or name).startswith(name)]
    assert undocumented == []
