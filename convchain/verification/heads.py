"""Checks what a detector's outputs hide: the tensors before its NMS, and in a reduced precision its box decoding."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import DECODING_TOLERANCE, PRECISIONS
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.layers import backbone, before_nms, before_thresholds, head_inputs, head_layers
from convchain.ir.signature import Arrays, Trace
from convchain.verification.comparison import overall_errors, own_scale_errors
from convchain.verification.divergence import Match, closest, first_divergence
from convchain.verification.outputs import fed_at, judge
from convchain.verification.regions import first_stage, unordered_outputs
from convchain.verification.results import Coverage, Mismatch, off_by
from convchain.verification.samples import Sample

_BEFORE_NMS = "the boxes and scores before the NMS"

type Tracer = Callable[[Arrays, Collection[str]], Trace | None]


def check_head(
    graph: Graph, metadata: Metadata, sample: Sample, outputs: Arrays, trace: Tracer | None, coverage: Coverage
) -> None:
    """Raises Mismatch. `outputs` are the artifact's on the sample."""
    if any(isinstance(node.op, ops.Nms) for node in backbone(graph)):
        coverage.unchecked.append("the proposals that an NMS between the layers drops")
    if not (graph := first_stage(graph)).outputs:
        coverage.unchecked.append(f"{_BEFORE_NMS}, since its regions are no output")
        return
    hidden, is_reduced = before_nms(graph), PRECISIONS[metadata.precision].is_reduced
    # Where rounding or a flipped sign moves the last layers, the head is judged on the artifact's own results.
    is_apart = bool(head_inputs(graph) and (is_reduced or (hidden and before_thresholds(graph))))
    parts = [_BEFORE_NMS] * bool(hidden)
    if is_apart and is_reduced:
        parts.append(
            f"{'box decoding' if metadata.nms else 'what follows the last weights'} to {DECODING_TOLERANCE:.0e}"
        )
    if not parts:
        return

    inputs = sample.inputs if is_apart else sample.mild_inputs or sample.inputs
    if not (tensors := trace and trace(inputs, head_layers(graph))):
        obstacle: str | None = "the artifact's layers cannot be compared"
    elif is_apart:
        obstacle = _check_apart(graph, metadata, inputs, outputs, tensors)
    else:
        obstacle = _check_before_nms(graph, inputs, tensors, PRECISIONS[metadata.precision].tolerance)
    if obstacle:
        coverage.unchecked.append(f"{', and '.join(parts)}, since {obstacle}")
    else:
        coverage.checked += parts


def _check_before_nms(graph: Graph, inputs: Arrays, tensors: Trace, tolerance: float) -> str | None:
    """Gives what stood in the way, if anything did."""
    hidden = before_nms(graph)
    found = first_divergence(graph, inputs, tensors, hidden, tolerance)
    if found.origin:
        raise Mismatch(f"a tensor before the NMS {off_by(found.error, tolerance)}", hidden, inputs)
    return f"the artifact keeps no result of {', '.join(found.hidden)}" if found.hidden else None


def _check_apart(graph: Graph, metadata: Metadata, inputs: Arrays, outputs: Arrays, tensors: Trace) -> str | None:
    """Runs the reference's head on what the artifact's head was given. Gives what stood in the way, if anything."""
    tolerance, roots = PRECISIONS[metadata.precision].tolerance, head_inputs(graph)
    matches = _head_matches(graph, inputs, tensors, tolerance)
    if lacking := [node.origin.layer for node, match in matches.items() if not match]:
        return f"the artifact keeps no result of {', '.join(lacking)}"
    theirs = {node: match.value for node, match in matches.items() if match}
    worst = max(match.error for match in matches.values() if match)
    if worst > tolerance and before_nms(graph) and not before_thresholds(graph):
        raise Mismatch(f"a tensor before the NMS {off_by(worst, tolerance)}", roots, inputs)

    head, fed = _head_alone(graph, theirs)
    # Proposals are cut to the image, so none is huge, and an edge near 0 has the rounding of the pixels it came from.
    measure = overall_errors if unordered_outputs(graph) else _strict_errors
    try:
        judge(head, metadata, outputs, Sample.of(head, inputs | fed), DECODING_TOLERANCE)
        for node, value in _values(head, inputs | fed, before_nms(head)).items():
            # If the artifact has fused this tensor away, one of another layer may still have its size.
            own = [(name, x) for name, x in tensors if node.origin.layer in (name, name.rpartition("/")[0])]
            if not (match := closest(value, own or tensors, measure)):
                return "the artifact does not keep them"
            if match.error > DECODING_TOLERANCE:
                raise Mismatch(f"a tensor before the NMS {off_by(match.error, DECODING_TOLERANCE)}", [node], inputs)
    except Mismatch as mismatch:
        if worst > tolerance:  # so these may not be the tensors that its head reads
            return "rounding has changed the last layers' results too much"
        found = first_divergence(head, inputs | fed, tensors, mismatch.nodes, DECODING_TOLERANCE, measure)
        where = f" The first layer that diverges: {found.origin}." if found.origin and str(found.origin) else ""
        cause = f"The layers with weights match, so the fault lies after them, in fp32.{where}"
        raise Mismatch(mismatch.finding, list(graph.outputs.values()), inputs, cause) from None
    return None


def _head_matches(graph: Graph, inputs: Arrays, tensors: Trace, tolerance: float) -> dict[Node, Match | None]:
    """The artifact's tensors that its head reads. It may keep a last layer's result only after its activation."""
    chains = [[root] for root in head_inputs(graph)]
    for chain in chains:
        while graph.uses(chain[-1]) == 1 and (readers := graph.readers[chain[-1]]):
            if not isinstance(readers[0].op, ops.Elementwise):
                break
            chain.append(readers[0])
    values, matches = _values(graph, inputs, list(dict.fromkeys(x for chain in chains for x in chain))), {}
    for chain in chains:
        tried = [(node, closest(values[node], tensors)) for node in chain]
        node, match = next((pair for pair in tried if pair[1] and pair[1].error <= tolerance), tried[0])
        matches[node] = match
    return matches


def _head_alone(graph: Graph, given: Mapping[Node, np.ndarray]) -> tuple[Graph, Arrays]:
    (cut, fed), early = fed_at(graph, given), backbone(graph)
    return Graph(cut.inputs, {name: x for name, x in cut.outputs.items() if graph.outputs[name] not in early}), fed


def _values(graph: Graph, inputs: Arrays, nodes: list[Node]) -> dict[Node, np.ndarray]:
    part = Graph(graph.inputs, {str(index): node for index, node in enumerate(nodes)})
    return dict(zip(nodes, reference.run(part, inputs).values(), strict=True))


def _strict_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """For tensors that may be boxes, of which some are huge, or scores, of which all are small."""
    return np.maximum(own_scale_errors(got, want), overall_errors(got, want))
