"""What int8 would save in each layer, by the cost model. Calibration weighs that against the error."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from convchain.artifact.quantization import Patch
from convchain.emit.tvm.cpu import costs
from convchain.emit.tvm.cpu.dispatch import problem_of
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.prepare import in_cpu_ops, planned, prepared
from convchain.emit.tvm.cpu.work import Problem
from convchain.ir import Graph, Node, ops
from convchain.ir.dims import volume


@dataclass(frozen=True)
class Gain:
    patch: Patch
    cycles: float  # saved, against the fastest way without int8


def int8_gains(graph: Graph, layers: list[Node], sizes: Mapping[str, int], machine: Machine) -> dict[Node, list[Gain]]:
    """For those of the `layers` that gain. Each further entry has larger patches, and so more error, but is faster."""
    steps = defaultdict(list)
    for step in planned(prepared(in_cpu_ops(graph), machine), machine, sizes).steps:
        if step.group.first and (problem := problem_of(step, sizes, exact=False)):
            steps[step.group.first.origin.layer].append((step.group.first, problem))
    found = {}
    for layer in layers:
        match steps[layer.origin.layer]:
            case [(lowered, problem)] if _is_unchanged(layer, lowered) and (gains := _gains(problem, machine)):
                found[layer] = gains
    return found


def _is_unchanged(layer: Node, lowered: Node) -> bool:
    """A rewrite such as the merging of groups makes other rows and columns, which round otherwise."""
    assert isinstance(layer.op, ops.Linear) and isinstance(lowered.op, ops.Linear)
    same_input = volume(layer.inputs[0].shape) == volume(lowered.inputs[0].shape)
    is_dilated = isinstance(layer.op, ops.Conv) and max(layer.op.window.dilations) > 1  # it may now be a batch
    return same_input and not is_dilated and np.array_equal(layer.op.weight.ravel(), lowered.op.weight.ravel())


def _gains(problem: Problem, machine: Machine) -> list[Gain]:
    without = costs.best_choices(problem, machine)[-1].cycles
    fastest: dict[int, Gain] = {}  # by the longer side of a patch
    for patch in costs.int8_patches(problem, machine):
        side = max(patch)
        for choice in costs.best_choices(replace(problem, int8_patch=patch), machine)[-1:]:
            if side not in fastest or without - choice.cycles > fastest[side].cycles:
                fastest[side] = Gain(patch, without - choice.cycles)
    gains: list[Gain] = []
    for _, gain in sorted(fastest.items()):
        if gain.cycles > (gains[-1].cycles if gains else 0):
            gains.append(gain)
    return gains
