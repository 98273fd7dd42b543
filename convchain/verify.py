"""Checks that an artifact computes what the NumPy reference computes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from convchain.comparison import holds_ssd_rows, output_errors
from convchain.divergence import first_divergence
from convchain.errors import ConvchainError
from convchain.ir import Graph, Node, Shape, ops, reference
from convchain.ir.images import is_channels_last
from convchain.ir.layers import before_nms, head_layers
from convchain.ir.samples import sample_inputs
from convchain.ir.signature import Arrays, Trace, nearest_allowed
from convchain.metadata import Metadata

# The largest error allowed, as a share of the output's scale.
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
# What a long sum in float32 can be off by. A softmax of huge values turns even that into a step.
_ROUNDING = 1e-5
# Trained detectors find nothing in mild noise. Harsher noise makes them see things.
_CONTRASTS = (1, 4, 16, 64)

Run = Callable[[Arrays], Arrays]
Tracer = Callable[[Arrays, Collection[str]], Trace | None]


@dataclass(frozen=True)
class Sample:
    inputs: Arrays
    expected: Arrays
    mild_inputs: Arrays | None = None  # the same at a photo's contrast, for checks that need no detections


@dataclass(frozen=True)
class Verification:
    errors: Mapping[str, float] = field(default_factory=dict)  # the largest for each output
    tolerance: float = 0.0
    ties: int = 0  # values left out of `errors`, because rounding alone can flip them
    not_run: str | None = None  # why nothing could be checked
    remedy: Literal["machine", "input"] | None = None  # another of which would allow the check

    def __str__(self) -> str:
        if self.not_run:
            return f"Not verified: {self.not_run}."
        errors = ", ".join(f"{name} {error:.1e}" for name, error in self.errors.items())
        ties = f"; near ties make {self.ties:,} of the values differ" if self.ties else ""
        return f"Verified against the reference. Largest error: {errors} (limit {self.tolerance:.0e}){ties}."


class Mismatch(ConvchainError):
    """The artifact gives other numbers. `finding` describes the first of the `nodes` that differ on `inputs`."""

    def __init__(self, finding: str, nodes: Sequence[Node], inputs: Arrays) -> None:
        super().__init__(f"Verification failed: {finding}.")
        self.finding, self.nodes, self.inputs = finding, nodes, inputs


def verify(
    graph: Graph, metadata: Metadata, run: Run, samples: Sequence[Sample] = (), trace: Tracer | None = None
) -> Verification:
    """Raises Mismatch if `run` disagrees with `graph` on the samples, which by default are seeded.

    `trace` is for an artifact that convchain wrote, whose layers must then match too where NMS hides them.
    """
    samples, tolerance = samples or seeded_samples(graph, metadata), TOLERANCES[metadata.precision]
    results = [_judge(graph, metadata, run, sample) for sample in samples]
    if trace and (hidden := before_nms(graph)):
        layers = head_layers(graph)
        for inputs in (sample.mild_inputs or sample.inputs for sample in samples):
            tensors = trace(inputs, layers)
            if tensors and (found := first_divergence(graph, inputs, tensors, hidden, tolerance)).origin:
                raise Mismatch(f"a tensor before the NMS {_off_by(found.error, tolerance)}", hidden, inputs)
    done = [result for result in results if not result.not_run]
    if not done:
        return results[0]
    errors = {name: max(result.errors[name] for result in done) for name in graph.outputs}
    return Verification(errors, tolerance, sum(result.ties for result in done))


def seeded_samples(graph: Graph, metadata: Metadata) -> list[Sample]:
    """One at the model's own size. A dynamic graph gets a second, which shows a size that was baked in."""
    sizes = {name: metadata.default_sizes[name] for name in graph.symbols}
    # Smaller, to be quick, and by a different share for each symbol, so that swapped ones show.
    other = {name: size * 2 // (3 + index) or 2 for index, (name, size) in enumerate(sizes.items())}
    other = nearest_allowed(other, graph.size_rules) or sizes
    return [_telling_sample(graph, metadata, chosen) for chosen in ([sizes] if other == sizes else [sizes, other])]


def _judge(graph: Graph, metadata: Metadata, run: Run, sample: Sample) -> Verification:
    tolerance = TOLERANCES[metadata.precision]
    errors = _errors(graph, run(sample.inputs), sample, metadata)
    wrong = {name: int(np.count_nonzero(error > tolerance)) for name, error in errors.items()}
    unstable = dict.fromkeys(wrong, 0)
    has_steps = any(node.op.discontinuous for node in graph.nodes)
    if any(wrong.values()):
        strength = tolerance / 10 if has_steps else _ROUNDING
        for sign in (1, -1):
            shaken = reference.run(graph, sample.inputs, _shake(graph, sign * strength))
            for name, error in _errors(graph, shaken, sample, metadata).items():
                unstable[name] = max(unstable[name], int(np.count_nonzero(error > tolerance)))

    # A step's zeros are results like any other. Those of a saturated softmax say nothing.
    telling = {name: errors[name].size if has_steps else np.count_nonzero(y) for name, y in sample.expected.items()}
    chaotic = {name for name in errors if wrong[name] and 2 * unstable[name] > telling[name]}
    unexplained = {name for name in errors if wrong[name] > unstable[name]} - chaotic
    if failed := [name for name, error in errors.items() if name in unexplained or np.isinf(error).any()]:
        fault = _off_by(errors[failed[0]].max(), tolerance)
        raise Mismatch(f"output {failed[0]!r} {fault}", [graph.outputs[name] for name in failed], sample.inputs)
    if any(2 * wrong[name] > telling[name] or wrong[name] > unstable[name] for name in chaotic):
        return Verification(
            not_run="on these inputs, rounding alone changes most of the network's output", remedy="input"
        )
    if not _is_telling(sample.expected, metadata):
        return Verification(not_run="the network gives nothing to compare on these inputs", remedy="input")
    largest = {name: float(error.max(where=error <= tolerance, initial=0)) for name, error in errors.items()}
    return Verification(largest, tolerance, ties=sum(wrong.values()))


def _off_by(error: float, tolerance: float) -> str:
    if np.isinf(error):
        return "differs from the reference in where it is NaN"
    return f"is off by {error:.1e} of its scale (limit {tolerance:.0e})"


def _errors(graph: Graph, outputs: Arrays, sample: Sample, metadata: Metadata) -> Arrays:
    errors = {}
    for name, want in sample.expected.items():
        got = outputs.get(name)
        if got is None or (got.shape, got.dtype) != (want.shape, want.dtype):
            found = "missing" if got is None else f"{got.dtype}{list(got.shape)}"
            finding = f"output {name!r} is {found}, not {want.dtype}{list(want.shape)}"
            raise Mismatch(finding, [graph.outputs[name]], sample.inputs)
        errors[name] = output_errors(name, got, want, metadata.head, sample.inputs)
    return errors


def _telling_sample(graph: Graph, metadata: Metadata, sizes: Mapping[str, int]) -> Sample:
    noise = sample_inputs(graph, sizes)

    def at(contrast: float) -> Arrays:
        return {name: _as_photo(x, graph.inputs[name].shape, contrast, metadata) for name, x in noise.items()}

    for contrast in _CONTRASTS:
        expected = reference.run(graph, inputs := at(contrast))
        if _is_telling(expected, metadata):
            break
    return Sample(inputs, expected, at(1) if contrast > 1 else None)


def _as_photo(x: np.ndarray, declared: Shape, contrast: float, metadata: Metadata) -> np.ndarray:
    if x.dtype.kind != "f":
        return x
    how, values = metadata.preprocessing, (x - 0.5) * contrast + 0.5
    if how and x.ndim == 4 and len(metadata.inputs) == 1:
        per_channel = x.shape[3:] if is_channels_last(declared) else (x.shape[1], 1, 1)
        values = (values * 255 - np.resize(how.mean, per_channel)) * np.resize(how.scale, per_channel)
    return np.asarray(values, x.dtype)


def _is_telling(outputs: Arrays, metadata: Metadata) -> bool:
    """Whether the outputs hold more than zeros, NaN and filler rows."""
    values = [y[..., 2] > 0 if holds_ssd_rows(y, metadata.head) else y for y in outputs.values()]
    return any((np.isfinite(y) & (y != 0)).any() for y in values)


def _shake(graph: Graph, strength: float) -> reference.Observer:
    """Noise like rounding, but stronger. Opposite strengths push each near tie both ways."""
    rng = np.random.default_rng(0)

    def observe(node: Node, value: np.ndarray) -> np.ndarray:
        feeds_softmax = any(isinstance(reader.op, ops.Softmax) for reader in graph.readers[node])
        if not (feeds_softmax or isinstance(node.op, ops.Linear | ops.MatMul | ops.Exp | ops.Sigmoid | ops.Softmax)):
            return value
        typical = np.abs(value).mean()
        # Results of exp span many magnitudes, and each is rounded on its own scale.
        scale = typical if isinstance(node.op, ops.Linear | ops.MatMul) else value
        return (value + rng.uniform(-1, 1, value.shape) * strength * scale).astype(value.dtype)

    return observe
