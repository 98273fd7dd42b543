"""What one process does with one case: check it on one route, or record its baseline."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from convchain.artifact.formats import FORMATS
from convchain.artifact.heads import HEADS
from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import BASELINE_SLACK, BASELINE_TOLERANCE, PRECISIONS
from convchain.errors import ConvchainError
from convchain.ir import reference
from convchain.ir.signature import Arrays
from convchain.loading import source_format
from convchain.model import Model
from convchain.options import DETECTION_OPTIONS, Options
from convchain.runtime.photo_inputs import photo_inputs, photo_pixels
from convchain.runtime.runner import Runner
from convchain.system.arrays import write_arrays
from convchain.system.paths import is_present
from convchain.system.staging import staged
from convchain.verification import Mismatch, Sample, seeded_samples
from convchain.verification.classes import with_ties_settled
from convchain.verification.comparison import output_errors, squeezed
from convchain.verification.reading_back import Interpreted, read_back
from convchain.verification.settings import differences, settings_of
from convchain.verification.written import verify_written
from convchain.version import VERSION
from convchain.zoo.cases import CASE_VERSION, EXPECTED, INFO, INPUTS, SETTINGS, Case
from convchain.zoo.report import Verdict

_WITHOUT_THRESHOLDS = dict.fromkeys(DETECTION_OPTIONS)


def check(case: Case, route: str, saving: dict[str, Any], scratch: Path) -> Verdict:
    """`saving` holds keywords for `Model.save`. Raises ConvchainError if the case itself is faulty."""
    if "refuse" in case.info:
        return _check_refusal(case, scratch)
    inputs, limit = case.inputs, case.info.get("tolerance", BASELINE_TOLERANCE) * BASELINE_SLACK.get(route, 1)
    format, fixed = FORMATS.get(route), dict[str, Any]()
    if format and format.fixed_shapes:
        fixed["input_shapes"] = {name: x.shape for name, x in inputs.items()}
    only_raw = bool(format and not format.decodes_boxes)
    if only_raw:
        fixed |= _WITHOUT_THRESHOLDS
    largest = 0.0
    for index, (options, expected) in enumerate(_views(case, only_raw)):
        try:
            model = case.load(**options | fixed)
        except ConvchainError as error:
            return _refused(case, route, error)
        if "names" in case.info and list(model.names) != case.info["names"]:
            return Verdict("wrong", f"the class names are {list(model.names)}, not {case.info['names']}")
        try:
            converted = _converted(model, route, scratch / f"model_{index}", saving, inputs)
            runs = {"": converted.run(inputs)}
        except ConvchainError as error:
            return _refused(case, route, error)
        if case.photo:
            runs[f"on {case.photo.name}, "] = _on_photo(converted, case.photo)
        for place, outputs in runs.items():
            settled = with_ties_settled(model.graph, model.metadata.layout, inputs, outputs, expected, limit)
            verdict = _compared(case.without_fillers(settled), expected, model.metadata, inputs, limit)
            if verdict.error is None:
                return Verdict("wrong", place + verdict.detail)
            largest = max(largest, verdict.error)
    if SETTINGS in case.info and (changed := differences(settings_of(case.load().metadata), case.info[SETTINGS])):
        return Verdict("wrong", "; ".join(changed.values()))
    return Verdict("right", error=largest)


def record(case: Case, scratch: Path) -> Verdict:
    """Write the reference's outputs, for the case's own input if it has one, and the model's settings."""
    if "refuse" in case.info or ("oracle" in case.info and is_present(case.folder / EXPECTED)):
        return Verdict("kept", "its baseline does not come from convchain")
    model, has_inputs = case.load(), is_present(case.folder / INPUTS)
    of_photo = _photo_inputs(model.metadata, case.photo) if case.photo else None
    inputs = case.inputs if has_inputs else of_photo or seeded_samples(model.graph, model.metadata)[0].inputs
    if of_photo and _compared(inputs, of_photo, Metadata(""), inputs, BASELINE_TOLERANCE).error is None:
        return Verdict("wrong", f'{INPUTS} is not what "run_photo" gives now. Delete it to record from the photo')
    outputs = model.run(inputs)
    if model.metadata.source_format == "darknet" and model.metadata.layout.outputs:
        for head in ["raw", "boxes"] if model.metadata.layout.has_nms else ["raw"]:  # detections alone show little
            outputs |= case.load(head=head, **_WITHOUT_THRESHOLDS).run(inputs)
    if unfit := [name for name, y in outputs.items() if np.isnan(y).any()]:
        return Verdict("wrong", f"{unfit[0]} holds NaN, which is no baseline. Put a realistic input in {INPUTS}")
    owners = case.info or {"about": f"Recorded with convchain {VERSION}."}
    info = {"format_version": None} | owners | {"format_version": CASE_VERSION, SETTINGS: settings_of(model.metadata)}
    with staged(case.folder / EXPECTED, model.files) as temporary:
        write_arrays(temporary, outputs)
        if not has_inputs:
            write_arrays(temporary.with_name(INPUTS), inputs)
        text = json.dumps(info, indent=1, ensure_ascii=False) + "\n"
        temporary.with_name(INFO).write_text(text, encoding="utf-8", errors="backslashreplace")
    return Verdict("recorded")


