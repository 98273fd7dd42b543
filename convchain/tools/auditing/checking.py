"""Loads the source as the artifact was made, runs both, and explains a difference."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from numpy.typing import ArrayLike

from convchain.artifact.formats import format_name
from convchain.artifact.heads import DARKNET_HEADS, HEADS
from convchain.artifact.precisions import PRECISIONS
from convchain.errors import ConvchainError, MissingWeights
from convchain.ir.layers import before_nms
from convchain.ir.signature import Arrays, Trace, checked_inputs
from convchain.loading import load, source_format
from convchain.model import Model
from convchain.options import DETECTION_OPTIONS, NMS_OPTIONS, Options, StrPath
from convchain.runtime.photo_inputs import photo_inputs, photo_pixels
from convchain.runtime.photos import Photo
from convchain.system.arrays import ARRAY_SUFFIXES, read_inputs
from convchain.system.progress import Progress, silent
from convchain.tools.auditing.artifact import Artifact, paired
from convchain.tools.auditing.settings import compare_settings
from convchain.verification import Mismatch, Run, Sample, Verification, extreme_samples, seeded_samples, verify
from convchain.verification.divergence import first_divergence
from convchain.verification.half import check_range
from convchain.verification.results import Coverage

type Inputs = Mapping[str, ArrayLike] | Photo | Sequence[StrPath]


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
    artifact, given, refusals = Artifact(Path(against)), Options.parse(**options), []
    for source in _readings(Path(path), weights, artifact, given, progress):
        progress("Verifying", 0, 0)
        model = _as_deployed(source, artifact)
        samples = seeded_samples(model.graph, model.metadata) if inputs is None else [_users_sample(model, inputs)]
        outputs = artifact.run(samples[0].inputs)
        pairs = {name: theirs for name, (theirs, _) in paired(outputs, samples[0].expected).items()}
        if len(pairs) == len(model.outputs):
            extremes = extreme_samples(model.graph, model.metadata) if artifact.has_fp16 and inputs is None else []
            verification = _verified(model, artifact, samples, extremes, progress)
            notes = _notes(model, artifact) + _checked_settings(source, artifact, given)
            notes += [f"its output {name!r} was not checked" for name in outputs if name not in pairs.values()]
            return Audit(verification, pairs, notes)
        refusals.append(_shapes(samples[0].expected))
    raise ConvchainError(
        f"The outputs cannot be paired by shape. {against} gives {_shapes(outputs)}, and the model gives "
        f"{'; or '.join(refusals)}. Give the artifact's --head, or cut the model at the same layers with --outputs."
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
        if not made.nms or made.head == "ssd":  # 0.1.0 recorded thresholds that it could not apply
            overridden += NMS_OPTIONS
        options = {name: value for name, value in made.options.items() if name not in overridden} | options
    if format == "darknet" and made.head in DARKNET_HEADS:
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
    yield _with_ssd_thresholds(model, made.options, given)
    for head in DARKNET_HEADS if model.raw else ():
        if head != model.metadata.head and not HEADS[head].has_nms:  # another converter's NMS has rules of its own
            thresholds = {} if HEADS[head].outputs else dict.fromkeys(DETECTION_OPTIONS)
            yield load(path, weights, progress=progress, head=head, **options | thresholds)


def _with_ssd_thresholds(model: Model, recorded: Mapping[str, Any], given: Options) -> Model:
    """Those of the conversion, as far as the net's own NMS allows them. They change nothing in an SSD's graph."""
    rule, limits = model.metadata.nms, model.metadata.graph_nms
    if not (model.metadata.head == "ssd" and rule and limits):
        return model
    chosen = {**recorded, **given.given()}
    conf, max_det = chosen.get("conf", rule.conf), chosen.get("max_det", rule.max_det)
    rule = replace(rule, conf=max(conf, limits.conf), max_det=min(max_det, limits.max_det))
    return replace(model, metadata=replace(model.metadata, nms=rule))


def _users_sample(model: Model, inputs: Inputs) -> Sample:
    arrays, _ = checked_inputs(_as_arrays(model, inputs), model.inputs, model.metadata.size_rules)
    return Sample.of(model.graph, arrays)


def _as_arrays(model: Model, inputs: Inputs) -> Mapping[str, ArrayLike]:
    if isinstance(inputs, Mapping):
        return inputs
    if isinstance(inputs, StrPath | Sequence):
        files = [Path(inputs)] if isinstance(inputs, StrPath) else list(map(Path, inputs))
        if len(files) != 1 or files[0].suffix.lower() in ARRAY_SUFFIXES:
            return read_inputs(list(model.inputs), files)
        inputs = files[0]
    return photo_inputs(model.metadata, photo_pixels(model.metadata, inputs), Options())[0]


def _as_deployed(model: Model, artifact: Artifact) -> Model:
    """With the artifact's precision and, if it says how, its way of preparing photos."""
    made = artifact.metadata
    how = made.preprocessing or model.metadata.preprocessing
    return replace(
        model,
        metadata=replace(model.metadata, precision=made.precision, quantization=made.quantization, preprocessing=how),
    )


