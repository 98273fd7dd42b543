"""The table of what a run can write, and the choice among them by `-o` and `--format`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO

from convchain.datasets.coco import CocoLabels
from convchain.datasets.yolo import label_files_of
from convchain.errors import ConvchainError
from convchain.importers.imported import Note
from convchain.options import checked_choice
from convchain.runtime import Runner
from convchain.runtime.video import ENCODINGS
from convchain.system.staging import is_among, staged, staged_folder
from convchain.tools.running.coco_ids import CocoIds, ids_by_convention, ids_of_annotations
from convchain.tools.running.json_writers import CocoWriter, ResultsWriter
from convchain.tools.running.sources import Source
from convchain.tools.running.writers import (
    PICTURE_SUFFIXES,
    LabelWriter,
    PictureWriter,
    Writer,
    label_name,
    picture_name,
)

STANDARD_OUTPUT = Path("-")

_FOLDER = ""  # in place of a suffix


@dataclass(frozen=True)
class Context:
    """What writers need to know of the run."""

    runner: Runner
    sources: Sequence[Source]
    annotations: CocoLabels | None  # if the sources came from such a file
    stdout: TextIO
    errors: dict[Path, str]
    notes: list[Note]

    def coco_ids(self) -> CocoIds:
        if self.annotations:
            return ids_of_annotations(self.annotations, self.runner.metadata, self.runner.path)
        return ids_by_convention(self.sources, self.runner.metadata, self.notes)

    def target(self, path: Path) -> Path | TextIO:
        return self.stdout if path == STANDARD_OUTPUT else path


@dataclass(frozen=True, eq=False)
class Kind:
    """A kind of output."""

    suffixes: tuple[str, ...]
    open: Callable[[Path, Context], Writer] | None  # None for the network's own outputs
    format: str | None = None  # the `--format` that chooses it. The first kind with a suffix needs none
    needs_boxes: bool = False
    draws: bool = False
    holds_one: Literal["photo", "video"] | None = None
    name_of: Callable[[Source], str] | None = None  # in a folder


JSON = Kind((".json",), lambda path, run: ResultsWriter(run.target(path), run.errors), "json")
COCO = Kind((".json",), lambda path, run: CocoWriter(run.target(path), run.coco_ids()), "coco", needs_boxes=True)
PICTURE = Kind(PICTURE_SUFFIXES, lambda path, _: PictureWriter(lambda _: path), draws=True, holds_one="photo")
VIDEO = Kind(tuple(ENCODINGS), PICTURE.open, draws=True, holds_one="video")
PICTURES = Kind(
    (_FOLDER,),
    lambda path, _: PictureWriter(lambda source: path / picture_name(source)),
    draws=True,
    name_of=picture_name,
)
YOLO = Kind(
    (_FOLDER,),
    lambda path, run: LabelWriter(path, first_class=int(run.runner.metadata.layout.has_background)),
    "yolo",
    needs_boxes=True,
    name_of=label_name,
)
ARRAYS = Kind((".npz",), None, holds_one="photo")

KINDS = (JSON, COCO, PICTURE, VIDEO, PICTURES, YOLO, ARRAYS)
FORMATS = {kind.format: kind for kind in KINDS if kind.format}


def chosen_outputs(paths: Sequence[Path], formats: Sequence[str]) -> dict[Path, Kind]:
    """Each `--format` applies to the one output that can hold it. With no outputs, JSON goes to standard output."""
    wanted = [FORMATS[checked_choice("format", name.lower(), FORMATS)] for name in dict.fromkeys(formats)]
    if not paths and wanted and ".json" in wanted[0].suffixes:
        paths = [STANDARD_OUTPUT]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ConvchainError("The same output is given twice. Give each -o its own.")
    outputs = {path: _default_kind(path) for path in paths}
    for kind in wanted:
        fitting = [path for path in paths if outputs[path].suffixes == kind.suffixes]
        holder = "folder" if kind.name_of else ".json file"
        if any(other is not kind and other.suffixes == kind.suffixes for other in wanted):
            raise ConvchainError(f"Two formats are given for one {holder}. Run a command for each.")
        if not fitting:
            raise ConvchainError(f"--format {kind.format} is written to a {holder}. Give one with -o.")
        if kind.name_of and len(fitting) > 1:
            raise ConvchainError(f"--format {kind.format} would fill all {len(fitting)} folders alike. Give -o one.")
        outputs |= dict.fromkeys(fitting, kind)
    return outputs


def _default_kind(path: Path) -> Kind:
    suffix = ".json" if path == STANDARD_OUTPUT else _FOLDER if path.is_dir() else path.suffix.lower()
    if kind := next((kind for kind in KINDS if suffix in kind.suffixes), None):
        return kind
    known = dict.fromkeys(suffix for kind in KINDS for suffix in kind.suffixes if suffix)
    raise ConvchainError(
        f"The output must be a folder or end in one of {', '.join(known)}, and {path} does not. "
        "If you mean a folder with a dot in its name, make it first."
    )


def check_room(outputs: Mapping[Path, Kind], sources: Sequence[Source]) -> None:
    """Refuses an output that cannot hold what the sources give, or only at a loss."""
    for path, kind in outputs.items():
        if kind.holds_one and len(sources) > 1:
            raise ConvchainError(f"{path} is for one {kind.holds_one}. For several, give -o a .json or a folder.")
        if kind.holds_one and (is_video := sources[0].is_video) != (kind.holds_one == "video"):
            what, suffix = ("video", ".mp4") if is_video else ("photo", ".png")
            raise ConvchainError(f"{sources[0].path} is a {what}, which {path} cannot hold. Give -o a {suffix} file.")
        if kind is YOLO:
            _spare_labels(path, sources)
        owners: dict[str, Source] = {}
        for source in sources:
            if kind.name_of and (owner := owners.setdefault(name := kind.name_of(source), source)) is not source:
                raise ConvchainError(
                    f"{owner.path} and {source.path} would both be written as {path / name}. Rename one."
                )


def _spare_labels(folder: Path, sources: Sequence[Source]) -> None:
    """Those that training and `eval` would read may have taken days to draw."""
    photos = [source for source in sources if not source.is_video and (folder / label_name(source)).is_file()]
    for photo, labels in zip(photos, label_files_of([photo.path for photo in photos]), strict=True):
        if labels and is_among(folder / label_name(photo), [labels]):
            raise ConvchainError(
                f"{folder / label_name(photo)} holds the labels of {photo.path}, and they would be lost. "
                "Choose another folder with -o, or remove the labels first."
            )


def staged_output(
    path: Path, kind: Kind, sources: Sequence[Source], inputs: Sequence[Path]
) -> AbstractContextManager[Path]:
    """Gives the place to write to. What is written there moves in if the block succeeds."""
    if path == STANDARD_OUTPUT:
        return nullcontext(path)
    if name_of := kind.name_of:
        return staged_folder(path, (name_of(source) for source in sources if not source.is_video), inputs)
    return staged(path, inputs)
