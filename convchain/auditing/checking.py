"""Loads the source as the artifact was made, runs both, and explains a difference."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from convchain.arrays import ARRAY_SUFFIXES, read_inputs
from convchain.auditing.artifact import Artifact, paired
from convchain.divergence import first_divergence
from convchain.errors import ConvchainError, MissingWeights
from convchain.ir.layers import before_nms
from convchain.ir.signature import Arrays, Trace, checked_inputs
from convchain.loading import load, source_format
from convchain.model import Model
from convchain.options import HEADS, Options, StrPath
from convchain.progress import Progress, silent
from convchain.runtime.photos import Photo, read_photo
from convchain.runtime.runner import photo_inputs
from convchain.verify import TOLERANCES, Mismatch, Sample, Verification, seeded_samples, verify

# A fault may start small and grow, so layers are held to a tighter limit than outputs.
_LAYER_STRICTNESS = {"fp32": 10, "fp16": 1}

Inputs = Mapping[str, ArrayLike] | Photo | Sequence[StrPath]


@dataclass(frozen=True)
class Audit:
    verification: Verification
    pairs: Mapping[str, str]  # the artifact's name for each of the model's outputs
    notes: Sequence[str]


def audit(
    path: StrPath,
    weights: StrPath | None = None,
    *,
    against: StrPath,
    inputs: Inputs | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Audit:
    """Check that the artifact `against` computes what the model does. Raises ConvchainError if not.

    `inputs` are arrays by name, a photo, or files of arrays; by default they are seeded. The options are those
    of `convchain.load`. What they leave open is taken from the artifact.
    """
    progress(f"Opening {Path(against).name}", 0, 0)
    artifact, refusals = Artifact(Path(against)), []
    for model in _readings(Path(path), weights, artifact, Options.parse(**options), progress):
        progress("Verifying", 0, 0)
        samples = seeded_samples(model.graph, model.metadata) if inputs is None else [_users_sample(model, inputs)]
        outputs = artifact.run(samples[0].inputs)
        pairs = {name: theirs for name, (theirs, _) in paired(outputs, samples[0].expected).items()}
        if len(pairs) == len(model.outputs):
            notes = _notes(model, artifact)
            notes += [f"its output {name!r} was not checked" for name in outputs if name not in pairs.values()]
            return Audit(_verified(model, artifact, samples, progress), pairs, notes)
        refusals.append(_shapes(samples[0].expected))
    raise ConvchainError(
        f"The outputs cannot be paired by shape. {against} gives {_shapes(outputs)}, and the model gives "
        f"{'; or '.join(refusals)}. Cut the model at the same layers with --outputs."
    )


def _readings(
    path: Path, weights: StrPath | None, artifact: Artifact, given: Options, progress: Progress
) -> Iterator[Model]:
    """The ways of loading the model that might be the artifact's, likeliest first."""
    made, format = artifact.metadata, source_format(path)
    options = given.given()
    chose_shapes = bool(given.size or given.batch or given.input_shapes)
    if _has_same_layers(artifact, format):
        overridden = ["random_weights"] + ["size", "batch", "input_shapes"] * chose_shapes
        options = {name: value for name, value in made.options.items() if name not in overridden} | options
    if format == "darknet" and made.head in HEADS:
        options.setdefault("head", made.head)

    try:
        model = load(path, weights, progress=progress, **options)
    except MissingWeights:
        if not made.random_weights:
            raise
        options["random_weights"] = True  # only now, so that noise never passes for the weights beside the model
        model = load(path, weights, progress=progress, **options)
    shapes = artifact.input_shapes(model)
    if not chose_shapes and any(model.inputs[name].shape != shape for name, shape in shapes.items()):
        options |= {"size": None, "batch": None, "input_shapes": shapes}
        model = load(path, weights, progress=progress, **options)
    yield model
    if model.raw:
        for head in ("raw", "packed"):
            yield load(path, weights, progress=progress, head=head, **options)


