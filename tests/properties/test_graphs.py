"""Random graphs give the same numbers by every route. CONVCHAIN_LONG=1 tries 2,000 of them."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import pytest

import convchain
from convchain.emit.caffe.lowering import lowered
from convchain.ir import Graph, ops
from convchain.ir.rewrites import decompose
from tests.importers.onnx.files import run_unchecked
from tests.properties import random_graphs
from tests.support import IS_LONG, assert_close, opened

OPSETS = [11, 12, 13, 16, 18, 19, 20, 21]
DECOMPOSED = (
    *(ops.Resampling, ops.Mish, ops.PRelu, ops.Elu, ops.Softmax, ops.Lrn, ops.AvgPool, ops.BlockShuffle),
    *(ops.Upsample, ops.Pad, ops.Dense, ops.MatMul, ops.ConvTranspose),
)
example = lru_cache(100)(random_graphs.example)


def seeds(quick):
    return pytest.mark.parametrize("seed", range(2000 if IS_LONG else quick))


def check(runner, seed, names=None, route="reference"):
    for inputs in example(seed).inputs:
        got, want = runner.run(inputs), example(seed).raw.run(inputs)
        assert list(got) == (names or list(want))
        for name, array in got.items():
            assert_close(array, want[name])
    for inputs in example(seed).refused:
        with pytest.raises((convchain.ConvchainError, RuntimeError)):
            runner.run(inputs) if route == "reference" else run_unchecked(runner, inputs)


@seeds(quick=60)
def test_rewrites(seed):
    model = example(seed).simplified
    check(model, seed)
    check(replace(model, graph=decompose(model.graph, lambda node: isinstance(node.op, DECOMPOSED))), seed)


@seeds(quick=60)
def test_onnxruntime_and_importing_again(seed, tmp_path):
    model = example(seed).simplified
    path = model.to_onnx(tmp_path / "model.onnx", opset=OPSETS[seed % len(OPSETS)], verify=False)
    check(convchain.Runner(path, threads=1), seed, route="onnx")
    if not any(isinstance(node.op, ops.Nms) and node.op.distance_power for node in model.graph.nodes):
        check(convchain.load(path), seed)


# Compiling is slow, so the short run takes few graphs. The last four are dynamic.
@pytest.mark.parametrize("seed", range(2000) if IS_LONG else [0, 1, 2, 3, 4, 5, 18, 19])
def test_tvm(seed, tmp_path):
    check(opened(example(seed).simplified, "tvm", tmp_path, verify=False), seed, route="tvm")


@seeds(quick=60)
def test_caffe_round_trip(seed, tmp_path):
    model, outputs = example(seed).simplified, {}
    for name, node in model.graph.outputs.items() if not model.graph.symbols else ():
        with suppress(convchain.ConvchainError):
            lowered(Graph(model.graph.inputs, {name: node}))
            outputs[name] = node
    if not outputs:
        with pytest.raises(convchain.ConvchainError, match=r"needs fixed shapes|no exact way|infinity"):
            model.to_caffe(tmp_path / "model.prototxt")
        return
    graph = Graph(model.graph.inputs, outputs)
    model = replace(model, graph=graph, metadata=model.metadata.describing(graph))
    check(convchain.load(model.to_caffe(tmp_path / "model.prototxt", verify=False)), seed, list(outputs))
