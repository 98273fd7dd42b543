"""What planning saves: passes over memory, and memory itself."""

import itertools
import random

from convchain.emit.tvm.planning.memory import Arena
from convchain.emit.tvm.planning.plan import plan
from convchain.emit.tvm.planning.views import Buffer
from convchain.emit.tvm.program import in_kernel_ops
from convchain.ir import Window, ops
from convchain.ir.build import concat, narrow
from convchain.ir.dims import substitute, symbol
from tests.support import graph_of, normal, placeholder


def conv(x, filters):
    return ops.Conv(normal(filters, x.shape[1], 1, 1), normal(filters), Window.square(1))(x)


def kernels(x, y):
    """The main op of each step but the last, which writes the output in the order that users get."""
    steps = plan(in_kernel_ops(graph_of([x], [y])), pitch=lambda channels: channels).steps
    return [type(step.op).__name__ if step.op else "Copy" for step in steps[:-1]]


def test_activations_and_residuals_join_their_convolution():
    x = placeholder(1, 3, 9, 9)
    a = ops.Mish()(conv(x, 8))
    assert kernels(x, conv(ops.LeakyRelu(0.1)(conv(a, 8)) + a, 8)) == ["Conv"] * 3


def fused_steps(x, *outputs):
    """For a target that has a kernel for every chain of window ops."""
    steps = plan(graph_of([x], outputs), pitch=lambda channels: channels, has_kernel=lambda *_: True).steps
    return [step for step in steps if step.op]


def test_an_inverted_residual_can_be_one_step():
    x = placeholder(1, 4, 9, 9)
    expanded = ops.Clip(0, 6)(conv(x, 24))
    filtered = ops.Conv(normal(24, 1, 3, 3), normal(24), Window.square(3, pad=1), groups=24)(expanded) * 0.5
    (step,) = fused_steps(x, conv(filtered, 4) + x)
    assert [stage.root for stage in step.group.stages[:2]] == [expanded, filtered]
    assert step.label == "Conv+Conv+Conv [1, 4, 9, 9]"
    assert step.op is expanded.inputs[0].op
    assert step.main_inputs == step.operands  # both are x


def test_a_producer_stays_apart_if_its_result_or_an_operand_is_in_memory():
    x = placeholder(1, 4, 9, 9)
    a = conv(x, 4)
    for outputs in ([conv(a, 4) + a], [conv(a, 4), a], [conv(a + x, 4)]):
        assert [step.group.name for step in fused_steps(x, *outputs)] == ["Conv", "Conv"]


def test_concatenations_and_slices_copy_nothing():
    x = placeholder(symbol("batch"), 3, symbol("height"), 9)
    a = conv(x, 16)
    b = conv(narrow(a, 1, 8, 8), 8)
    assert kernels(x, conv(concat([a, concat([conv(b, 8), b], 1)], 1), 8)) == ["Conv"] * 4


def test_an_upsample_is_written_into_its_concatenation():
    x = placeholder(1, 3, 8, 8)
    a = conv(x, 8)
    small = ops.AvgPool(Window.square(2, stride=2))(a)
    assert kernels(x, conv(concat([ops.Upsample((2, 2))(small), a], 1), 8)) == ["Conv", "AvgPool", "Copy", "Conv"]


def test_buffers_in_use_together_never_overlap_at_any_size():
    rng = random.Random(0)
    buffers = [Buffer("float32", rng.choice([symbol("n"), 50]) * rng.randint(1, 99)) for _ in range(60)]
    uses = [{buffer, *rng.sample(buffers[max(step - 4, 0) : step + 1], 1)} for step, buffer in enumerate(buffers)]
    last = {buffer: step for step, used in enumerate(uses) for buffer in used}
    arena = Arena(uses, {"n": 50})
    for sizes in ({"n": 1}, {"n": 50}, {"n": 999}):
        offsets, total = arena.offsets(sizes)
        ends = {buffer: offsets[buffer] + 4 * substitute(buffer.size, sizes) for buffer in buffers}
        assert max(ends.values()) <= total < sum(ends[buffer] - offsets[buffer] for buffer in buffers) / 3
        for (_, early), (step, late) in itertools.combinations(enumerate(buffers), 2):
            assert last[early] < step or ends[early] <= offsets[late] or ends[late] <= offsets[early]
