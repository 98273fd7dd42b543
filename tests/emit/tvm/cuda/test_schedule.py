"""Small steps share launches, but no block reads what another block of its launch writes."""

import pytest

import convchain
from convchain.emit.tvm.cuda.prepare import planned, prepared
from convchain.ir import constant, ops
from convchain.ir.dims import symbol
from convchain.ir.window import Window
from tests.emit.tvm.cuda.harness import Built
from tests.emit.tvm.cuda.variants import convolution
from tests.properties import random_graphs
from tests.support import IS_LONG, TWO_HEADS, graph_of, placeholder

SHAPE = (2, 20, 20, 6)
# Ways to read a tensor, and how many of its leading axes each leaves in place.
READERS = {
    "the same place": (lambda y: y, 4),
    "reversed": (lambda y: ops.Slice(2, 19, 20, -1)(y), 2),
    "shifted": (lambda y: ops.Slice(1, 1, 19)(y), 1),
    "transposed": (lambda y: ops.Transpose((0, 2, 1, 3))(y), 1),
    "reshaped": (lambda y: ops.Reshape((2, 20, 120))(y), 2),
    "rotated": (lambda y: ops.Concat(2)(ops.Slice(2, 5, 15)(y), ops.Slice(2, 0, 5)(y)), 2),
    "stretched": (lambda y: ops.Expand((2, 20, 3, 120))(ops.Reshape((2, 20, 1, 120))(y)), 2),
    "across pictures": (lambda y: ops.Slice(0, 1, 2, -1)(y), 0),
    "gathered": (lambda y: ops.Gather(2)(y, constant(list(range(20))[::-1], "int64")), 2),
    "reduced": (lambda y: ops.ReduceMax((3,))(y), 3),
    "sorted": (lambda y: ops.Cast("float32")(ops.TopK(3, 5)(y)), 3),
}


def written_and_read(x, read):
    y = ops.Abs()(x)
    return [y, read(y) * 2]


@pytest.mark.parametrize("reader", READERS)
def test_a_chain_has_only_the_axes_that_its_steps_leave_in_place(reader):
    x, (read, axes) = placeholder(*SHAPE), READERS[reader]
    (bundle,) = planned(prepared(graph_of([x], written_and_read(x, read))), {}).steps
    assert [chain.axes for chain in bundle.chains] == [axes]


def test_a_row_too_long_for_one_block_takes_another_launch():
    x = placeholder(1, 300, 300, 1)
    assert len(planned(prepared(graph_of([x], written_and_read(x, READERS["transposed"][0]))), {}).steps) == 2


def test_chains_and_lone_steps_in_one_launch(emulator, tmp_path):
    x, wide = placeholder(*SHAPE), placeholder(symbol("n"), 300, name="wide")
    outputs = [y for number, (read, _) in enumerate(READERS.values()) for y in written_and_read(x + number, read)]
    outputs += [ops.ReduceMax((1,))(wide), ops.Softmax(1)(ops.Slice(1, 0, 21)(wide))]
    built = Built(graph_of([x, wide], outputs), 90, sizes={"n": 3})
    assert len(built.labels) == 1
    built.check(emulator, tmp_path, [built.sample(0), built.sample(1, {"n": 70})])


def test_a_gather_never_follows_an_index_that_another_thread_has_yet_to_write(emulator, tmp_path):
    """Tuned for many rows, a thread takes several. Past the last row it loads that one again."""
    x, table = placeholder(symbol("n"), 1), placeholder(5, 1, name="table")
    picked = ops.GatherElements(0)(table, ops.Cast("int64")(ops.Clip(0, 4)(x * 3)))
    built = Built(graph_of([x, table], [picked]), 90, sizes={"n": 1_000_000})
    assert built.labels[-1].endswith("and 1 more")
    built.check(emulator, tmp_path, [built.sample(0, {"n": 100})])


@pytest.mark.parametrize("seed", range(200) if IS_LONG else [35])
def test_random_graphs(emulator, tmp_path, seed):
    """That of the short run has a chain of a dynamic size, whose bounds overflow if TVM works them out."""
    example = random_graphs.example(seed)
    graph, sizes = example.simplified.graph, example.raw.metadata.default_sizes
    built = Built(graph, (90, 87, 75, 80)[seed % 4], sizes={name: sizes[name] for name in graph.symbols})
    built.check(emulator, tmp_path, example.inputs)


def test_steps_wait_until_a_convolution_needs_them():
    x = placeholder(1, 8, 5, 5)
    first = convolution(x, 8, Window.square(1))
    second = convolution(ops.Exp()(first), 8, Window.square(1))
    steps = planned(prepared(graph_of([x], [ops.Abs()(first), ops.Abs()(second), ops.Sqrt()(second)])), {}).steps
    assert [step.label.split()[0] for step in steps] == ["Copy", "Conv", "Exp", "Conv", "Sqrt"]
    assert steps[-1].label.endswith("and 2 more")


def test_a_layers_result_is_shown_straight_after_the_last_launch_that_writes_it():
    plan = planned(prepared(convchain.load(TWO_HEADS, random_weights=True, head="nms").graph), {})
    members = [[s for chain in getattr(step, "chains", ()) for s in chain.steps] or [step] for step in plan.steps]
    last_written = {step.out.buffer: done for done, steps in enumerate(members, start=1) for step in steps}
    shown = [(done, view) for done, results in plan.layer_results.items() for name, view in results if name == "head"]
    assert len(shown) == 3  # boxes, scores and detections
    assert all(done == last_written[view.buffer] for done, view in shown)
