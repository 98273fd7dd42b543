from pathlib import Path

import pytest

import convchain
from convchain import ConvchainError


def test_the_api_prints_nothing_and_reports_progress(workspace, capfd):
    steps = []
    model = convchain.load("shapes.cfg", progress=lambda step, *_: steps.append(step))
    assert model.to_onnx("m.onnx", progress=lambda step, *_: steps.append(step)) == Path("m.onnx")
    convchain.Runner("m.onnx").detect("sample.png")
    assert steps == ["Reading shapes.cfg", "Writing m.onnx", "Verifying"]
    assert capfd.readouterr() == ("", "")


def test_too_few_names_are_refused_and_too_many_reported(workspace):
    Path("shapes.names").write_text("a\nb\n")
    with pytest.raises(ConvchainError, match="2 names for 3 classes"):
        convchain.load("shapes.cfg")
    Path("other.names").write_text("a\nb\nc\nd\n")
    model = convchain.load("shapes.cfg", names="other.names")
    assert model.names == ("a", "b", "c")
    assert "4 names for 3 classes" in str(model.notes[-1])


def test_outputs_cut_the_graph(workspace):
    model = convchain.load("shapes.cfg", outputs=["conv_9", "conv_4"])
    assert [(name, x.shape) for name, x in model.outputs.items()] == [
        ("conv_9", (1, 64, 5, 5)),
        ("conv_4", (1, 32, 20, 20)),
    ]
    assert model.metadata.head is None
