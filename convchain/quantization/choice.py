"""Chooses the layers that run in int8, within a budget for the error."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from convchain.artifact.quantization import Quantization
from convchain.errors import ConvchainError
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.cost import multiply_adds
from convchain.ir.dims import substitute
from convchain.ir.signature import Arrays
from convchain.quantization.layers import candidates, rounded_tensors, tensor_names, up_to_last_layers
from convchain.quantization.scales import measure_ranges, roundings
from convchain.quantization.sensitivity import Costs, measure_costs
from convchain.system.progress import Progress

# The backward pass takes as long as four forward passes, so a large network makes it on fewer photos.
_FEWEST_MEASURED, _MOST_MEASURED, _MEASURED_MULTIPLY_ADDS = 4, 16, 100e9
# Symmetric scales are given up only if that moves this share of the work to int8.
_WORTH_ASYMMETRY = 0.1


@dataclass(frozen=True)
class Choice:
    quantization: Quantization
    others: Sequence[Node]  # the layers with weights that are not in int8
    share_of_work: float  # of the multiply-adds, in int8
    expected_snr: float  # in dB


class Workload:
    """The multiply-adds of a graph's layers, at the size of the batches."""

    def __init__(self, graph: Graph, batches: Sequence[Arrays]) -> None:
        _, sizes = reference.checked(graph, batches[0])
        layers = [node for node in graph.nodes if isinstance(node.op, ops.Linear)]
        self.work = {node: substitute(multiply_adds(node), sizes) for node in layers}
        count = int(_MEASURED_MULTIPLY_ADDS / sum(self.work.values()))
        self.measured = batches[: min(max(count, _FEWEST_MEASURED), _MOST_MEASURED)]  # those for the backward pass

    def share(self, layers: Iterable[Node]) -> float:
        return sum(self.work[node] for node in layers) / sum(self.work.values())

    def choice(self, quantization: Quantization, layers: Collection[Node], error: float) -> Choice:
        others = [node for node in self.work if node not in layers]
        return Choice(quantization, others, self.share(layers), decibels(error))


def decibels(error: float) -> float:
    """The signal-to-noise ratio, for a squared error that is this share of the variance."""
    return -10 * math.log10(error) if error else math.inf


def choose(
    graph: Graph, batches: Sequence[Arrays], min_snr: float, symmetric: bool | None, progress: Progress
) -> Choice:
    """As much work in int8 as leaves the last layers `min_snr` dB. `symmetric` None: unless that costs much."""
    names, graph = tensor_names(graph), up_to_last_layers(graph)
    workload, ranges = Workload(graph, batches), measure_ranges(graph, batches, progress)
    tried = [roundings(graph, ranges, each) for each in ((True, False) if symmetric is None else (symmetric,))]
    # Where only a few tensors differ, such as the photo, asymmetry cannot gain much.
    if workload.share(node for node in candidates(graph) if tried[-1][node.inputs[0]].zero_point) < _WORTH_ASYMMETRY:
        del tried[1:]
    measured = measure_costs(graph, workload.measured, tried, progress)

    options = [(costs, _within(graph, costs, workload.work, min_snr)) for costs in measured]
    shares = [workload.share(layers) for _, layers in options]
    best = -1 if shares[-1] > shares[0] + _WORTH_ASYMMETRY else 0
    costs, layers = options[best]
    if not layers:
        most = max(decibels(costs.of(graph, [node])) for node in candidates(graph))
        lower = f"Give a --min-snr below {math.floor(most)}, or use" if most >= 1 else "Use"
        raise ConvchainError(f"No layer can run in int8 and leave {min_snr:g} dB. {lower} --precision fp32.")

    rounded = rounded_tensors(graph, layers)
    scales = {names[node]: (x.scale, x.zero_point) for node, x in costs.roundings.items() if node in rounded}
    quantization = Quantization(tuple(names[node] for node in workload.work if node in layers), scales)
    return workload.choice(quantization, layers, costs.of(graph, layers))


def _within(graph: Graph, costs: Costs, work: Mapping[Node, int], min_snr: float) -> set[Node]:
    """Layers go back to fp32 in the order of the error that this saves for each multiply-add."""
    order = sorted(candidates(graph), key=lambda node: -costs.of(graph, [node]) / work[node])
    kept = bisect_left(range(len(order)), True, key=lambda count: decibels(costs.of(graph, order[count:])) >= min_snr)
    return set(order[kept:])
