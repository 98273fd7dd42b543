"""An op that no emitter knows reaches every target through its decomposition, or is refused."""

from dataclasses import dataclass

import numpy as np
import pytest

from convchain import ConvchainError
from convchain.ir import Origin, Window, at, ops
from convchain.ir.rewrites import decompose
from convchain.ir.rewrites.decompose import decomposed, spelled_out
from convchain.verification.reading_back import read_back
from tests.emit.samples import assert_same
from tests.support import graph_of, model_of, normal, placeholder

X = placeholder(1, 2, 4, 6)
FILES = {"onnx": "model.onnx", "caffe": "model.prototxt", "relay": "model.relay", "tvm": "model.so"}
TARGETS = [*FILES, "relax"]


# The classes are made within the tests, so that no other test finds them registered.
def hard_shrink():
    """Its decomposition has a condition, which Caffe lacks, and another op that needs decomposing."""

    @dataclass(frozen=True)
    class HardShrinkMish(ops.Elementwise):
        limit: float

        def evaluate(self, x):
            return np.where(np.abs(x) > self.limit, ops.Mish().evaluate(x), 0)

    return HardShrinkMish(0.5), lambda op, x: ops.Where()(ops.Greater()(ops.Abs()(x), op.limit), ops.Mish()(x), 0)


def min_pool():
    class MinPool(ops.Pool):
        def evaluate(self, x):
            return -ops.MaxPool(self.window).evaluate(-x)

    return MinPool(Window.square(2, 2)), lambda op, x: ops.MaxPool(op.window)(x * -1) * -1


def reduce_range():
    class ReduceRange(ops.Reduce):
        def evaluate(self, x):
            return np.ptp(x, self.axes, keepdims=True)

    return ReduceRange((2, 3)), lambda op, x: ops.ReduceMax(op.axes)(x) + ops.ReduceMax(op.axes)(x * -1)


# A new member of a family must not be taken for one of the known members.
CASES = [(make, to) for make in (hard_shrink, min_pool, reduce_range) for to in TARGETS]


def run_in(to, model, x, folder):
    if to == "relax":
        import tvm

        machine = tvm.relax.VirtualMachine(tvm.compile(model.to_relax(), "llvm"), tvm.cpu())
        return [machine["main"](tvm.runtime.tensor(x)).numpy()]
    return list(read_back(model.save(folder / FILES[to], verify=False).path).run({"x": x}).values())


@pytest.mark.parametrize(("make", "to"), CASES)
def test_its_decomposition_is_the_default(make, to, tmp_path):
    op, decomposition = make()
    decomposed.register(type(op), decomposition)
    x = normal(*X.shape)
    assert_same(run_in(to, model_of([X], [op(X)]), x, tmp_path), {"y0": op.evaluate(x)})


@pytest.mark.parametrize(("make", "to"), CASES)
def test_without_a_decomposition_it_is_refused(make, to, tmp_path):
    op, _ = make()
    with at(Origin("new_1", "net.cfg", 7)):
        model = model_of([X], [op(X)])
    with pytest.raises(
        ConvchainError, match=rf"(?s)^net.cfg, line 7, layer new_1: .* {type(op).__name__}\b.*--outputs"
    ):
        run_in(to, model, normal(*X.shape), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_first_manuals_name_still_registers_a_decomposition():
    op, decomposition = min_pool()
    spelled_out.register(type(op), decomposition)
    graph = decompose(graph_of([X], [op(X)]), lacks=lambda node: node.op is op)
    assert [type(node.op) for node in graph.nodes if node.inputs] == [ops.Mul, ops.MaxPool, ops.Mul]
