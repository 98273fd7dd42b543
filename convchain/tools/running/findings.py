"""Runs the photos and the frames of the videos, as one stream of findings."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from convchain.errors import ConvchainError
from convchain.runtime import Detection, PhotoResult, Prediction
from convchain.runtime.photos import Photo
from convchain.runtime.video import VideoReader
from convchain.system.progress import Progress
from convchain.tools.running.sources import Source

# `Runner.detect_many` or `classify_many`, with its options.
type FindMany = Callable[[Iterable[Photo]], Generator[PhotoResult]]


@dataclass(frozen=True)
class Frame:
    video: VideoReader
    number: int  # from 0
    seconds: float

    def name(self, video: str) -> str:
        return f"{video}_{self.number:06}"


@dataclass(frozen=True, eq=False)
class Findings:
    """What one photo or frame gave."""

    source: Source
    frame: Frame | None
    size: tuple[int, int]
    found: Sequence[Prediction]
    pixels: np.ndarray | None  # only if an output shows them
    picture: Image.Image | None = None  # those pixels, annotated


def clipped_boxes(findings: Findings) -> Iterator[tuple[Detection, list[float]]]:
    """Each detection, with the part of its box that lies in the photo."""
    for found in findings.found:
        if isinstance(found, Detection):
            yield (
                found,
                [min(float(extent), max(0.0, x)) for x, extent in zip(found.box, findings.size * 2, strict=True)],
            )


def findings_of(
    sources: Sequence[Source], find_many: FindMany, errors: dict[Path, str], progress: Progress
) -> Generator[Findings]:
    """The photos first, and then each video. What cannot be read goes into `errors`."""
    photos = [source for source in sources if not source.is_video]
    with closing(find_many([photo.path for photo in photos])) as results:
        for done, (photo, result) in enumerate(zip(photos, results, strict=True)):
            progress("Running", done, len(photos))
            if result.error:
                errors[photo.path] = str(result.error)
            else:
                yield Findings(photo, None, result.size, result.found, result.pixels)
    for source in (source for source in sources if source.is_video):
        try:
            video = VideoReader(source.path)
        except ConvchainError as error:
            errors[source.path] = str(error)
            continue
        with video:
            yield from _of_video(source, video, find_many, progress)
        if video.error:
            errors[source.path] = str(video.error)


def _of_video(source: Source, video: VideoReader, find_many: FindMany, progress: Progress) -> Iterator[Findings]:
    times: deque[float] = deque()  # of the frames that are being run

    def frames() -> Iterator[np.ndarray]:
        for seconds, pixels in video.frames():
            times.append(seconds)
            yield pixels

    with closing(find_many(frames())) as results:
        for number, result in enumerate(results):
            progress(f"Running {source.path.name}", number, video.frame_count)
            yield Findings(source, Frame(video, number, times.popleft()), result.size, result.found, result.pixels)
