"""Reads and writes video with PyAV, which the `video` extra installs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np

from convchain.errors import ConvchainError, file_errors
from convchain.runtime.photos import opened_photo

# FFmpeg's name for each container. Only these are opened, because others, such as playlists, open further files.
_CONTAINERS = {
    "mov": (".mp4", ".m4v", ".mov", ".3gp"),
    "matroska": (".mkv", ".webm"),
    "avi": (".avi",),
    "asf": (".wmv", ".asf"),
    "flv": (".flv",),
    "ogg": (".ogv",),
    "mpeg": (".mpg", ".mpeg"),
    "mpegts": (".ts", ".mts", ".m2ts"),
    "h264": (".h264", ".264"),
    "hevc": (".h265", ".265", ".hevc"),
    "mjpeg": (".mjpg", ".mjpeg"),
    "yuv4mpegpipe": (".y4m",),
    "gif": (),  # only if it is animated
}
VIDEO_SUFFIXES = tuple(suffix for suffixes in _CONTAINERS.values() for suffix in suffixes)

_WITH_STATED_DURATION = ("mov", "matroska", "avi")  # for the others FFmpeg may only estimate it
_DURATION_SLACK = 0.5  # seconds
_DEFAULT_RATE = 25  # FFmpeg's
_BT601 = 6  # the matrix by which FFmpeg converts from RGB. Unless told, players assume another for large frames
_TICK = Fraction(1, 90_000)  # MPEG's clock, which all the usual frame rates divide


@dataclass(frozen=True)
class Encoding:
    codec: str
    options: Mapping[str, str] = field(default_factory=dict)
    pixel_format: str = "yuv420p"  # which every player takes
    has_timestamps: bool = True


# Their default presets would take longer than a small network does.
_H264 = Encoding("libx264", {"preset": "veryfast", "crf": "20"})
ENCODINGS = {
    ".mp4": _H264,
    ".mov": _H264,
    ".mkv": _H264,
    ".avi": Encoding(_H264.codec, {**_H264.options, "bf": "0"}, has_timestamps=False),
    ".webm": Encoding("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0"}),
    ".gif": Encoding("gif", pixel_format="rgb8"),
}


def is_video(path: Path) -> bool:
    if path.suffix.lower() == ".gif":
        with suppress(ConvchainError), opened_photo(path) as image:  # a damaged one is reported as a photo
            return getattr(image, "is_animated", False)
    return path.suffix.lower() in VIDEO_SUFFIXES


def pyav(path: Path) -> Any:
    try:
        return import_module("av")
    except ImportError as error:
        raise ConvchainError(
            f"{path} is a video, which needs PyAV: pip install av, or convchain's video extra."
        ) from error


class VideoReader:
    """Frames that cannot be decoded are left out. Afterwards `error` says so."""

    def __init__(self, path: Path) -> None:
        self.path, self._av = path, pyav(path)
        self.error: ConvchainError | None = None
        with file_errors("read the video", path):
            path.open("rb").close()
        try:
            only_this_file = {"format_whitelist": ",".join(_CONTAINERS), "protocol_whitelist": "file"}
            self._container = self._av.open(path, container_options=only_this_file)
        except self._av.FFmpegError as error:
            raise ConvchainError(f"Cannot read the video {path}: it is damaged, cut short or no video.") from error
        self._stream = stream = self._container.streams.best("video")
        if stream is None or stream.codec_context is None:
            self._container.close()
            raise ConvchainError(f"{path} holds no video that FFmpeg can decode.")
        stream.cctx.thread_type = "AUTO"
        self.frame_count: int = stream.frames  # 0 if the file does not say
        self.rate = _fraction(stream.guessed_rate or stream.average_rate or _DEFAULT_RATE)
        self.pixel_aspect = _fraction(stream.sample_aspect_ratio or 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def frames(self) -> Iterator[tuple[float, np.ndarray]]:
        """The seconds since the first frame, and pixels as `read_photo` gives them: upright, and all of one size."""
        converter, first, seconds = self._av.video.reformatter.VideoReformatter(), None, 0.0
        for frame in self._decoded():
            if first is None:
                first = frame
                self.pixel_aspect **= -1 if round(first.rotation / 90) % 2 else 1
            elif frame.time is None or first.time is None or frame.time - first.time <= seconds:
                seconds += float(1 / self.rate)  # a raw stream has no clock, and that of joined clips starts again
            else:
                seconds = frame.time - first.time
            pixels = converter.reformat(frame, first.width, first.height, "rgb24", threads=1).to_ndarray()
            yield seconds, np.rot90(pixels, round(first.rotation / 90))
        if first is None:
            self.error = ConvchainError(f"Cannot read the video {self.path}: no frame of it can be decoded.")

    def _decoded(self) -> Iterator[Any]:
        for packet in self._packets():
            try:
                frames = self._stream.decode(packet)
            except self._av.FFmpegError:
                self._note_damage("some frames cannot be decoded")
                continue
            if any(frame.is_corrupt for frame in frames):
                self._note_damage("some frames are incomplete")
            yield from frames

    def _packets(self) -> Iterator[Any]:
        """The picture's, and then None, which empties the decoder. FFmpeg ends a file that is cut short in silence."""
        end = 0.0  # of any stream, since the sound may go on after the picture
        try:
            for packet in self._container.demux():
                if packet.pts is not None:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.size and packet.stream.index == self._stream.index:
                    if packet.is_corrupt:
                        self._note_damage("some frames are incomplete")
                    yield packet
        except self._av.FFmpegError:
            self._note_damage(f"it cannot be read beyond {end:.1f} s")
        stated = (self._container.duration or 0) / self._av.time_base
        if self._container.format.name.startswith(_WITH_STATED_DURATION) and end + self._slack < stated:
            self._note_damage(f"it ends after {end:.1f} of its {stated:.1f} s")
        yield None

    @property
    def _slack(self) -> float:
        """The last frame may not say how long it lasts."""
        return _DURATION_SLACK + float(1 / self.rate)

    def _note_damage(self, finding: str) -> None:
        self.error = ConvchainError(f"The video {self.path} is damaged: {finding}. The other frames were run.")


