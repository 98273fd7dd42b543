"""The choice of methods."""

from dataclasses import replace

import numpy as np

from convchain.emit.tvm.cpu import costs
from convchain.emit.tvm.cpu.winograd import Winograd
from convchain.emit.tvm.cpu.work import Problem
from convchain.ir import Window, ops
from convchain.ir.layers import before_thresholds
from tests.emit.tvm.cpu.support import MACHINES, each_machine
from tests.support import MODELS, Case


def layer(size, channels, exact=False):
    return Problem(Window.square(3, pad=1), 1, channels, channels, 1, (size, size), (1, 1), size, True, exact)


@each_machine
def test_winograd_is_chosen_unless_a_step_follows(machine):
    fast, exact = costs.choose([layer(40, 64), layer(40, 64, exact=True)], machine, budget=10**9)
    assert isinstance(fast.method, Winograd)
    assert not isinstance(exact.method, Winograd)


def test_layers_before_a_binary_one_count_as_ahead_of_a_step():
    binary, plain = (Case(next(MODELS.glob(f"darknet/{name}*"))).load().graph for name in ("*xnor", "yolo_two_heads"))
    assert any(isinstance(node.op, ops.Conv) for node in before_thresholds(binary))
    assert not before_thresholds(plain)


def test_transformed_weights_keep_within_their_budget():
    problems = [layer(160, 32), layer(80, 64), layer(40, 128), layer(40, 128)]
    cycles = []
    for budget in (0, 100_000, 1_000_000, 10**9):
        choices = costs.choose(problems, MACHINES["avx512"], budget)
        assert sum(choice.extra_weights for choice in choices) <= budget
        cycles.append(sum(choice.cycles for choice in choices))
    assert (np.diff(cycles) <= 0).all()
    assert cycles[-1] < cycles[0]


def test_the_search_skips_nothing_better():
    problem, machine = layer(19, 48), replace(MACHINES["avx2"], cores=2)
    best = min(costs.cycles(problem, method, machine) for method in costs.methods(problem, machine))
    assert costs.best_choices(problem, machine)[-1].cycles <= best * 1.05
