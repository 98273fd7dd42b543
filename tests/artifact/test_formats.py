"""Follows the manual's recipe for a format: with its one record, every tool takes the format."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import onnx
import pytest

import convchain
from convchain import ConvchainError
from convchain.artifact.formats import FORMATS
from convchain.options import Option
from convchain.zoo import checking
from convchain.zoo.cases import Case
from tests.faults import altered
from tests.support import ROOT, SHAPES, contents


@pytest.fixture(autouse=True)
def recipe(workspace, monkeypatch):
    """The manual's code, as a module."""
    manual = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    module = ModuleType("recipe")
    monkeypatch.setitem(sys.modules, "recipe", module)
    exec(re.search(r"## Add a format.*?```python\n(.*?)```", manual, re.DOTALL)[1], vars(module))
    yield module
    del FORMATS["text"]


def test_the_command_writes_and_verifies_it(command):
    ending = command("darknet", "shapes.cfg", "--to", "text")
    assert ending.out.startswith("Wrote shapes.textproto")
    assert 'op_type: "Conv"' in Path("shapes.textproto").read_text()
    assert "Verified" in ending.out
    assert "Verified" in command("verify", "shapes.cfg", "--against", "shapes.textproto").out


def test_a_fault_in_its_emitter_is_stopped(shapes, recipe, workspace):
    write, before = recipe.write, contents(workspace)
    recipe.write = lambda _, *rest: write(altered(shapes, "conv_4").graph, *rest)
    with pytest.raises(ConvchainError, match="Verification failed"):
        shapes.save("m.textproto")
    assert contents(workspace) == before


def test_zoo_checks_it(tmp_path):
    assert checking.check(Case(SHAPES), "text", {}, tmp_path).status == "right"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--size dynamic", "--to text needs fixed shapes"),
        ("--opset 13", "--opset applies only with --to onnx"),
        ("--precision fp16", "--precision fp16 applies only with --to onnx or --to tvm"),
        ("-o m.onnx", "must end in .textproto"),
    ],
)
def test_refusals_follow_from_the_record(command, words, cause):
    assert cause in command("darknet", "shapes.cfg", "--to", "text", *words.split()).err


def test_its_options_reach_its_emitter_and_no_other(shapes, recipe):
    def write(graph, metadata, path, remark):
        recipe.write_binary(graph, metadata, path)
        model = onnx.load(path, "protobuf")
        model.doc_string = remark
        onnx.save(model, path, "textproto")

    recipe.write = write
    FORMATS["text"] = replace(FORMATS["text"], options={"remark": Option("Output", "Any text.", default="none")})
    for given, want in (({}, "none"), ({"remark": "hello"}, "hello")):
        assert onnx.load(shapes.save("m.textproto", verify=False, **given).path).doc_string == want
    with pytest.raises(ConvchainError, match="--remark applies only with --to text"):
        shapes.save("m.onnx", remark="hello")
    with pytest.raises(ConvchainError, match="Did you mean remark"):
        shapes.save("m.textproto", remarks="hello")


def test_inspect_takes_it_once_it_is_described(shapes, recipe):
    recipe.describe = lambda path: recipe.read(path).metadata
    FORMATS["text"] = replace(FORMATS["text"], describe="recipe:describe")
    assert convchain.inspect(shapes.save("m.textproto", verify=False).path).metadata == shapes.metadata
