"""A CPU module as a C library: convchain.h in ctypes, and the lifetimes of the library and its contexts."""

import ctypes
import os
import threading
import weakref
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from convchain.errors import ConvchainError


class Photo(ctypes.Structure):
    _fields_ = (("pixels", c_void_p), ("width", c_int32), ("height", c_int32), ("stride", c_int64), ("format", c_int32))


class Options(ctypes.Structure):
    _fields_ = (("conf", c_float), ("iou", c_float), *((x, c_int32) for x in ("max_det", "fit", "width", "height")))


class Model(ctypes.Structure):
    """As far as it says more than the metadata."""

    _fields_ = (
        *((name, c_int32) for name in ("input_count", "output_count", "size_count", "name_count")),
        ("inputs", c_void_p),
        ("outputs", c_void_p),
        ("size_names", POINTER(c_char_p)),
    )


DETECTION = np.dtype([("box", "f4", 4), ("score", "f4"), ("class", "i4")])
PREDICTION = np.dtype([("score", "f4"), ("class", "i4")])

Viewer = CFUNCTYPE(None, c_char_p, c_char_p, c_void_p, c_int, POINTER(c_int64))

# The result and the parameters of each function.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "describe": (POINTER(Model),),
    "message": (c_char_p, c_int),
    "kernel_labels": (c_char_p,),
    "open": (c_int, c_int, c_void_p),
    "close": (None, c_void_p),
    "run_observed": (c_int, *[c_void_p] * 6),
    "prepare": (c_int, *[c_void_p] * 4),
    "detect": (c_int, *[c_void_p] * 4, c_int, c_void_p),
    "classify": (c_int, *[c_void_p] * 4, c_int, c_void_p),
}


class Library:
    """It is unloaded after its last context, but not at exit, when another thread may still be in a call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            loaded = ctypes.CDLL(_name_of_this_file(path))
        except OSError as error:
            raise ConvchainError(
                f"Cannot load {path}: {str(error).rpartition(f'{path.resolve().name}: ')[2]}."
            ) from error
        weakref.finalize(self, ctypes.CDLL(None).dlclose, c_void_p(loaded._handle)).atexit = False
        self.functions = {name: CFUNCTYPE(*types)((f"convchain_{name}", loaded)) for name, types in _SIGNATURES.items()}

    def check(self, status: int) -> None:
        if status:
            raise ConvchainError(f"Cannot run {self.path}. {self.functions['message'](status).decode()}")


class Context:
    """Calls from several threads take turns."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library, self._handle = library, c_void_p()
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may leave one held
        library.check(library.functions["open"](threads, ctypes.byref(self._handle)))
        weakref.finalize(self, _close, library, self._handle).atexit = False

    def call(self, function: str, *arguments: Any) -> int:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            return self.library.functions[function](self._handle, *arguments)


def _close(library: Library, handle: c_void_p) -> None:
    library.functions["close"](handle)


def _name_of_this_file(path: Path) -> str:
    """For a name that it knows, the loader returns the old module, even if another file has replaced it.

    So the path is spelt in a way of the file's own: with its inode's bits as `./` and `/`.
    """
    path = path.resolve()
    spelling = "".join("./" if bit == "1" else "/" for bit in f"{path.stat().st_ino:b}")
    return f"{path.parent}/{spelling}{path.name}"
