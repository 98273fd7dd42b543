"""The arithmetic and the options of `bench`. A clock of the test's own stands in for the real one."""

import itertools
import json
from types import SimpleNamespace

import pytest

import convchain
from convchain import ConvchainError
from convchain.tools import timing

MACS = 13_260_800


@pytest.fixture(autouse=True)
def every_run_takes_4_ms(monkeypatch):
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=itertools.count(step=0.004).__next__))


def test_latency_throughput_and_flops(shapes_artifact):
    result = convchain.bench(shapes_artifact, seconds=0.1, threads=1)
    assert (result.median_ms, result.samples_per_second) == pytest.approx((4, 250))
    assert result.gflops == pytest.approx(2 * MACS / 0.004 / 1e9)
    assert 10 <= result.runs <= 13


def test_a_dynamic_artifact_is_timed_at_the_size_given(dynamic_shapes_onnx):
    result = convchain.bench(dynamic_shapes_onnx, seconds=0, size="320x160", batch=3)
    assert result.shapes == {"input": (3, 3, 160, 320)}
    assert (result.samples_per_second, result.gflops) == pytest.approx((750, 12 * MACS / 0.004 / 1e9))


def test_layers_lead_back_to_the_source(shapes_artifact):
    layers = convchain.bench(shapes_artifact, seconds=0, layers=True).layers
    for name in ("conv_0", "conv_9", "conv_17"):
        assert sum(layer.ms for layer in layers if name in layer.label) > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"size": 320}, "cannot take 320"), ({"seconds": -1}, "--seconds"), ({"threads": 0}, "--threads")],
)
def test_bad_options_are_explained(shapes_onnx, options, cause):
    with pytest.raises(ConvchainError, match=cause):
        convchain.bench(shapes_onnx, **options)


def test_the_command_compares_two_artifacts(command, shapes_onnx, dynamic_shapes_onnx):
    words = ("bench", shapes_onnx, "--against", dynamic_shapes_onnx, "--seconds", "0", "--layers")
    ending = command(*words)
    assert "runs at 1.00 times the speed" in ending.out
    assert ending.out.split()[:3] == ["kernel", "ms", "share"]
    record = json.loads(command(*words, "--json").out)
    assert (record["speedup"], record["against"]["median_ms"]) == pytest.approx((1, 4))
