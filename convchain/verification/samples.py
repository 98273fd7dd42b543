"""The inputs on which artifacts are checked, each with what the reference makes of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.artifact.quantization import Quantization
from convchain.ir import Graph, Node, reference
from convchain.ir.images import IMAGE_INFO, TO_CHANNELS_FIRST, channels_first, is_channels_last
from convchain.ir.layers import backbone
from convchain.ir.rewrites.precision import SAFE_HALF, peak
from convchain.ir.samples import Tone, sample_inputs
from convchain.ir.signature import Arrays, nearest_allowed
from convchain.verification.results import Calibration

# Trained detectors find nothing in mild noise. Harsher noise makes them see things.
_HARSH_CONTRASTS = (4, 16, 64)


@dataclass(frozen=True)
class Sample:
    inputs: Arrays
    expected: Arrays
    peaks: Mapping[Node, float] = field(default_factory=dict)  # each tensor's largest finite magnitude
    mild_inputs: Arrays | None = None  # the same at a photo's contrast, for checks that need no detections

    @classmethod
    def of(cls, graph: Graph, inputs: Arrays) -> Sample:
        peaks = {node: peak(inputs[name]) for name, node in graph.inputs.items()}

        def measure(node: Node, value: np.ndarray) -> np.ndarray:
            peaks[node] = peak(value)
            return value

        return cls(inputs, reference.run(graph, inputs, measure), peaks)

    def first_beyond(self, graph: Graph, limit: float) -> Node | None:
        """The first tensor up to the last weights that passes `limit`."""
        early = backbone(graph)
        return next((node for node, value in self.peaks.items() if node in early and value > limit), None)


@dataclass(frozen=True)
class Rewritten:
    """A graph in the precision in which it will be written."""

    graph: Graph
    kept_in_fp32: Sequence[Node] = ()  # the nodes whose values that precision cannot hold
    extremes: Sequence[Sample] = ()  # that reach what seeded ones do not: the limits of fp16, or detections in int8
    quantization: Quantization | None = None
    measure: Callable[[Path], Calibration] | None = None  # compares the written file with fp32


def seeded_samples(graph: Graph, metadata: Metadata) -> list[Sample]:
    """One at the model's own size. A dynamic graph gets a second, which shows a size that was baked in.

    A graph with inputs of one boolean each gets another, with all of those negated.
    """
    sizes = _own_sizes(graph, metadata)
    # Smaller, to be quick, and by a different share for each symbol, so that swapped ones show.
    other = {name: size * 2 // (3 + index) or 2 for index, (name, size) in enumerate(sizes.items())}
    other = nearest_allowed(other, graph.size_rules) or sizes
    samples = [_informative_sample(graph, metadata, x) for x in ([sizes] if other == sizes else [sizes, other])]
    inputs = samples[0].inputs
    if negated := {name: np.asarray(~x) for name, x in inputs.items() if x.dtype == bool and x.size == 1}:
        samples.append(Sample.of(graph, inputs | negated))
    return samples


def extreme_samples(graph: Graph, metadata: Metadata) -> list[Sample]:
    """Inputs from the model's real range that make its tensors large: noise at full contrast, white and black.

    A model that does not say how photos are prepared may take 0 to 1, 0 to 255, or those less their mean.
    """
    sizes, harsh = _own_sizes(graph, metadata), _contrast(_HARSH_CONTRASTS[-1], clipped=True)
    if _photo_input(graph, metadata) or not any(x.dtype.startswith("float") for x in graph.inputs.values()):
        tones: list[Tone] = [harsh, np.ones_like, np.zeros_like]
        choices = [_inputs(graph, metadata, sizes, tone) for tone in tones]
    else:
        white: Tone = np.ones_like
        guesses = [(_contrast(1), (0, 1)), (harsh, (0, 255)), (white, (0, 255)), (harsh, (-128, 127))]
        choices = [sample_inputs(graph, sizes, tone=tone, span=span) for tone, span in guesses]
    return [Sample.of(graph, inputs) for inputs in choices]


def is_informative(outputs: Arrays, metadata: Metadata) -> bool:
    """Whether the outputs hold more than zeros, NaN and filler rows."""
    head = metadata.layout
    values = [head.split(name, y)["score"] > 0 if head.has_nms else y for name, y in outputs.items()]
    return any((np.isfinite(y) & (y != 0)).any() for y in values)


def _own_sizes(graph: Graph, metadata: Metadata) -> dict[str, int]:
    return {name: metadata.default_sizes[name] for name in graph.symbols}


def _informative_sample(graph: Graph, metadata: Metadata, sizes: Mapping[str, int]) -> Sample:
    """Noise, whose contrast rises until the outputs hold something to compare."""

    def at(contrast: float, clipped: bool = False) -> Sample:
        return Sample.of(graph, _inputs(graph, metadata, sizes, _contrast(contrast, clipped)))

    mild = sample = at(1)
    for contrast in _HARSH_CONTRASTS:
        if is_informative(sample.expected, metadata):
            break
        sample = at(contrast)
        if metadata.precision == "fp16" and sample.first_beyond(graph, SAFE_HALF):
            sample = at(contrast, clipped=True)  # fp16 need not hold what no photo can cause
    return sample if sample is mild else replace(sample, mild_inputs=mild.inputs)


def _contrast(factor: float, clipped: bool = False) -> Tone:
    def tone(noise: np.ndarray) -> np.ndarray:
        stretched = (noise - 0.5) * factor + 0.5
        return stretched.clip(0, 1) if clipped else stretched

    return tone


def _inputs(graph: Graph, metadata: Metadata, sizes: Mapping[str, int], tone: Tone) -> Arrays:
    inputs = sample_inputs(graph, sizes, tone=tone)
    if metadata.preprocessing and (name := _photo_input(graph, metadata)):
        inputs[name] = pixels = inputs[name] * 255
        planes = pixels.transpose(TO_CHANNELS_FIRST) if is_channels_last(graph.inputs[name].shape) else pixels
        metadata.preprocessing.normalise(planes)
    return inputs


def _photo_input(graph: Graph, metadata: Metadata) -> str | None:
    """The input of floats for which the metadata says how photos are prepared."""
    for name, node in graph.inputs.items():
        if node.rank > 1 and name != IMAGE_INFO:
            is_image = node.rank == 4 and isinstance(channels_first(node.shape)[1], int)
            return name if metadata.preprocessing and is_image and node.dtype.startswith("float") else None
    return None
