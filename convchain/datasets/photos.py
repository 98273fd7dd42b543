"""The photos that an argument stands for: a photo, a folder, a list file or a Darknet `.data` file."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from convchain.errors import ConvchainError, file_errors, some_of
from convchain.importers.data_file import DataFile, folder_and_parent, has_data_entries, unquoted
from convchain.importers.files import places, portable, read_text
from convchain.runtime.photos import PHOTO_SUFFIXES
from convchain.runtime.video import VIDEO_SUFFIXES

LIST_SUFFIXES = (".txt", ".list", ".lst", ".part", ".data")  # Darknet's COCO lists end in .part

_PATH_AND_CLASS = re.compile(r"(.*\S)\s+([0-9]{1,9})")


@dataclass(frozen=True)
class Listed:
    """A line of a list file."""

    photo: Path
    class_id: int | None  # Caffe's lists have it after the path
    place: str


def photo_paths(path: Path, split: str = "valid") -> list[Path]:
    """A folder's photos at any depth, or a list's in its order. Any other file stands for itself.

    `split` chooses among a `.data` file's lists. A listed photo may be missing, but not all of them.
    """
    if path.is_dir():
        return photos_under(path)
    if path.suffix.lower() in LIST_SUFFIXES:
        return [line.photo for line in read_list(path, split)]
    return [path]


def photos_under(folder: Path) -> list[Path]:
    """Sorted. Hidden files and folders are left out."""
    return photos_and_videos_under(folder)[0]


def photos_and_videos_under(folder: Path) -> tuple[list[Path], list[Path]]:
    """As `photos_under`, with the videos among them, so that `run` can say what it passes over."""
    files = sorted(_walk(folder, frozenset()))
    photos, videos = ([x for x in files if x.name.lower().endswith(ends)] for ends in (PHOTO_SUFFIXES, VIDEO_SUFFIXES))
    if not photos:
        raise ConvchainError(
            f"{folder} holds no photos: no file in or under it ends in {', '.join(PHOTO_SUFFIXES)}."
            + (f" `convchain run` takes its videos if you name them: {some_of(videos)}." if videos else "")
        )
    return photos, videos


def data_file_at(path: Path) -> DataFile | None:
    """Its entries tell too, since Notepad saves `obj.data` as `obj.data.txt`."""
    suffix = path.suffix.lower()
    if suffix in LIST_SUFFIXES and (suffix == ".data" or has_data_entries(read_text(path, "list of photos"))):
        return DataFile.read(path)
    return None


def read_list(path: Path, split: str = "valid") -> list[Listed]:
    """A list file, or the one that a `.data` file names."""
    if data := data_file_at(path):
        path = data.file(split, remedy="Correct that entry, or give the list of photos itself.")
    text = read_text(path, "list of photos", errors="surrogateescape")
    lines = [
        _parsed(line.strip(), f"{path}, line {number}")
        for number, line in enumerate(text.split("\n"), start=1)
        if line.strip() and not line.lstrip().startswith("#")
    ]
    if not lines:
        raise ConvchainError(f"{path} lists no photos. Put the path of one photo on each line.")
    written, classes, origins = zip(*lines, strict=True)
    photos = resolve_photos(written, [*(data.folders if data else ()), *folder_and_parent(path)], path)
    return list(map(Listed, photos, classes, origins, strict=True))


def resolve_photos(written: Sequence[PurePosixPath], folders: Sequence[Path], source: Path) -> list[Path]:
    """Where the paths in `source`, perhaps from another machine, lead on this one.

    Photos that were in one folder are taken from one folder, so that a missing one is not replaced by a namesake.
    """
    folders, names = list(dict.fromkeys(folders)), defaultdict(list)
    for path in written:
        names[path.parent].append(path.name)
    homes = {parent: _folder_with(names[parent], parent, folders) for parent in names}
    if not any(homes.values()):
        raise ConvchainError(
            f"None of the photos in {source} was found, such as {written[0]}. They were looked for from "
            f"{', '.join(str(folder.absolute()) for folder in folders)}. Put them there, or correct the paths."
        )
    photos = [Path(homes[path.parent] or path.parent, path.name) for path in written]
    meant: dict[Path, PurePosixPath] = {}
    for photo, path in zip(photos, written, strict=True):
        if meant.setdefault(photo, path) != path:
            raise ConvchainError(
                f"{source} has {meant[photo]} and {path}, and both lead to {photo}. Correct the paths."
            )
    return photos


def _folder_with(names: Sequence[str], written: PurePosixPath, folders: Sequence[Path]) -> Path | None:
    """As with `locate`, the longest end of the path wins. A whole path may also start in the current folder."""
    whole = [folder / written for folder in (*folders, Path())]
    candidates = filter(os.path.isdir, [*whole, *places(written, folders), *folders])
    return next((folder for folder in candidates if any(map(os.path.isfile, map(folder.joinpath, names)))), None)


def _parsed(line: str, place: str) -> tuple[PurePosixPath, int | None, str]:
    labelled = _PATH_AND_CLASS.fullmatch(line)
    path = portable(unquoted(labelled[1] if labelled else line))
    if path.suffix.lower() not in PHOTO_SUFFIXES:
        raise ConvchainError(f"{place}: {line[:80]!r} is no photo's path. A list has one on each line.")
    return path, int(labelled[2]) if labelled else None, place


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Data sets are often put together from links, so those are followed, except into a loop."""
    with file_errors("read", folder):
        if (real := folder.resolve()) in above:
            return
        with os.scandir(folder) as scan:
            entries = [(entry.name, entry.is_dir()) for entry in scan if not entry.name.startswith(".")]
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(folder / name, above | {real})
        elif name.lower().endswith(PHOTO_SUFFIXES + VIDEO_SUFFIXES):
            yield folder / name
