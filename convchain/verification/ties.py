"""Judges a model that rounds its tensors, as a quantised ONNX file does.

A value at a tie may round either way, and a few layers later the difference is as large as that of a fault. So after
each rounding, the reference carries on from the values that the other side computed.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.layers import layer_results
from convchain.ir.signature import Arrays, Trace
from convchain.verification.comparison import overall_errors
from convchain.verification.divergence import closest
from convchain.verification.outputs import fed_at, judge
from convchain.verification.results import Mismatch, Verification, off_by
from convchain.verification.samples import Sample

# How near to a tie a value may round the other way: in levels, and as a share of the value.
_MARGIN, _RELATIVE_MARGIN = 0.01, 1e-5


def rounds(graph: Graph) -> bool:
    return any(isinstance(node.op, ops.Round) for node in graph.nodes)


def judge_following(
    graph: Graph, metadata: Metadata, outputs: Arrays, sample: Sample, tolerance: float, trace: Trace, named: bool
) -> Verification:
    """Like `judge`. `outputs` and `trace` must be of one run.

    In a `named` trace, tensors have their layers' names. Any other is the source's, which has every rounded tensor.
    """
    ours, theirs = _followed(graph, sample.inputs, trace, named)
    moves = [_moves(graph, sample.inputs, ours, theirs, sign) for sign in (1, -1)]
    ties = 0
    for node, value in ours.items():
        errors, moved = overall_errors(theirs[node], value), np.maximum(*(each[node] for each in moves))
        wrong = np.count_nonzero(errors > tolerance)
        if wrong > np.count_nonzero(moved > tolerance) or errors.max() > 2 * moved.max() + tolerance:
            finding = f"{node.origin}, on its own inputs, {off_by(errors.max(), tolerance)}"
            raise Mismatch(finding, [node], sample.inputs, "Ties in its rounding do not explain that.")
        ties += int(wrong)
    tail, fed = fed_at(graph, theirs)
    found = judge(tail, metadata, outputs, Sample.of(tail, sample.inputs | fed), tolerance)
    return replace(found, ties=found.ties + ties)


def _followed(
    graph: Graph, inputs: Arrays, trace: Trace, named: bool
) -> tuple[dict[Node, np.ndarray], dict[Node, np.ndarray]]:
    """Both sides' values of the first traced result after each rounding."""
    candidates: dict[str | int, Trace] = defaultdict(list)
    for name, tensor in trace:
        candidates[name if named else tensor.size].append((name, tensor))
    # Of a layer's results with one shape, the trace may lack one, and another would be mistaken for it.
    alike = Counter((node.origin.layer, node.shape) for node in layer_results(graph))
    results, rounded = {x for x in layer_results(graph) if alike[x.origin.layer, x.shape] == 1}, set[Node]()
    ours, theirs = {}, {}

    def follow(node: Node, value: np.ndarray) -> np.ndarray:
        if not isinstance(node.op, ops.Round) and rounded.isdisjoint(node.inputs):
            return value
        if node in results and (match := closest(value, candidates[node.origin.layer if named else value.size])):
            ours[node], theirs[node] = value.astype("f4"), match.value.astype("f4")
            return match.value.astype(value.dtype)
        rounded.add(node)
        return value

    reference.run(graph, inputs, follow)
    return ours, theirs


def _moves(
    graph: Graph, inputs: Arrays, ours: Mapping[Node, np.ndarray], theirs: Mapping[Node, np.ndarray], sign: int
) -> dict[Node, np.ndarray]:
    """How far the followed results move if all near ties round up, or all down."""
    unrounded = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Round)}
    moves = {}

    def shift(node: Node, value: np.ndarray) -> np.ndarray:
        if node in ours:
            moves[node] = overall_errors(value.astype("f4"), ours[node])
            value = theirs[node].astype(value.dtype)
        return value + sign * (_MARGIN + _RELATIVE_MARGIN * np.abs(value)) if node in unrounded else value

    reference.run(graph, inputs, shift)
    return moves
