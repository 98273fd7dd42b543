"""YOLO labels: a text file for each photo, with a line for each object."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from convchain.datasets.labels import OBJECT, BoxLabels
from convchain.datasets.photos import data_file_at, photo_paths
from convchain.errors import ConvchainError, file_errors
from convchain.importers.data_file import DataFile
from convchain.importers.files import portable, read_text
from convchain.importers.names import MAX_LABEL, read_names
from convchain.system.paths import is_present
from convchain.system.progress import Progress

type Box = tuple[float, float, float, float]

_PHOTO_FOLDERS = ("images", "jpegimages")
_OVERSHOOT = 0.5  # boxes may reach past the photo's edge, but values further out are in some other unit


def read_yolo(path: Path, progress: Progress) -> BoxLabels:
    """From a folder, a list file or a `.data` file."""
    photos, data = photo_paths(path), None if path.is_dir() else data_file_at(path)
    files = label_files_of(photos)
    if not (first := next(filter(None, files), None)):
        raise ConvchainError(
            f"None of the {len(photos):,} photos of {path} has a label file, such as {photos[0].stem}.txt beside "
            f"{photos[0]} or in a folder named labels. Put them there, or give --data a COCO .json file."
        )
    difficult = _difficult_files(data, files) if data and data.entries.get("difficult") else [None] * len(files)
    first_uses: dict[int, str] = {}

    def objects() -> Iterator[tuple[int, int, Box, bool]]:
        for index, pair in enumerate(zip(files, difficult, strict=True)):
            progress("Reading labels", index, len(files))
            for file, ignored in zip(pair, (False, True), strict=True):
                for place, class_id, box in _read_label_file(file) if file else ():
                    first_uses.setdefault(class_id, place)
                    yield index, class_id, box, ignored

    return BoxLabels(
        source=path,
        photos=photos,
        objects=np.fromiter(objects(), OBJECT),
        first_uses=first_uses,
        names=_names(data, first.parent),
        unlabelled=[photo for photo, file in zip(photos, files, strict=True) if not file],
    )


def _names(data: DataFile | None, label_folder: Path) -> tuple[str, ...]:
    """LabelImg keeps them in a classes.txt among the label files."""
    if data and data.entries.get("names"):
        return read_names(data.path)[0]
    return read_names(file)[0] if is_present(file := label_folder / "classes.txt") else ()


def label_files_of(photos: Sequence[Path]) -> list[Path | None]:
    """The photos of one folder take their labels from one folder: the first that has any for them."""
    stems: dict[Path, list[str]] = defaultdict(list)
    for photo in photos:
        stems[photo.parent].append(photo.stem)
    found: dict[Path, dict[str, Path]] = {}
    for folder, wanted in stems.items():
        listings = map(_text_files, _label_folders(folder))
        found[folder] = next((files for files in listings if not files.keys().isdisjoint(wanted)), {})
    return [found[photo.parent].get(photo.stem) for photo in photos]


def _label_folders(folder: Path) -> list[Path]:
    """Darknet and Ultralytics put `labels` in the place of `images`, at any depth."""
    whole = Path(os.path.abspath(folder))  # noqa: PTH100  (`resolve` would leave the data set through a link)
    swapped = [
        above.parent / "labels" / whole.relative_to(above)
        for above in (whole, *whole.parents)
        if above.name.lower() in _PHOTO_FOLDERS
    ]
    return [*swapped[:1], folder, folder / "labels", whole.parent / "labels" / whole.name, whole.parent / "labels"]


def _text_files(folder: Path) -> dict[str, Path]:
    """By their stems."""
    with file_errors("read", folder):
        return (
            {file.stem: file for file in folder.iterdir() if file.suffix.lower() == ".txt"} if folder.is_dir() else {}
        )


def _difficult_files(data: DataFile, label_files: Sequence[Path | None]) -> list[Path | None]:
    """Darknet's second list has a line for each photo. It names a label file, as if that had a photo of its own."""
    listed = data.file("difficult", remedy="Correct that entry, or remove it.")
    lines = [line.strip() for line in read_text(listed, "list of photos").split("\n") if line.strip()]
    if len(lines) != len(label_files):
        raise ConvchainError(f"{listed} has {len(lines)} lines for {len(label_files)} photos. It needs one for each.")
    files = [file and file.with_stem(portable(line).stem) for line, file in zip(lines, label_files, strict=True)]
    return [file if file and is_present(file) else None for file in files]


def _read_label_file(path: Path) -> Iterator[tuple[str, int, Box]]:
    for number, line in enumerate(read_text(path, "label file").split("\n"), start=1):
        if line := line.partition("#")[0].strip():
            place = f"{path}, line {number}"
            yield place, *_parsed(line, place)


def _parsed(line: str, place: str) -> tuple[int, Box]:
    try:
        # Some labelling tools write the decimal commas of the user's locale.
        class_id, x, y, width, height = map(float, line.replace(",", ".").split())
    except ValueError:
        raise ConvchainError(
            f"{place}: {line[:80]!r} is no box. Write five numbers with spaces between: "
            "the class, the centre's x and y, the width and the height."
        ) from None
    if not (class_id.is_integer() and 0 <= class_id <= MAX_LABEL):
        raise ConvchainError(f"{place}: {class_id:g} is no class. Classes are numbered from 0.")
    if not all(-_OVERSHOOT <= value <= 1 + _OVERSHOOT for value in (x, y, width, height)) or min(width, height) < 0:
        raise ConvchainError(f"{place}: {line[:80]!r} is out of range. Write fractions of the photo, from 0 to 1.")
    return int(class_id), (x - width / 2, y - height / 2, width, height)
