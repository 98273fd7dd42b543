"""Opens what `eval` compares: sources, each with any number of weights files, and artifacts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from convchain.artifact.formats import format_of
from convchain.errors import ConvchainError
from convchain.importers import IMPORTERS, SOURCE_FORMATS
from convchain.importers.files import MAX_WEIGHT_BYTES, checked_size
from convchain.importers.imported import Note
from convchain.loading import WEIGHT_SUFFIXES, load, source_format, with_photo_options
from convchain.model import Model
from convchain.options import NMS_OPTIONS, Options, StrPath
from convchain.runtime import Runner
from convchain.system.progress import Progress
from convchain.tools.evaluation.darknet_map import LOWEST_SCORE

type Given = StrPath | Model


@dataclass(frozen=True)
class Entry:
    """A model to evaluate."""

    path: Path
    weights: Path | None = None
    loaded: Model | None = None

    @property
    def name(self) -> str:
        return str(self.weights or self.path)

    @property
    def is_artifact(self) -> bool:
        format = format_of(self.path)
        return bool(not self.loaded and format and (format.engine or format.describe))

    @property
    def importer(self) -> str | None:
        """If it is a source that has yet to be read."""
        return None if self.loaded or self.is_artifact else source_format(self.path)


def entries_of(given: Sequence[Given]) -> list[Entry]:
    """Weights belong to the source before them, so that the checkpoints of a training run can be compared."""
    entries: list[Entry] = []
    for item in given:
        if isinstance(item, Model):
            entries.append(Entry(item.files[0], loaded=item))
            continue
        if not isinstance(item, StrPath):
            raise ConvchainError(f"A model to evaluate is a path or a Model, not {type(item).__name__}.")
        checked_size(path := Path(item), MAX_WEIGHT_BYTES)
        if path.suffix.lower() not in WEIGHT_SUFFIXES:
            entries.append(Entry(path))
        elif entries and entries[-1].importer:
            source = entries[-1] if entries[-1].weights else entries.pop()
            entries.append(replace(source, weights=path))
        else:
            raise ConvchainError(f"{path} holds weights. Put the model's .cfg or .prototxt directly before it.")
    if not entries:
        raise ConvchainError("Give at least one model to evaluate.")
    return entries


def open_entry(
    entry: Entry, scratch: Path, options: Options, threads: int | None, notes: list[Note], progress: Progress
) -> Runner:
    """A source runs in onnxruntime, from the file `scratch`, which is verified like any conversion."""
    progress(f"Opening {entry.name}", 0, 0)
    runner = _as_it_is(entry.path, threads) if entry.is_artifact else None
    if not runner:
        model = entry.loaded or _load(entry, options, progress)
        notes += model.notes
        runner = Runner(model.to_onnx(scratch, progress=progress), threads)
        if not entry.loaded:
            return runner  # loading has applied the photo options
    return runner.with_metadata(with_photo_options(runner.metadata, options, notes)[0])


def _as_it_is(path: Path, threads: int | None) -> Runner | None:
    """None for an old ONNX file that onnxruntime refuses, since importing may repair it."""
    try:
        return Runner(path, threads)
    except ConvchainError:
        if path.suffix.lower() not in SOURCE_FORMATS:
            raise
        return None


def _load(entry: Entry, options: Options, progress: Progress) -> Model:
    taken = set(IMPORTERS[source_format(entry.path)].options) - set(NMS_OPTIONS)
    chosen = {name: value for name, value in options.given().items() if name in taken}
    model = load(entry.path, entry.weights, progress=progress, **chosen)
    if entry.importer == "darknet" and model.metadata.head and not model.metadata.nms:
        # Scores from a tree of classes need their objectness, which only the graph's own NMS reads.
        chosen |= {"head": "nms", "conf": LOWEST_SCORE, "iou": options.iou}
        model = load(entry.path, entry.weights, progress=progress, **chosen)
    return model