def paired_recording(recorded: Arrays, outputs: Arrays, format: str) -> Arrays:
    """The recording of a model of that `format`, under the names and in the shapes of the outputs that it covers."""
    if list(outputs) == ["output"] and list(recorded) == ["raw_0"]:  # a Darknet model without a head
        recorded = {"output": recorded["raw_0"]}
    reshaped = {  # Darknet's own flat outputs have no shape
        name: recorded[name].reshape(y.shape)
        for name, y in outputs.items()
        if format == "darknet" and name in recorded and squeezed(recorded[name].shape) == squeezed(y.shape)
    }
    return recorded | reshaped


def _compared(outputs: Arrays, expected: Arrays, metadata: Metadata, inputs: Arrays, limit: float) -> Verdict:
    expected = paired_recording(expected, outputs, metadata.source_format)
    if set(outputs) != set(expected):
        return Verdict("wrong", f"the outputs are {list(outputs)}, not {list(expected)}")
    largest = 0.0
    for name, want in expected.items():
        got = outputs[name]
        if got.shape != want.shape and "image" not in metadata.layout.columns(name):
            return Verdict("wrong", f"{name} has the shape {list(got.shape)}, not {list(want.shape)}")
        error = float(output_errors(name, got, want, metadata.head, inputs).max(initial=0))
        if error > limit:
            return Verdict("wrong", f"{name} is off by {error:.1e} of its scale (limit {limit:.0e})")
        largest = max(largest, error)
    return Verdict("right", error=largest)


def _views(case: Case, only_raw: bool) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """Options to load the model with, and the outputs to expect then. A Darknet baseline may cover several heads."""
    expected = case.expected
    raw = {name: y for name, y in expected.items() if name.startswith("raw_")}
    if source_format(case.model_file) != "darknet" or not raw:
        yield {}, expected
        return
    yield {"head": "raw", **_WITHOUT_THRESHOLDS}, raw
    if only_raw:
        return
    rest = {name: y for name, y in expected.items() if name not in raw}
    boxes = {name: y for name, y in rest.items() if name in HEADS["boxes"].outputs}
    if boxes and len(boxes) < len(rest):  # recorded beside the detections of an NMS
        yield {"head": "boxes", **_WITHOUT_THRESHOLDS}, boxes
        yield {}, {name: y for name, y in rest.items() if name not in boxes}
    elif rest:
        yield {}, rest


def _converted(
    model: Model, route: str, stem: Path, saving: dict[str, Any], inputs: Arrays
) -> Model | Runner | Interpreted:
    """What must give the baseline.

    In a reduced precision no limit on that could tell rounding from a fault. The artifact is then verified on the
    case's inputs, against the reference, which must give the baseline.
    """
    if route == "reference":
        return model
    conversion = model.save(stem.with_suffix(FORMATS[route].suffix), **saving)
    if not PRECISIONS[conversion.metadata.precision].is_reduced:
        return read_back(conversion.path)
    sample = Sample.of(model.graph, reference.checked(model.graph, inputs)[0])
    if (found := verify_written(model.graph, conversion.metadata, conversion.path, lambda: [sample])).not_run:
        raise ConvchainError(str(found))
    return model


def _on_photo(converted: Model | Runner | Interpreted, photo: Path) -> Arrays:
    if isinstance(converted, Runner):
        return converted.run_photo(photo)
    return converted.run(_photo_inputs(converted.metadata, photo))


def _photo_inputs(metadata: Metadata, photo: Path) -> Arrays:
    return photo_inputs(metadata, photo_pixels(metadata, photo), Options())[0]


def _refused(case: Case, route: str, error: ConvchainError) -> Verdict:
    """Wrong numbers are never excused, though verification reports them as a refusal."""
    if isinstance(error.__cause__, Mismatch) or isinstance(error, Mismatch):
        return Verdict("wrong", str(error))
    return Verdict("excused" if case.may_refuse(route) else "refused", str(error))


def _check_refusal(case: Case, scratch: Path) -> Verdict:
    model_file = case.model_file
    try:
        case.load().save(scratch / "model.onnx")
    except ConvchainError as error:
        message = " ".join(str(error).replace(str(model_file.parent), "").lower().split())
        for words in case.info["refuse"]:
            if not any(str(word).lower() in message for word in (words if isinstance(words, list) else [words])):
                return Verdict("wrong", f"the refusal names none of {words}: {error}")
        return Verdict("right")
    return Verdict("wrong", "it was accepted, but must be refused")
