"""Judges an artifact's outputs on one sample, and allows for what rounding alone can change."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import PRECISIONS
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.rewrites.driver import map_nodes, with_inputs
from convchain.ir.signature import Arrays
from convchain.verification.classes import SIGMOID_ERROR, class_choices, with_ties_settled
from convchain.verification.comparison import output_errors, unordered_errors
from convchain.verification.regions import first_stage, region_outputs, unordered_outputs
from convchain.verification.results import Mismatch, Verification, off_by
from convchain.verification.rounding import explained_by_rounding
from convchain.verification.samples import Sample, is_informative

# What a long sum in float32 can be off by. A softmax of huge values turns even that into a step.
_ROUNDING = 1e-5

type Run = Callable[[Arrays], Arrays]


def judge(graph: Graph, metadata: Metadata, outputs: Arrays, sample: Sample, tolerance: float) -> Verification:
    """Raises Mismatch if `outputs` are not those of the sample. A Faster R-CNN is judged in its two stages."""
    if not (regions := region_outputs(graph)):
        return _judge_whole(graph, metadata, outputs, sample, tolerance)
    first = first_stage(graph)
    proposals = replace(sample, expected={name: sample.expected[name] for name in first.outputs})
    before = _judge_whole(first, metadata, outputs, proposals, tolerance)
    later = Graph(graph.inputs, {name: y for name, y in graph.outputs.items() if name not in first.outputs})
    second, fed = fed_at(later, {rois: outputs[name] for rois, name in regions.items()})
    try:
        after = _judge_whole(second, metadata, outputs, Sample.of(second, sample.inputs | fed), tolerance)
    except Mismatch as mismatch:
        raise Mismatch(mismatch.finding, list(later.outputs.values()), sample.inputs) from None
    if unjudged := next((stage for stage in (before, after) if stage.not_run), None):
        return unjudged
    errors, unchecked = {**before.errors, **after.errors}, before.unchecked + after.unchecked
    return replace(after, errors=errors, ties=before.ties + after.ties, unchecked=unchecked)


def _judge_whole(graph: Graph, metadata: Metadata, outputs: Arrays, sample: Sample, tolerance: float) -> Verification:
    """Allows for ties.

    Rounding can flip an argmax, an NMS or a step. So an output may have as many wrong values as move when the reference
    itself is perturbed like rounding. If most of an output's values move, it is ill-conditioned on this sample: that
    count then bounds nothing, and more wrong values, or a majority, mean "not verified" instead of a mismatch.
    Values that only the rounding of a reduced precision explains are named as not checked.
    """
    measure = partial(_errors, graph, sample=sample, metadata=metadata, tolerance=tolerance)
    errors, precision = measure(outputs), PRECISIONS[metadata.precision]
    wrong = {name: int(np.count_nonzero(error > tolerance)) for name, error in errors.items()}
    unstable = dict.fromkeys(wrong, 0)
    choices = class_choices(graph, metadata.layout)
    has_steps = any(node.op.discontinuous and node not in choices for node in graph.nodes)
    if any(wrong.values()):
        strength = tolerance / 10 if has_steps else _ROUNDING
        for sign in (1, -1):
            perturbed = reference.run(graph, sample.inputs, _perturb(graph, sign * strength))
            for name, error in measure(perturbed).items():
                unstable[name] = max(unstable[name], int(np.count_nonzero(error > tolerance)))

    # A step's zeros are results like any other. Those of a saturated softmax say nothing, so they are not counted.
    half = {name: (errors[name].size if has_steps else np.count_nonzero(y)) / 2 for name, y in sample.expected.items()}
    ill_conditioned = {name for name in errors if wrong[name] and unstable[name] > half[name]}
    unexplained = {name for name in errors if wrong[name] > unstable[name]}
    unchecked = []
    if precision.roundoff and tolerance == precision.tolerance:  # a head is held to a limit of its own
        suspects = {name: errors[name] for name in unexplained - ill_conditioned}
        for name in sorted(explained_by_rounding(graph, sample.inputs, precision, suspects, measure)):
            unexplained.remove(name)
            unchecked.append(
                f"{wrong[name]:,} of the {errors[name].size:,} values of {name!r}, which {metadata.precision} rounding "
                f"alone moves by up to {errors[name].max():.1e} of its scale"
            )
            wrong[name] = 0
    if failed := [name for name in errors if name in unexplained - ill_conditioned or np.isinf(errors[name]).any()]:
        fault = off_by(errors[failed[0]].max(), tolerance)
        raise Mismatch(f"output {failed[0]!r} {fault}", [graph.outputs[name] for name in failed], sample.inputs)
    if any(name in unexplained or wrong[name] > half[name] for name in ill_conditioned):
        return Verification(
            not_run="on these inputs, rounding alone changes most of the network's output", remedy="input"
        )
    if not is_informative(sample.expected, metadata):
        return Verification(not_run="the network gives nothing to compare on these inputs", remedy="input")
    if sample.inputs and not any(x.any() for x in sample.inputs.values()):
        return Verification(not_run="inputs of only zeros can show no fault in the weights", remedy="input")
    largest = {name: float(error.max(where=error <= tolerance, initial=0)) for name, error in errors.items()}
    return Verification(largest, tolerance, ties=sum(wrong.values()), unchecked=tuple(unchecked))


def fed_at(graph: Graph, given: Mapping[Node, np.ndarray]) -> tuple[Graph, Arrays]:
    """The graph after the `given` nodes, which become further inputs, and the arrays for those."""
    names = {node: f"head input {index}" for index, node in enumerate(given, len(graph.inputs))}
    stand_ins = {node: ops.Input(name, node.type)() for node, name in names.items()}
    cut = map_nodes(graph, lambda node, inputs: stand_ins.get(node) or with_inputs(node, inputs))
    head = Graph({**cut.inputs, **{names[node]: x for node, x in stand_ins.items()}}, cut.outputs)
    return head, {names[node]: value.astype(node.dtype) for node, value in given.items()}


def _errors(graph: Graph, outputs: Arrays, sample: Sample, metadata: Metadata, tolerance: float) -> Arrays:
    outputs = with_ties_settled(graph, metadata.layout, sample.inputs, outputs, sample.expected, tolerance)
    errors, unordered = {}, unordered_outputs(graph)
    for name, want in sample.expected.items():
        got = outputs.get(name)
        if got is None or (got.shape, got.dtype) != (want.shape, want.dtype):
            found = "missing" if got is None else f"{got.dtype}{list(got.shape)}"
            finding = f"output {name!r} is {found}, not {want.dtype}{list(want.shape)}"
            raise Mismatch(finding, [graph.outputs[name]], sample.inputs)
        if name in unordered:
            errors[name] = unordered_errors(got, want)
        else:
            errors[name] = output_errors(name, got, want, metadata.head, sample.inputs)
    return errors


def _perturb(graph: Graph, strength: float) -> reference.Observer:
    """Noise like rounding, but stronger. Opposite strengths push each near tie both ways."""
    rng = np.random.default_rng(0)

    def observe(node: Node, value: np.ndarray) -> np.ndarray:
        if any(isinstance(reader.op, ops.Round) for reader in graph.readers[node]):  # exact ties are common there
            relative = rng.uniform(-1, 1, value.shape) * np.copysign(_ROUNDING, strength)
            return (value + value * relative).astype(value.dtype)
        feeds_softmax = any(isinstance(reader.op, ops.Softmax) for reader in graph.readers[node])
        if not (feeds_softmax or isinstance(node.op, ops.Linear | ops.MatMul | ops.Exp | ops.Sigmoid | ops.Softmax)):
            return value
        typical = np.abs(value).mean()
        # Results of exp span many magnitudes, and each is rounded on its own scale.
        scale = typical if isinstance(node.op, ops.Linear | ops.MatMul) else value
        noise = rng.uniform(-1, 1, value.shape)
        with np.errstate(invalid="ignore"):  # an exp may have overflowed
            perturbed = value + noise * strength * scale
        if isinstance(node.op, ops.Sigmoid):
            perturbed = (perturbed + (1 + noise) * np.copysign(SIGMOID_ERROR, strength)).clip(0)
        return perturbed.astype(value.dtype)

    return observe