def _users_sample(model: Model, inputs: Inputs) -> Sample:
    arrays, _ = checked_inputs(_as_arrays(model, inputs), model.inputs, model.metadata.size_rules)
    return Sample(arrays, model.run(arrays))


def _as_arrays(model: Model, inputs: Inputs) -> Mapping[str, ArrayLike]:
    if isinstance(inputs, Mapping):
        return inputs
    if isinstance(inputs, StrPath | Sequence):
        files = [Path(inputs)] if isinstance(inputs, StrPath) else list(map(Path, inputs))
        if len(files) != 1 or files[0].suffix.lower() in ARRAY_SUFFIXES:
            return read_inputs(list(model.inputs), files)
        inputs = files[0]
    return photo_inputs(model.metadata, read_photo(inputs), Options())[0]


def _verified(model: Model, artifact: Artifact, samples: list[Sample], progress: Progress) -> Verification:
    expected = {id(sample.inputs): sample.expected for sample in samples}

    def run(inputs: Arrays) -> Arrays:
        want = expected[id(inputs)]
        return {name: y.astype(want[name].dtype) for name, (_, y) in paired(artifact.run(inputs), want).items()}

    def trace(inputs: Arrays, layers: Collection[str]) -> Trace | None:
        if not _has_same_layers(artifact, model.metadata.source_format):
            return None
        return artifact.trace(inputs, () if _changed_sources(model, artifact) else layers)  # layers may be renumbered

    precision = artifact.metadata.precision
    try:
        return verify(model.graph, replace(model.metadata, precision=precision), run, samples, trace)
    except Mismatch as mismatch:
        progress("Comparing layers", 0, 0)
        lines = [f"{artifact.path} differs from {model.files[0]}: {mismatch.finding}."]
        lines.append(_where(model, artifact, mismatch, TOLERANCES[precision] / _LAYER_STRICTNESS[precision]))
        lines += [f"Note that {note}." for note in _notes(model, artifact)]
        raise ConvchainError("\n".join(lines)) from mismatch


def _where(model: Model, artifact: Artifact, mismatch: Mismatch, tolerance: float) -> str:
    tensors = artifact.trace(mismatch.inputs)
    if tensors is None:
        return "A module for this target does not show its layers, so the first that diverges is not known."
    found = first_divergence(model.graph, mismatch.inputs, tensors, mismatch.nodes, tolerance)
    doubt = f" It keeps no result of {', '.join(found.hidden)}, so the fault may lie there." if found.hidden else ""
    if not found.origin:
        return f"No layer whose result the artifact keeps diverges.{doubt}"
    return (
        f"The first layer that diverges: {found.origin}. "
        f"The artifact's closest tensor, {found.closest!r}, is off by {found.error:.1e} of its scale.{doubt}"
    )


def _has_same_layers(artifact: Artifact, format: str) -> bool:
    """Whether convchain made it from a file of the model's `format`. Others decode boxes in steps of their own."""
    return bool(artifact.metadata.sources) and artifact.metadata.source_format == format


def _changed_sources(model: Model, artifact: Artifact) -> list[str]:
    return [name for name, digest in artifact.metadata.sources.items() if digest not in model.metadata.sources.values()]


def _notes(model: Model, artifact: Artifact) -> list[str]:
    made, notes = artifact.metadata, []
    others, same_layers = _changed_sources(model, artifact), _has_same_layers(artifact, model.metadata.source_format)
    if others and same_layers:
        notes.append(
            f"the artifact was made from other files than these: its {' and '.join(others)} had other contents"
        )
    shows_layers = same_layers and made.target.get("kind", "llvm") == "llvm"
    if before_nms(model.graph) and not shows_layers:
        notes.append("its layers cannot be compared, so a fault in a head that finds nothing here would not show")
    if made.random_weights:
        notes.append("the artifact has random weights")
    return notes


def _shapes(arrays: Arrays) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
