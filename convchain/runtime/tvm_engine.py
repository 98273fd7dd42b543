"""Runs a compiled module in TVM's virtual machine."""

import copy
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from convchain.artifact.metadata import Metadata
from convchain.artifact.module_functions import MAIN, PROFILE, RESIZE_PHOTO, TRACE
from convchain.errors import CannotRunHere, ConvchainError
from convchain.ir.dims import is_static
from convchain.ir.signature import Trace
from convchain.runtime import tvm_internals
from convchain.runtime.layer_results import PROFILE_RUNS, read_in_place
from convchain.runtime.module_file import check_processor, read_metadata
from convchain.runtime.photos import Resize, Taps
from convchain.runtime.tvm_threads import CallingThread, Threads
from convchain.runtime.tvm_tracing import traced


class TvmEngine:
    """For modules of TVM's stock pipeline, and CPU modules from before the C interface. See also `CudaEngine`."""

    def __init__(self, path: Path, threads: int | None, device: int = 0) -> None:
        self._path, self.metadata = path, read_metadata(path)
        check_processor(path, self.metadata)
        accelerator = _device(path, self.metadata, device)
        self._threads: Threads | CallingThread = Threads(threads)
        self._load()
        # A memory pool keeps a block of each size that it has met, so with dynamic sizes it would grow without end.
        self._start(accelerator, pooled=all(is_static(x.shape) for x in self.metadata.inputs.values()))

    def _load(self) -> None:
        with self._loading_errors():
            self._library = tvm_internals.load_library(self._path)
        self.resize = _compiled_resize(self._library)

    def _start(self, accelerator: Any, pooled: bool) -> None:
        self._device, self._pooled = accelerator, pooled
        with self._loading_errors():
            self._machine = self._library.virtual_machine(accelerator, pooled)
            self._main = self._machine[MAIN]

    @contextmanager
    def _loading_errors(self) -> Iterator[None]:
        try:
            yield
        except CannotRunHere as error:  # from compiling CUDA kernels, where the path is not known
            raise CannotRunHere(self._path, error.reason) from None
        except (RuntimeError, ValueError, AttributeError) as error:
            raise ConvchainError(f"TVM cannot load {self._path}: {error}") from error

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        result = self._call(self._main, arrays)
        count = len(self.metadata.outputs)
        tensors = [result] if count == 1 else tvm_internals.items(result, count)
        return [tensor.numpy() if self._device else np.from_dlpack(tensor) for tensor in tensors]

    def for_threads(self, count: int) -> Sequence[TvmEngine]:
        """A virtual machine runs one call at a time, so each thread gets its own. All share the weights."""
        if self._device:
            return [self] * count
        engines = [copy.copy(self) for _ in range(min(count, self._threads.count))]
        for engine in engines:
            engine._threads = CallingThread()
            engine._start(None, self._pooled)
        return engines

    def time_layers(self, arrays: Sequence[np.ndarray]) -> list[tuple[str, float]]:
        """What each kernel computes, and the median of its seconds."""
        if not self._machine.implements_function(PROFILE):
            raise ConvchainError(f"{self._path} was built by TVM's stock pipeline, which does not time layers.")
        clocks, labels = self._profile(arrays, PROFILE_RUNS)
        seconds = np.diff(clocks, axis=1) @ [1, 1e-9]
        return list(zip(json.loads(labels), np.median(seconds, axis=0).tolist(), strict=True))

    def _profile(self, arrays: Sequence[np.ndarray], runs: int) -> tuple[list[np.ndarray], str]:
        """Each run's clock, and the kernels' labels as JSON."""
        results = [self._call(self._machine[PROFILE], arrays) for _ in range(runs)]
        return [np.from_dlpack(clock) for clock, _ in results], results[0][1]

    def trace(self, arrays: Sequence[np.ndarray], layers: Collection[str]) -> Trace | None:
        """The layers' results that reach memory. Only modules with our own kernels show them."""
        if not self._machine.implements_function(TRACE):
            return None
        return self._call(partial(traced, self._machine[TRACE], layers, self._read), arrays)

    def _read(self, address: int, size: int) -> np.ndarray:
        """A view of bytes in the device's memory."""
        return read_in_place(address, size)

    def _call(self, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Any:
        try:
            return self._threads.call(function, *map(self._tensor, arrays))
        except (RuntimeError, ValueError, MemoryError) as error:
            raise ConvchainError(f"TVM cannot run {self._path}: {error}") from error

    def _tensor(self, array: np.ndarray) -> tvm_ffi.Tensor:
        if not self._device:
            return tvm_ffi.from_dlpack(array if array.flags.carray else array.copy())
        import tvm

        return tvm.runtime.tensor(array, self._device)


def _compiled_resize(library: tvm_internals.Library) -> Resize | None:
    """Modules from TVM's stock pipeline have none."""
    if not (function := library.tir_function(RESIZE_PHOTO)):
        return None

    def resize(lines: np.ndarray, step: int, rows: Taps, columns: Taps, planes: np.ndarray) -> None:
        tensors = map(tvm_ffi.from_dlpack, (rows.sources, rows.weights, columns.sources, columns.weights, planes))
        function(lines.ctypes.data, lines.strides[0], lines.shape[1], step, *tensors)

    return resize


def _device(path: Path, metadata: Metadata, index: int) -> Any:
    """The accelerator that the module runs on, or None for the CPU."""
    kind = metadata.target["kind"]
    if kind == "llvm":
        tvm_internals.load_runtime()
        return None
    import tvm

    device = tvm.device(kind, index)
    if not device.exist:
        raise CannotRunHere(path, f"it needs a {kind} device and its driver, and TVM finds none numbered {index}")
    return device
