"""The photos and videos that a run's arguments stand for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from convchain.datasets.coco import CocoLabels, is_coco, read_coco
from convchain.datasets.photos import photo_paths, photos_and_videos_under
from convchain.errors import ConvchainError, some_of
from convchain.importers.imported import Note
from convchain.runtime.video import is_video


@dataclass(frozen=True, slots=True)
class Source:
    """A photo or a video."""

    path: Path
    name: str  # its path under an output folder
    is_video: bool


def annotations_among(arguments: Sequence[Path]) -> CocoLabels | None:
    if not any(map(is_coco, arguments)):
        return None
    if len(arguments) > 1:
        raise ConvchainError("A COCO .json file stands for the photos that it lists. Give it as the only input.")
    return read_coco(arguments[0])


def sources_of(arguments: Sequence[Path], picture_folders: Sequence[Path], notes: list[Note]) -> list[Source]:
    """Each file once. It is named by its path under the folder given, or by more of its path if names would clash."""
    names: dict[Path, str] = {}
    skipped: list[Path] = []
    for argument in arguments:
        is_folder = argument.is_dir()
        paths, videos = photos_and_videos_under(argument) if is_folder else (photo_paths(argument), [])
        skipped += videos
        for output in picture_folders if is_folder else ():
            paths = _without_output(paths, argument, output, notes)
        for path in paths:
            names.setdefault(path, str(path.relative_to(argument)) if is_folder else path.name)
    named = {path.resolve() for path in arguments} if skipped else set()
    if skipped := [video for video in skipped if video.resolve() not in named]:
        notes.append(Note(some_of(skipped), "a folder stands only for its photos", "name a video to run it"))
    if len(set(names.values())) < len(names):
        whole = {os.path.abspath(path): path for path in names}  # noqa: PTH100  (a link keeps its own name)
        root = os.path.commonpath([Path(path).parent for path in whole])
        names = {path: os.path.relpath(absolute, root) for absolute, path in whole.items()}
    return [Source(path, name, is_video(path)) for path, name in names.items()]


def _without_output(paths: list[Path], folder: Path, output: Path, notes: list[Note]) -> list[Path]:
    """With `run . -o drawn`, a second run would otherwise draw on the pictures of the first."""
    real_folder, real_output = folder.resolve(), output.resolve()
    if real_folder not in real_output.parents:
        return paths
    inside = folder / real_output.relative_to(real_folder)
    kept = [path for path in paths if not path.is_relative_to(inside)]
    if not kept:
        raise ConvchainError(f"{output} holds all the photos in {folder}. Choose another output with -o.")
    if len(kept) < len(paths):
        notes.append(Note(str(output), "it is an output", "the photos in it are not run"))
    return kept
