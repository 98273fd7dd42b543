"""Tells the rounding of a reduced precision from a fault, by running the reference with rounding of the same size.

A sigmoid, an exp or a softmax can magnify rounding beyond the tolerance. On noise all scores of a detector are tiny,
and there an error of 0.03 in a logit is one of 3% in its score.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from convchain.artifact.precisions import Precision
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.rewrites.driver import map_nodes, with_inputs
from convchain.ir.rewrites.precision import half_candidates
from convchain.ir.signature import Arrays

# One value may decide the largest error, so a single run says little. Right conversions reach 1.1 times the worst.
_RUNS, _MARGIN = 8, 1.5
# In tolerances: smaller errors are not compared, and larger ones show that the precision does not suit the model.
_NEGLIGIBLE, _RUINOUS = 0.01, 10
_MEAN_STEP = 0.72  # a float's relative step halves between two powers of two


def explained_by_rounding(
    graph: Graph, inputs: Arrays, precision: Precision, errors: Arrays, measure: Callable[[Arrays], Arrays]
) -> set[str]:
    """The outputs whose `errors` the noise matches rank by rank: the largest, the second largest, and so on.

    A fault that moves many values thus shows, even if it moves none by more than rounding can.
    """
    tolerance = precision.tolerance
    ranked = {
        name: _descending(error[error > _NEGLIGIBLE * tolerance])
        for name, error in errors.items()
        if error.max() <= _RUINOUS * tolerance and np.median(error) <= tolerance
    }
    unmatched = {name: np.ones(len(error), bool) for name, error in ranked.items()}
    for outputs in _noisy_runs(graph, inputs, precision.roundoff) if ranked else ():
        simulated = measure(outputs)
        for name, error in ranked.items():
            bounds = _MARGIN * _descending(simulated[name][np.isfinite(simulated[name])])[: len(error)]
            unmatched[name][: len(bounds)] &= error[: len(bounds)] > bounds
        if not any(ranks.any() for ranks in unmatched.values()):
            break
    return {name for name, ranks in unmatched.items() if not ranks.any()}


def _descending(values: np.ndarray) -> np.ndarray:
    return np.sort(values)[::-1]


def _noisy_runs(graph: Graph, inputs: Arrays, roundoff: float) -> Iterator[Arrays]:
    """The reference's outputs with rounded weights, and with noise on each result that would be rounded.

    This leaves out the rewrite into the precision, whose faults must not excuse themselves.
    """
    rng = np.random.default_rng(0)

    def rounded(x: np.ndarray) -> np.ndarray:
        mantissa, exponent = np.frexp(x)
        return np.ldexp(np.round(mantissa / roundoff) * roundoff, exponent)

    def with_rounded_weights(node: Node, sources: tuple[Node, ...]) -> Node:
        if isinstance(node.op, ops.Linear):
            return replace(node.op, weight=rounded(node.op.weight), bias=rounded(node.op.bias))(*sources)
        return with_inputs(node, sources)

    graph = map_nodes(graph, with_rounded_weights)
    inexact = {node for node in half_candidates(graph) if isinstance(node.op, ops.Linear | ops.Elementwise)}

    def perturb(node: Node, value: np.ndarray) -> np.ndarray:
        if node not in inexact or value.dtype.kind != "f":
            return value
        return (value * (1 + _MEAN_STEP * roundoff * rng.uniform(-1, 1, value.shape))).astype(value.dtype)

    return (reference.run(graph, inputs, perturb) for _ in range(_RUNS))
