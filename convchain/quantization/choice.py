"""Chooses the layers that run in int8, within a budget for the error."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from convchain.artifact.quantization import Quantization
from convchain.errors import ConvchainError
from convchain.ir import Graph, Node, ops
from convchain.ir.cost import multiply_adds
from convchain.ir.dims import substitute
from convchain.ir.signature import Arrays, checked_inputs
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
    in_fp32: Sequence[Node]  # the other layers with weights
    share_of_work: float  # of the multiply-adds, in int8
    expected_snr: float  # in dB


def decibels(error: float) -> float:
    """The signal-to-noise ratio, for a squared error that is this share of the variance."""
    return -10 * math.log10(error) if error else math.inf


def choose(
    graph: Graph, batches: Sequence[Arrays], min_snr: float, symmetric: bool | None, progress: Progress
) -> Choice:
    """As much work in int8 as leaves the last layers `min_snr` dB. `symmetric` None: unless that costs much."""
    names, graph = tensor_names(graph), up_to_last_layers(graph)
    _, sizes = checked_inputs(batches[0], {name: x.type for name, x in graph.inputs.items()}, graph.size_rules)
    work = {node: substitute(multiply_adds(node), sizes) for node in graph.nodes if isinstance(node.op, ops.Linear)}
    total = sum(work.values())

    ranges = measure_ranges(graph, batches, progress)
    tried = [roundings(graph, ranges, each) for each in ((True, False) if symmetric is None else (symmetric,))]
    # Where only a few tensors differ, such as the photo, asymmetry cannot gain much.
    if sum(work[node] for node in candidates(graph) if tried[-1][node.inputs[0]].zero_point) < _WORTH_ASYMMETRY * total:
        del tried[1:]
    count = min(max(int(_MEASURED_MULTIPLY_ADDS / total), _FEWEST_MEASURED), _MOST_MEASURED)
    measured = measure_costs(graph, batches[:count], tried, progress)

    options = [(costs, _within(graph, costs, work, min_snr)) for costs in measured]
    shares = [sum(work[node] for node in layers) / total for _, layers in options]
    best = -1 if shares[-1] > shares[0] + _WORTH_ASYMMETRY else 0
    costs, layers = options[best]
    if not layers:
        most = max(decibels(costs.of(graph, [node])) for node in candidates(graph))
        lower = f"Give a --min-snr below {math.floor(most)}, or use" if most >= 1 else "Use"
        raise ConvchainError(f"No layer can run in int8 and leave {min_snr:g} dB. {lower} --precision fp32.")

    rounded = rounded_tensors(graph, layers)
    scales = {names[node]: (x.scale, x.zero_point) for node, x in costs.roundings.items() if node in rounded}
    quantization = Quantization(tuple(names[node] for node in work if node in layers), scales)
    in_fp32 = [node for node in work if node not in layers]
    return Choice(quantization, in_fp32, shares[best], decibels(costs.of(graph, layers)))


def _within(graph: Graph, costs: Costs, work: Mapping[Node, int], min_snr: float) -> set[Node]:
    """Layers go back to fp32 in the order of the error that this saves for each multiply-add."""
    order = sorted(candidates(graph), key=lambda node: -costs.of(graph, [node]) / work[node])
    kept = bisect_left(range(len(order)), True, key=lambda count: decibels(costs.of(graph, order[count:])) >= min_snr)
    return set(order[kept:])
