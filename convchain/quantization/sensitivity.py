"""What each rounding costs at the last layers. One backward pass measures all of them.

The pass starts from random signs. The square of a rounding error's product with its tensor's gradient is then, on
average, the squared error that it causes in the last layers. Errors are shares of those layers' variance.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from convchain.ir import Graph, Node, Op, ops, reference
from convchain.ir.graph import descendants
from convchain.ir.signature import Arrays
from convchain.quantization.gradients import gradient, random_signs
from convchain.quantization.layers import candidates, integer_nodes, with_int8_weights
from convchain.quantization.scales import Roundings
from convchain.system.progress import Progress


def _zeros() -> dict[Node, float]:
    return defaultdict(float)


@dataclass(frozen=True)
class Costs:
    """The errors under one set of scales."""

    roundings: Roundings
    # Of rounding a node's result and any weights, where its inputs are already rounded.
    own: dict[Node, float] = field(default_factory=_zeros)
    entering: dict[Node, float] = field(default_factory=_zeros)  # of rounding a layer's input, if that is in fp32

    def of(self, graph: Graph, layers: Collection[Node]) -> float:
        """The error with these layers in int8."""
        integers = integer_nodes(graph, layers)
        entering = [self.entering[layer] for layer in layers if layer.inputs[0] not in integers]
        return math.fsum(entering + [self.own[node] for node in integers])


@dataclass(frozen=True)
class Step:
    """One node of a backward pass."""

    node: Node
    op: Op  # with its sizes bound
    operands: list[np.ndarray]
    y: np.ndarray
    dy: np.ndarray
    dxs: list[np.ndarray]  # the gradients of those operands that a rounding can reach


def measure_costs(
    graph: Graph, batches: Sequence[Arrays], choices: Sequence[Roundings], progress: Progress
) -> list[Costs]:
    """Of rounding to calibrated scales. `graph` ends at its last layers."""
    costs, layers = [Costs(roundings) for roundings in choices], set(candidates(graph))
    carrying = integer_nodes(graph, layers) - layers
    for step in backpropagated(graph, batches, choices[0], progress):
        with np.errstate(all="ignore"):
            if step.node in layers and isinstance(step.op, ops.Linear):
                _add_layer(costs, step.node, step.op, step.operands[0], step.dxs[0], step.y, step.dy)
            elif step.node in carrying:
                _add_carrying(costs, step.node, step.op, step.operands, step.dy)
    return costs


def backpropagated(
    graph: Graph, batches: Sequence[Arrays], rounded: Iterable[Node], progress: Progress
) -> Iterator[Step]:
    """For each batch, from the outputs back to the `rounded` nodes. The `effect`s of all batches add up to a mean."""
    affected = {node for node in descendants(graph, rounded) if node.dtype.startswith("float")}
    spread = variances([moments(reference.run(graph, inputs)) for inputs in batches])
    for done, inputs in enumerate(batches):
        progress("Measuring what int8 costs each layer", done, len(batches))
        arrays, sizes = reference.checked(graph, inputs)
        values = {node: arrays[name] for name, node in graph.inputs.items()}
        reference.run(graph, arrays, values.setdefault)
        gradients = {
            node: random_signs(values[node].shape, seed=done * len(spread) + index)
            / np.float32(np.sqrt(variance * values[node].size * len(spread) * len(batches)))
            for index, (node, variance) in enumerate(zip(graph.outputs.values(), spread, strict=True))
        }
        for node in reversed(graph.nodes):
            y = values.pop(node)
            if (dy := gradients.pop(node, None)) is None:
                continue
            op, operands = node.op.bound(sizes) if sizes else node.op, [values[x] for x in node.inputs]
            with np.errstate(all="ignore"):
                moving = [index for index, x in enumerate(node.inputs) if x in affected and not op.discontinuous]
                dxs = [gradient(op, index, operands, y, dy) for index in moving]
            yield Step(node, op, operands, y, dy, dxs)
            for x, dx in zip((node.inputs[index] for index in moving), dxs, strict=True):
                gradients[x] = gradients[x] + dx if x in gradients else dx


def moments(results: Arrays) -> np.ndarray:
    """The mean and the variance of each."""
    return np.array([(y.mean(dtype="f8"), y.var(dtype="f8")) for y in results.values()])


def variances(batches: Sequence[np.ndarray]) -> list[float]:
    """Of each last layer, from its `moments` in all batches. One that never varies is judged by its size."""
    return [
        float(within.mean() + means.var() or means[0] ** 2 or 1) for means, within in np.transpose(batches, (1, 2, 0))
    ]


def _add_layer(
    costs: Sequence[Costs], node: Node, op: ops.Linear, x: np.ndarray, dx: np.ndarray, y: np.ndarray, dy: np.ndarray
) -> None:
    (source,) = node.inputs
    of_weights = effect(with_int8_weights(op, costs[0].roundings[source].scale).evaluate(x) - y, dy)
    for each in costs:
        each.own[node] += of_weights + effect(each.roundings[node].evaluate(y) - y, dy)
        each.entering[node] += effect(each.roundings[source].evaluate(x) - x, dx)


def _add_carrying(costs: Sequence[Costs], node: Node, op: Op, operands: list[np.ndarray], dy: np.ndarray) -> None:
    for each in costs:
        y = op.evaluate(*(each.roundings[x].evaluate(value) for x, value in zip(node.inputs, operands, strict=True)))
        each.own[node] += effect(each.roundings[node].evaluate(y) - y, dy)


def effect(error: np.ndarray, dy: np.ndarray) -> float:
    """The errors within a channel are related, so they add up before they are squared. NaN counts as infinite."""
    by_channel = (error * dy).sum(axis=tuple(range(2, error.ndim)))
    return float(np.nan_to_num(np.square(by_channel, dtype="f8").sum(), nan=np.inf))
