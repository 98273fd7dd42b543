"""Runs a CPU module through its C interface, with no TVM."""

import copy
import json
import struct
from collections.abc import Collection, Sequence
from ctypes import byref, c_int, c_int64
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from convchain.artifact.c_interface import FITS, PixelFormat, Status
from convchain.artifact.metadata import Metadata
from convchain.ir.detection import NmsRule
from convchain.ir.dims import substitute
from convchain.ir.images import TO_CHANNELS_LAST, is_channels_last
from convchain.ir.signature import Trace
from convchain.runtime import c_library
from convchain.runtime.layer_results import PROFILE_RUNS, copied_result
from convchain.runtime.module_file import check_processor
from convchain.runtime.photos import Fitting, Resize
from convchain.system import processor

_REMEMBERED_SHAPES = 16
_BUFFER = struct.Struct("PN")
# Runner has checked the photo and the options, so the last three mean that they pass a limit of the module's.
_BEYOND_THE_MODULE = (
    Status.CANNOT_PREPARE,
    Status.CANNOT_DETECT,
    Status.CANNOT_CLASSIFY,
    Status.BAD_SIZE,
    Status.BAD_PHOTO,
    Status.BAD_THRESHOLD,
)


class CEngine:
    resize: Resize | None = None

    def __init__(self, path: Path, metadata: Metadata, threads: int | None) -> None:
        check_processor(path, metadata)
        self.metadata, self._threads, self._library = metadata, threads, c_library.Library(path)
        self._context = c_library.Context(self._library, threads or 0)
        model = self._library.functions["describe"]().contents
        symbols = [name.decode() for name in model.size_names[: model.size_count]]
        self._measure = lru_cache(_REMEMBERED_SHAPES)(partial(_measure, metadata, symbols))
        self._fits = [*map(metadata.preprocessing.with_letterbox, FITS)] if metadata.preprocessing else []

    def run(self, arrays: Sequence[np.ndarray], clock: int | None = None, viewer: Any = None) -> list[np.ndarray]:
        inputs = [x if (flags := x.flags).c_contiguous and flags.aligned else x.copy() for x in arrays]
        sizes, output_types = self._measure(*[x.shape for x in inputs])
        outputs = [np.empty(shape, dtype) for shape, dtype in output_types]
        self._library.check(
            self._context.call("run_observed", sizes, _buffers(inputs), _buffers(outputs), clock, viewer)
        )
        return outputs

    def prepare(self, pixels: np.ndarray, fitting: Fitting) -> np.ndarray | None:
        """A batch of one. This and the next two give None where the module cannot do it, and NumPy must."""
        declared, shape = next(iter(self.metadata.photo_inputs.values())), (1, *fitting.shape[1:])
        order = TO_CHANNELS_LAST if is_channels_last(declared.shape) else range(4)
        sample = np.empty([shape[axis] for axis in order], declared.dtype)
        return sample if self._takes_photo("prepare", pixels, fitting, NmsRule(), _buffers([sample])) else None

    def detect(
        self, pixels: np.ndarray, fitting: Fitting, rule: NmsRule
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """The classes, the scores and the boxes."""
        found = self._find("detect", pixels, fitting, rule, np.empty(rule.max_det, c_library.DETECTION))
        return None if found is None else (found["class"].astype(int), found["score"].copy(), found["box"].astype("f8"))

    def classify(self, pixels: np.ndarray, fitting: Fitting, top: int) -> list[tuple[float, int]] | None:
        """Each score and its class."""
        room = np.empty(min(top, self.metadata.class_count or 1), c_library.PREDICTION)
        found = self._find("classify", pixels, fitting, NmsRule(), room)
        return None if found is None else found.tolist()

    def _find(
        self, task: str, pixels: np.ndarray, fitting: Fitting, rule: NmsRule, room: np.ndarray
    ) -> np.ndarray | None:
        count = c_int()
        is_done = self._takes_photo(task, pixels, fitting, rule, room.ctypes.data, len(room), byref(count))
        return room[: count.value] if is_done else None

    def _takes_photo(self, task: str, pixels: np.ndarray, fitting: Fitting, rule: NmsRule, *results: Any) -> bool:
        if fitting.how not in self._fits:
            return False
        pixels, format = _in_rows(pixels)
        photo = c_library.Photo(pixels.ctypes.data, *fitting.photo_size, pixels.strides[0], format)
        fit, size = self._fits.index(fitting.how), fitting.shape[:1:-1]
        options = c_library.Options(rule.conf, rule.iou, rule.max_det, fit, *size)
        status = self._context.call(task, byref(photo), byref(options), *results)
        if status in _BEYOND_THE_MODULE:
            return False
        self._library.check(status)
        return True

    def for_threads(self, count: int) -> Sequence[CEngine]:
        """A context runs one call at a time, so each thread gets its own."""
        engines = [copy.copy(self) for _ in range(min(count, self._threads or processor.default_threads()))]
        for engine in engines:
            engine._context = c_library.Context(self._library, threads=1)
        return engines

    def time_layers(self, arrays: Sequence[np.ndarray]) -> list[tuple[str, float]]:
        """What each kernel computes, and the median of its seconds."""
        labels = json.loads(self._library.functions["kernel_labels"]())
        clocks = np.empty((PROFILE_RUNS, len(labels) + 1))
        for clock in clocks:
            self.run(arrays, clock=clock.ctypes.data)
        return list(zip(labels, np.median(np.diff(clocks), axis=0).tolist(), strict=True))

    def trace(self, arrays: Sequence[np.ndarray], layers: Collection[str]) -> Trace:
        """The layers' results that reach memory."""
        results: Trace = []
        failures: list[BaseException] = []

        def keep(quoted_layer: bytes, dtype: bytes, address: int, rank: int, layout: Any) -> None:
            try:
                if (layer := json.loads(quoted_layer)) in layers or not layers:
                    results.append((layer, copied_result(dtype.decode(), address, layout[: 2 * rank])))
            except BaseException as error:  # ctypes would print it, and go on
                failures.append(error)

        self.run(arrays, viewer=c_library.Viewer(keep))
        if failures:
            raise failures[0]
        return results


def _measure(metadata: Metadata, symbols: Sequence[str], *shapes: tuple[int, ...]) -> tuple[Any, list[tuple[Any, Any]]]:
    """For inputs of these shapes: the array of sizes, and each output's shape and data type."""
    pairs = zip(metadata.inputs.values(), shapes, strict=True)
    sizes = {str(dim): extent for x, shape in pairs for dim, extent in zip(x.shape, shape, strict=True)}
    # An extent is negative only at sizes that the module itself refuses.
    outputs = [
        (tuple(max(substitute(dim, sizes), 0) for dim in y.shape), np.dtype(y.dtype)) for y in metadata.outputs.values()
    ]
    return (c_int64 * len(symbols))(*[sizes[name] for name in symbols]), outputs


def _in_rows(pixels: np.ndarray) -> tuple[np.ndarray, PixelFormat]:
    """An array that begins at the first pixel, and its format. Grey, BGR, crops and a dropped alpha need no copy."""
    _, width, channels = pixels.shape
    stride, step, channel_step = pixels.strides
    formats = {(3, 1): PixelFormat.RGB, (4, 1): PixelFormat.RGBA, (1, 0): PixelFormat.GREY}
    if channels == 3:
        formats |= {(3, -1): PixelFormat.BGR, (4, -1): PixelFormat.BGRA}
    if (step, channel_step) in formats and abs(stride) >= width * step and (channels < 4 or step == 4):
        return pixels[..., :: channel_step or 1], formats[step, channel_step]
    return pixels.copy(), formats[channels, 1]


def _buffers(arrays: Sequence[np.ndarray]) -> bytes:
    """An array of `convchain_buffer`."""
    return b"".join([_BUFFER.pack(x.ctypes.data, x.nbytes) for x in arrays])
