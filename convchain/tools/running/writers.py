"""Findings as label files, pictures and videos."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np

from convchain.runtime.video import VideoWriter
from convchain.tools.running.findings import Findings, clipped_boxes
from convchain.tools.running.sources import Source

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


class Writer(ABC):
    def add_in_any_order(self, findings: Findings) -> None:  # noqa: B027
        """For slow work on pictures. Several threads call it at once."""

    @abstractmethod
    def add(self, findings: Findings) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """After the last findings."""

    def close(self) -> None:  # noqa: B027
        """At the very end, even of a run that failed."""


class LabelWriter(Writer):
    """YOLO's label files, as training reads them. A photo with no objects gets an empty one."""

    def __init__(self, folder: Path, first_class: int) -> None:
        self._folder, self._first_class = folder, first_class

    def add(self, findings: Findings) -> None:
        (width, height), lines = findings.size, []
        for found, (left, top, right, bottom) in clipped_boxes(findings):
            box = (
                (left + right) / 2 / width,
                (top + bottom) / 2 / height,
                (right - left) / width,
                (bottom - top) / height,
            )
            if all(round(side, 6) > 0 for side in box[2:]) and found.class_id >= self._first_class:
                lines.append(f"{found.class_id - self._first_class} {' '.join(f'{x:.6f}' for x in box)}\n")
        path = self._folder / label_name(findings.source)
        if findings.frame:
            path /= findings.frame.name(findings.source.path.stem) + ".txt"
        _with_its_folder(path).write_text("".join(lines), encoding="ascii")


def label_name(source: Source) -> str:
    """A video gets a folder, with a file for each frame."""
    return str(Path(source.name).with_suffix("" if source.is_video else ".txt"))


class PictureWriter(Writer):
    """Annotated photos and videos, at the paths that `path_of` gives."""

    def __init__(self, path_of: Callable[[Source], Path]) -> None:
        self._path_of = path_of
        self._video: VideoWriter | None = None

    def add_in_any_order(self, findings: Findings) -> None:
        if findings.picture and not findings.frame:
            # Pillow's own settings blur the labels in a JPEG, and compress a PNG for longer than the network runs.
            findings.picture.save(_with_its_folder(self._path_of(findings.source)), quality=92, compress_level=1)

    def add(self, findings: Findings) -> None:
        if not (frame := findings.frame):
            return
        if not self._video or frame.number == 0:
            self.finish()
            self._video = VideoWriter(_with_its_folder(self._path_of(findings.source)), findings.size, frame.video)
        self._video.write(frame.seconds, np.asarray(findings.picture))

    def finish(self) -> None:
        if self._video:
            self._video.finish()
        self._video = None

    def close(self) -> None:
        if self._video:
            self._video.abandon()


def picture_name(source: Source) -> str:
    kept, default = ((".mp4", ".mov", ".mkv"), ".mp4") if source.is_video else (PICTURE_SUFFIXES, ".png")
    return source.name + default * (source.path.suffix.lower() not in kept)


def _with_its_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
