"""Relay text, read back for verification."""

import pytest

from convchain.ir import reference
from convchain.verification import relay_reader
from tests.emit.samples import TEXT_SAMPLES, assert_same, sample


def run_text(path, inputs):
    graph, _ = relay_reader.read(path)
    return list(reference.run(graph, inputs).values())


@pytest.mark.parametrize("name", TEXT_SAMPLES)
def test_the_text_computes_what_the_model_does(name, tmp_path):
    model, inputs = sample(TEXT_SAMPLES[name])
    assert_same(run_text(model.to_relay(tmp_path / "m.relay", verify=False), inputs), model.run(inputs))


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [("windows_2d", "padding=[0, 1, 2, 0]", "padding=[2, 1, 0, 0]"), ("unary", "alpha=0.1f", "alpha=0.2f")],
)
def test_a_fault_in_the_text_shows(name, right, wrong, tmp_path):
    model, inputs = sample(TEXT_SAMPLES[name])
    path = model.to_relay(tmp_path / "m.relay", verify=False)
    path.write_text(path.read_text().replace(right, wrong))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_same(run_text(path, inputs), model.run(inputs))