class VideoWriter:
    """Frames of one size, at their own times. The suffix of `path` is one of ENCODINGS."""

    def __init__(self, path: Path, size: tuple[int, int], like: VideoReader) -> None:
        self._av, encoding = pyav(path), ENCODINGS[path.suffix.lower()]
        # Colour is stored for squares of four pixels, so an odd width or height gains one.
        self._padding = [extent % 2 * (encoding.pixel_format == "yuv420p") for extent in size]
        self._tick, self._last_tick = _TICK if encoding.has_timestamps else 1 / like.rate, -1
        with self._as_os_errors():
            self._container = self._av.open(path, "w")
            self._stream = self._container.add_stream(encoding.codec, like.rate, dict(encoding.options))
            codec = self._stream.cctx
            codec.width, codec.height = (extent + more for extent, more in zip(size, self._padding, strict=True))
            codec.pix_fmt, codec.colorspace, codec.thread_type = encoding.pixel_format, _BT601, "AUTO"
            codec.time_base, codec.sample_aspect_ratio = self._tick, like.pixel_aspect

    def write(self, seconds: float, pixels: np.ndarray) -> None:
        if any(self._padding):
            pixels = np.pad(pixels, [(0, self._padding[1]), (0, self._padding[0]), (0, 0)], mode="edge")
        frame = self._av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
        self._last_tick = max(self._last_tick + 1, round(seconds / self._tick))
        frame.pts, frame.time_base = self._last_tick, self._tick
        with self._as_os_errors():
            self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        with self._as_os_errors():
            self._container.mux(self._stream.encode(None))
            self._container.close()

    def abandon(self) -> None:
        with suppress(self._av.FFmpegError):
            self._container.close()

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        """So that the caller can name the file, which lies at a temporary path for now."""
        try:
            yield
        except (self._av.FFmpegError, ValueError) as error:
            raise OSError(getattr(error, "strerror", None) or f"PyAV refuses it: {error}") from error


def _fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator)
