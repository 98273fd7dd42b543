"""Chooses which layers of a CPU module run in int8, and on how large patches, by the error for the time saved."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from convchain.artifact.quantization import Patch, Quantization
from convchain.emit.tvm.cpu.dot_products import DotProduct
from convchain.emit.tvm.cpu.int8_gains import Gain, int8_gains
from convchain.emit.tvm.cpu.machine import Machine
from convchain.ir import Graph, Node, ops
from convchain.ir.dims import ceil_div
from convchain.ir.layers import layer_results
from convchain.ir.signature import Arrays
from convchain.quantization.choice import Choice, Workload
from convchain.quantization.layers import candidates, up_to_last_layers
from convchain.quantization.sensitivity import backpropagated, effect
from convchain.quantization.winograd import Int8Winograd
from convchain.system.progress import Progress

_MEASURED_FILTERS = 128  # of a wider layer, these stand for all


@dataclass(frozen=True)
class _Way:
    """One way to run a layer."""

    patch: Patch | None = None  # None: not in int8
    cycles_saved: float = 0
    error: float = 0


def choose(
    graph: Graph,
    batches: Sequence[Arrays],
    min_snr: float,
    machine: Machine,
    typical_sizes: Mapping[str, int],
    progress: Progress,
) -> Choice:
    """The fastest mix that leaves the last layers `min_snr` dB. `typical_sizes` decide which layers are fused."""
    workload, dot = Workload(graph, batches), machine.byte_dot
    progress("Estimating what int8 saves each layer", 0, 0)
    gains = int8_gains(graph, _checkable(graph), typical_sizes, machine)
    ways = _measured(up_to_last_layers(graph), gains, dot, workload.measured, progress) if dot and gains else {}
    chosen = _within(ways, 10 ** (-min_snr / 10))
    patches = {node.origin.layer: way.patch for node, way in chosen.items() if way.patch}
    quantization = Quantization(tuple(patches), {}, patches, dot.feature if dot else "")
    return workload.choice(quantization, [node for node, way in chosen.items() if way.patch], _error(chosen))


def _checkable(graph: Graph) -> list[Node]:
    """The candidates that their layer's name identifies, and whose input a module can show to its verification."""
    counts = Counter(node.origin.layer for node in graph.nodes if isinstance(node.op, ops.Linear))
    shown = {*layer_results(graph), *graph.inputs.values()}

    def is_shown(x: Node) -> bool:
        return x in shown or (isinstance(x.op, ops.Reshape | ops.Transpose | ops.Slice) and is_shown(x.inputs[0]))

    return [x for x in candidates(graph) if x.origin.layer and counts[x.origin.layer] == 1 and is_shown(x.inputs[0])]


def _measured(
    graph: Graph, gains: Mapping[Node, Sequence[Gain]], dot: DotProduct, batches: Sequence[Arrays], progress: Progress
) -> dict[Node, list[_Way]]:
    trials, errors = {}, {node: [0.0] * len(own) for node, own in gains.items()}
    for node, own in gains.items():
        op = node.op
        assert isinstance(op, ops.Conv | ops.Dense)
        every = ceil_div(op.filters, _MEASURED_FILTERS) if getattr(op, "groups", 1) == 1 else 1
        some = replace(op, weight=op.weight[::every], bias=op.bias[::every])
        trials[node] = every, [Int8Winograd.of(some, gain.patch, dot) for gain in own]
    for step in backpropagated(graph, batches, gains, progress):
        every, tried = trials.get(step.node, (1, []))
        for index, trial in enumerate(tried):
            error = trial.evaluate(*step.operands) - step.y[:, ::every]
            errors[step.node][index] += every * effect(error, step.dy[:, ::every])
    return {
        node: [_Way(), *(_Way(gain.patch, gain.cycles, x) for gain, x in zip(own, errors[node], strict=True))]
        for node, own in gains.items()
    }


def _within(ways: Mapping[Node, Sequence[_Way]], budget: float) -> dict[Node, _Way]:
    """A greedy knapsack: of all moves to a faster way, those that add least error for each cycle come first."""
    chosen = {node: own[0] for node, own in ways.items()}

    def price(move: tuple[Node, _Way]) -> float:
        old, new = chosen[move[0]], move[1]
        return (new.error - old.error) / (new.cycles_saved - old.cycles_saved)

    while True:
        left = budget - _error(chosen)
        moves = [
            (node, way)
            for node, old in chosen.items()
            for way in ways[node]
            if way.cycles_saved > old.cycles_saved and way.error - old.error <= left
        ]
        if not moves:
            return chosen
        node, way = min(moves, key=price)
        chosen[node] = way


def _error(chosen: Mapping[Node, _Way]) -> float:
    return math.fsum(way.error for way in chosen.values())
