"""Calls the kernels of emit/tvm/cuda/photos.py, which spare uploading floats and downloading every box."""

from functools import lru_cache
from typing import Any, Self

import numpy as np
import tvm_ffi

from convchain.artifact.metadata import Metadata
from convchain.artifact.module_functions import FILTER_SCORES, FIT_PHOTO
from convchain.ir.detection import MAX_CANDIDATES
from convchain.runtime.cuda_driver import Memory, Pinned, Stream
from convchain.runtime.photos import Fitting, Taps, lines_of
from convchain.runtime.results import Candidates
from convchain.runtime.tvm_internals import Library

_BYTE = np.dtype(np.uint8)
_MOST_BYTES = 1 << 28  # of a photo, to keep pinned
# The two kernels' records, each of 32-bit words.
_TAP = np.dtype([("offsets", "i4", 2), ("weights", "f4", 2)])
_CHANNEL = np.dtype([("offset", "i4"), ("grey", "f4"), ("mean", "f4"), ("scale", "f4")])
_CANDIDATE = np.dtype([("pair", "i4"), ("score", "f4"), ("box", "f4", 4)])


class _Kernel:
    """One of a module's functions, with a host and a device buffer. Modules from convchain 0.1 lack them."""

    def __init__(self, function: tvm_ffi.Function, stream: Stream) -> None:
        self._function, self._stream = function, stream
        self._pinned, self._memory = Pinned(stream.device), Memory(stream.device)


class PhotoFitter(_Kernel):
    @classmethod
    def of(cls, library: Library, metadata: Metadata, stream: Stream) -> Self | None:
        """None unless the module takes float32 of [N, 3, H, W]."""
        is_usual = [(x.dtype, x.shape[1:2]) for x in metadata.inputs.values()] == [("float32", (3,))]
        return cls(function, stream) if is_usual and (function := library.tir_function(FIT_PHOTO)) else None

    @staticmethod
    def can_fit(pixels: np.ndarray, fitting: Fitting) -> bool:
        rows = min(len(pixels), fitting.rows.sources.size)
        return not fitting.how.mean_image and rows * pixels.shape[1] * 4 <= _MOST_BYTES

    def fit(self, pixels: np.ndarray, fitting: Fitting, image: int) -> None:
        """Starts to fill the input at the address `image`."""
        order = (2, 1, 0) if fitting.how.channel_order == "bgr" else (0, 1, 2)
        if pixels.strides[2] < 0:  # OpenCV's frame[..., ::-1], which would be slow to copy
            pixels, order = pixels[..., ::-1], order[::-1]
        elif pixels.strides[2] == 0:  # grey
            pixels, order = pixels[..., :1], (0, 0, 0)
        lines, step = lines_of(pixels)
        table, used = _table(fitting, lines.shape[1], step, order)

        size = len(table) + len(used) * lines.shape[1]
        staged = self._pinned.array((size,), _BYTE, size)
        staged[: len(table)] = table
        _copy_rows(lines, used, staged[len(table) :].reshape(len(used), -1))
        self._stream.upload(address := self._memory.reserve(size), self._pinned, size)
        batch, _, height, width = fitting.shape
        self._function(address, image, batch, height, width)


class CandidateFilter(_Kernel):
    @classmethod
    def of(cls, library: Library, metadata: Metadata, stream: Stream) -> Self | None:
        """None unless the outputs are boxes with a score for each class."""
        is_usual = metadata.head in ("boxes", "packed") and {y.dtype for y in metadata.outputs.values()} == {"float32"}
        return cls(function, stream) if is_usual and (function := library.tir_function(FILTER_SCORES)) else None

    def above(self, conf: float, outputs: Any) -> Candidates | None:
        """Those of the first sample, or None if there are too many."""
        boxes = outputs[0].data_ptr()
        if len(outputs) == 1:  # packed
            _, rows, anchors = outputs[0].shape
            scores, classes = boxes + 4 * anchors * 4, rows - 4
            box_strides = score_strides = (1, anchors)
        else:
            scores, (_, anchors, classes) = outputs[1].data_ptr(), outputs[1].shape
            box_strides, score_strides = (4, 1), (classes, 1)

        size = (1 + MAX_CANDIDATES) * _CANDIDATE.itemsize  # the first record holds the count
        records, address = self._pinned.array((1 + MAX_CANDIDATES,), _CANDIDATE, size), self._memory.reserve(size)
        self._stream.zero_word(address)
        bits = int(np.float32(abs(conf)).view(np.int32))
        self._function(boxes, scores, address, anchors, classes, *box_strides, *score_strides, bits)
        self._stream.download(self._pinned, address, size)
        self._stream.synchronise()

        if (count := records["pair"][0]) > MAX_CANDIDATES:
            return None
        found = records[1 : 1 + count]
        found = found[found["pair"].argsort()]  # threads claim their records in any order
        return Candidates(found["box"], found["score"], found["pair"] % classes, classes)


@lru_cache(maxsize=16)
def _table(fitting: Fitting, pitch: int, step: int, order: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The bytes that tell the kernel where each row, column and channel lies, and which of the photo's rows follow."""
    (_, _, height, width), how = fitting.shape, fitting.how
    channels = np.empty(3, _CHANNEL)
    channels["offset"], channels["grey"], channels["mean"], channels["scale"] = (
        order,
        how.letterbox_grey,
        how.mean,
        how.scale,
    )
    start = channels.nbytes + (height + width) * _TAP.itemsize
    used = np.unique(fitting.rows.sources)
    rows = _records(fitting.rows, height, start + np.searchsorted(used, fitting.rows.sources) * pitch)
    columns = _records(fitting.columns, width, fitting.columns.sources * step)
    return np.concatenate([part.view(np.uint8) for part in (channels, rows, columns)]), used


def _records(taps: Taps, room: int, offsets: np.ndarray) -> np.ndarray:
    """An offset of -1 marks a letterbox's bars."""
    records = np.zeros(room, _TAP)
    records["offsets"] = -1
    records["offsets"][taps.place], records["weights"][taps.place] = offsets.T, taps.weights.T
    return records


def _copy_rows(lines: np.ndarray, rows: np.ndarray, target: np.ndarray) -> None:
    """A photo much larger than the input has rows that no tap reads."""
    if len(rows) == len(lines):
        target[...] = lines
    elif lines.flags.c_contiguous:
        lines.take(rows, axis=0, out=target, mode="clip")  # the default mode would copy twice
    else:
        target[...] = lines[rows]
