"""`convchain.evaluate`. Whatever can be refused is, before the first photo runs."""

from collections.abc import Sequence
from contextlib import nullcontext
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from convchain.datasets.labels import BoxLabels
from convchain.datasets.reading import check_is_a_set, read_box_labels, read_class_labels
from convchain.errors import ConvchainError
from convchain.importers.imported import Note
from convchain.options import EVALUATION_OPTIONS, NMS_OPTIONS, Options, StrPath
from convchain.runtime import Runner
from convchain.runtime.results import is_classifier
from convchain.system.progress import Progress, silent
from convchain.system.staging import staged
from convchain.tools.evaluation.darknet_map import LOWEST_SCORE
from convchain.tools.evaluation.models import Entry, Given, entries_of, open_entry
from convchain.tools.evaluation.results import DetectorResult, Evaluation
from convchain.tools.evaluation.session import Session, check_can_be_judged

_PICTURE_SUFFIXES = (".png", ".svg")


def evaluate(
    models: Given | Sequence[Given],
    data: StrPath,
    *,
    max_drop: float | None = None,
    output: StrPath | None = None,
    threads: int | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Evaluation:
    """The accuracy of each model on the labelled photos in `data`. See docs/evaluation.md.

    A model is a `Model`, or the path of an artifact or a source. `output` is a picture of precision against recall.
    Drops beyond `max_drop` are listed in the result's `regressions`.
    """
    entries = entries_of(models if isinstance(models, Sequence) and not isinstance(models, str) else [models])
    chosen, picture = Options.parse(**options), Path(output) if output else None
    _check_options(entries, chosen, max_drop, picture)
    check_is_a_set(Path(data))
    notes: list[Note] = []
    with TemporaryDirectory(prefix="convchain-") as scratch:
        runners = _open_all(entries, Path(scratch), chosen, threads, notes, progress)
        session = _session(runners[0], Path(data), chosen, picture, notes, progress)
        names = [entry.name for entry in entries]
        pairs = [session.paired(runner.metadata, name) for runner, name in zip(runners, names, strict=True)]
        with staged(picture, session.labels.photos) if picture else nullcontext() as temporary:
            results = list(map(session.score, runners, pairs, names, strict=True))
            if temporary:
                from convchain.tools.evaluation.plotting import draw_curves

                draw_curves([result for result in results if isinstance(result, DetectorResult)], temporary)
    labels = session.labels
    unlabelled = labels.unlabelled if isinstance(labels, BoxLabels) else ()
    return Evaluation(results, len(labels.photos), unlabelled, session.damaged, list(dict.fromkeys(notes)), max_drop)


def _check_options(entries: Sequence[Entry], options: Options, max_drop: float | None, picture: Path | None) -> None:
    others = [name for name in options.given() if name not in EVALUATION_OPTIONS]
    options.refuse(*others, because="it is for conversions. Convert with it, and evaluate the result")
    if "darknet" not in [entry.importer for entry in entries]:
        options.refuse("dialect", because="none of the models is a .cfg")
    if options.conf is not None and options.conf < LOWEST_SCORE:
        raise ConvchainError(f"--conf must be at least {LOWEST_SCORE}, which is where the curve ends.")
    if max_drop is not None and not (isinstance(max_drop, Real) and 0 <= max_drop <= 100):
        raise ConvchainError(f"--max-drop must be from 0 to 100 points, not {max_drop!r}.")
    if max_drop is not None and len(entries) < 2:
        raise ConvchainError("--max-drop compares each model with the first. Give the source before its artifacts.")
    if picture and picture.suffix.lower() not in _PICTURE_SUFFIXES:
        raise ConvchainError(f"The curves go to a .png or .svg file, and {picture} is neither. For data, use --json.")


def _open_all(
    entries: Sequence[Entry],
    scratch: Path,
    options: Options,
    threads: int | None,
    notes: list[Note],
    progress: Progress,
) -> list[Runner]:
    """Artifacts are opened first, since their refusals come sooner than a source is converted."""
    runners = {}
    for index, entry in sorted(enumerate(entries), key=lambda item: not item[1].is_artifact):
        runners[index] = open_entry(entry, scratch / f"{index}.onnx", options, threads, notes, progress)
        check_can_be_judged(runners[index].metadata, entry.name)
    return [runners[index] for index in range(len(entries))]


def _session(
    first: Runner, data: Path, options: Options, picture: Path | None, notes: list[Note], progress: Progress
) -> Session:
    """The first model decides which kind of labels is read."""
    if not is_classifier(first.metadata):
        return Session(read_box_labels(data, progress), options, progress, notes)
    options.refuse(*NMS_OPTIONS, because="no detections are made")
    if picture:
        raise ConvchainError("-o does not apply: it draws precision against recall, which is for detectors.")
    return Session(read_class_labels(data), options, progress, notes)