def _verified(
    model: Model, artifact: Artifact, samples: list[Sample], extremes: list[Sample], progress: Progress
) -> Verification:
    graph, metadata = model.graph, model.metadata
    precision = PRECISIONS[metadata.precision].in_format(format_name(artifact.path))
    expected = {id(sample.inputs): sample.expected for sample in samples + extremes}

    def under_our_names(run: Run, inputs: Arrays) -> Arrays:
        want = expected[id(inputs)]
        return {name: y.astype(want[name].dtype) for name, (_, y) in paired(run(inputs), want).items()}

    def trace(inputs: Arrays, layers: Collection[str]) -> Trace | None:
        if _has_same_layers(artifact, metadata.source_format):
            return artifact.trace(inputs, () if _changed_sources(model, artifact) else layers)  # they may be renumbered
        # Ours from another format still decode in fp32, but may reach their NMS by other steps.
        return artifact.trace(inputs) if artifact.metadata.sources and not before_nms(graph) else None

    run, rounded = partial(under_our_names, artifact.run), partial(under_our_names, artifact.run_rounded)
    try:
        if precision.check:
            found = resolve_name(precision.check)(graph, metadata, artifact.path, samples)
            return Coverage(unchecked=["its accuracy against fp32, which `convchain eval` measures"]).added_to(found)
        coverage = check_range(graph, metadata, rounded, artifact.trace, extremes)
        is_onnx = format_name(artifact.path) == "onnx"
        return coverage.added_to(
            verify(graph, metadata, run, samples, trace, rounded if precision.is_reduced else None, is_onnx=is_onnx)
        )
    except Mismatch as mismatch:
        progress("Comparing layers", 0, 0)
        lines = [f"{artifact.path} differs from {model.files[0]}: {mismatch.finding}."]
        lines.append(mismatch.cause or _where(model, artifact, mismatch, precision.layer_tolerance))
        lines += [f"Note that {note}." for note in _notes(model, artifact)]
        raise ConvchainError("\n".join(lines)) from mismatch


def _checked_settings(model: Model, artifact: Artifact, given: Options) -> list[str]:
    """Notes on the differences that the options of its conversion explain. Raises ConvchainError for others."""
    if not artifact.metadata.sources:  # another converter's, which has no settings
        return []
    is_edited = _has_same_layers(artifact, model.metadata.source_format) and bool(_changed_sources(model, artifact))
    faults, others = compare_settings(artifact.metadata, model.metadata, given.given(), is_edited)
    if faults:
        raise ConvchainError(
            f"{artifact.path} computes what {model.files[0]} does, but {'; '.join(faults)}. Convert the model again. "
            "If an option such as --names or --letterbox chose this, give it here too."
        )
    return [f"the artifact differs from the model, as an option of its conversion may have chosen: {x}" for x in others]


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
    if made.random_weights:
        notes.append("the artifact has random weights")
    return notes


def _shapes(arrays: Arrays) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
