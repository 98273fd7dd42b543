"""Runs a compiled module on an NVIDIA GPU. A steady call allocates nothing there, and waits for it once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from convchain import cuda_toolkit
from convchain.artifact.metadata import Metadata
from convchain.artifact.module_functions import LABELS, MAIN, PROFILE, launches_of, tensors_of
from convchain.errors import CannotRunHere, ConvchainError
from convchain.runtime.cuda_driver import Current, Graph, Pinned, Stream
from convchain.runtime.cuda_photos import CandidateFilter, PhotoFitter
from convchain.runtime.photos import Fitting
from convchain.runtime.results import Candidates
from convchain.runtime.tvm_engine import TvmEngine, check_processor
from convchain.runtime.tvm_internals import cuda_lock, empty_memory_pools

_UNLOADABLE = {
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "it holds machine code for {arch} alone. Convert the model again",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "its kernels come from a newer CUDA than the driver's. Update the driver",
}


class CudaEngine(TvmEngine):
    def __init__(self, path: Path, metadata: Metadata, device: int) -> None:
        arch = metadata.target["arch"]
        check_processor(path, metadata)
        if reason := cuda_toolkit.why_not(arch, device):
            raise CannotRunHere(path, reason)
        self._path, self.metadata, self._index = path, metadata, device
        # A file is loaded once, so its kernels must suit each GPU that another Runner may choose.
        archs = {other for other in cuda_toolkit.present_archs() if other >= cuda_toolkit.arch_number(arch)}
        with self._refusing(), Current(device), cuda_toolkit.compiling_for(min(archs), and_later=len(archs) > 1):
            self._load()
            with cuda_lock:
                self._start(tvm.cuda(device), pooled=True)
                is_fixed = self._machine.implements_function(launches_of(MAIN))
                # With a stream of its own, a Runner overlaps with others.
                self._stream = Stream(device, is_default=not is_fixed)
                self._lock = threading.RLock() if is_fixed else cuda_lock
                self._network = (
                    self._graph_network(MAIN) if is_fixed else _EagerNetwork(self._main, self._device, metadata)
                )
            self._uploads, self._downloads = (
                [Pinned(device) for _ in xs] for xs in (metadata.inputs, metadata.outputs)
            )
            self._dtypes = [np.dtype(y.dtype) for y in metadata.outputs.values()]
            self._fitter = PhotoFitter.of(self._library, metadata, self._stream)
            self._filter = CandidateFilter.of(self._library, metadata, self._stream)

    def __del__(self) -> None:
        """TVM would keep the memory in its pool, and leave the thread on this GPU."""
        if "_library" in vars(self):
            with suppress(RuntimeError), Current(index := self._index):
                vars(self).clear()
                _empty_pools(index)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._on_own_stream():
            self._upload(arrays, self._network.inputs([x.shape for x in arrays]))
            return self._downloaded(self._network.launch())

    def run_photo(
        self, pixels: np.ndarray, fitting: Fitting, conf: float | None
    ) -> list[np.ndarray] | Candidates | None:
        """None if the CPU must prepare this photo. With `conf`, the scores above it may stand in for the outputs."""
        if not (self._fitter and self._fitter.can_fit(pixels, fitting)):
            return None
        with self._on_own_stream():
            self._fitter.fit(pixels, fitting, *self._network.inputs([fitting.shape]))
            outputs = self._network.launch()
            return (self._filter and conf is not None and self._filter.above(conf, outputs)) or self._downloaded(
                outputs
            )

    def _profile(self, arrays: Sequence[np.ndarray], runs: int) -> tuple[list[np.ndarray], str]:
        if not self._machine.implements_function(LABELS):  # a dynamic module, or one from convchain 0.1
            return super()._profile(arrays, runs)
        with self._on_own_stream():
            network, clocks = self._graph_network(PROFILE), []
            self._upload(arrays, network.inputs([]))
            for _ in range(runs):
                network.launch()
                clock = self._stream.fetch(network.clock.data_ptr(), 8 * network.clock.numel())
                clocks.append(clock.view(np.int64).reshape(-1, 2))
            return clocks, self._machine[LABELS]()

    def _graph_network(self, function: str) -> _GraphNetwork:
        with cuda_lock:
            network = _GraphNetwork(self._machine, function, self._stream, self.metadata)
            Stream(self._index, is_default=True).synchronise()  # TVM uploads the weights on that stream
        return network

    def _upload(self, arrays: Sequence[np.ndarray], addresses: Sequence[int]) -> None:
        for array, pinned, address in zip(arrays, self._uploads, addresses, strict=True):
            np.copyto(pinned.array(array.shape, array.dtype, array.nbytes), array)
            self._stream.upload(address, pinned, array.nbytes)

    def _downloaded(self, tensors: Sequence[tvm_ffi.Tensor]) -> list[np.ndarray]:
        views = []
        for tensor, pinned, dtype in zip(tensors, self._downloads, self._dtypes, strict=True):
            size = tensor.numel() * dtype.itemsize
            views.append(pinned.array(tensor.shape, dtype, size))
            self._stream.download(pinned, tensor.data_ptr(), size)
        self._stream.synchronise()
        return [view.copy() for view in views]

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """For one call at a time, which runs on the caller's thread."""
        stream = tvm_ffi.use_raw_stream(self._device, self._stream.handle)
        with self._lock, self._refusing(), Current(self._index), stream:
            yield

    def _call(self, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Any:
        """For `profile` and `trace`, whose results TVM fetches on the default stream."""
        with cuda_lock, self._refusing(), Current(self._index), tvm_ffi.use_raw_stream(self._device, 0):
            result = function(*map(self._tensor, arrays))
            Stream(self._index, is_default=True).synchronise()
            return result

    def _read(self, address: int, size: int) -> np.ndarray:
        return Stream(self._index, is_default=True).fetch(address, size)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError, MemoryError) as error:
            # The driver first sees the kernels when one of them is launched.
            for name, reason in _UNLOADABLE.items():
                if name in str(error):
                    raise CannotRunHere(self._path, reason.format(**self.metadata.target)) from error
            raise ConvchainError(f"TVM cannot run {self._path}: {error}") from error


class _GraphNetwork:
    """Fixed shapes: the kernels of `main` or `profile`, as one graph.

    Those functions have graphs too, but TVM records them in a mode that makes other threads' CUDA calls fail.
    """

    def __init__(self, machine: tvm_ffi.Module, function: str, stream: Stream, metadata: Metadata) -> None:
        self._launch, self._tensors = machine[launches_of(function)], list(machine[tensors_of(function)]())
        *passed, self.clock, _ = self._tensors
        self._addresses = [x.data_ptr() for x in passed[: len(metadata.inputs)]]
        self._outputs = passed[len(metadata.inputs) :]
        self._stream = stream
        self._graph: Graph | None = None

    def inputs(self, _: Sequence[tuple[int, ...]]) -> list[int]:
        return self._addresses

    def launch(self) -> Sequence[tvm_ffi.Tensor]:
        if self._graph:
            self._graph.launch()
            return self._outputs
        with cuda_lock:
            self._launch(*self._tensors)  # which loads the kernels
            self._graph = Graph(self._stream, lambda: self._launch(*self._tensors))
        return self._outputs


class _EagerNetwork:
    """Dynamic shapes: `main` launches the kernels one by one. TVM's pools are safe only on one stream, the default."""

    def __init__(self, main: tvm_ffi.Function, device: tvm_ffi.Device, metadata: Metadata) -> None:
        self._main, self._device, self._types = main, device, list(metadata.inputs.values())
        self._tensors: list[tvm_ffi.Tensor] = []

    def inputs(self, shapes: Sequence[tuple[int, ...]]) -> list[int]:
        if shapes != [x.shape for x in self._tensors]:
            self._tensors = []
            _empty_pools(self._device.index)
            pairs = zip(shapes, self._types, strict=True)
            self._tensors = [tvm.runtime.empty(shape, x.dtype, self._device) for shape, x in pairs]
        return [x.data_ptr() for x in self._tensors]

    def launch(self) -> Sequence[tvm_ffi.Tensor]:
        result = self._main(*self._tensors)
        return [result] if isinstance(result, tvm_ffi.Tensor) else list(result)


def _empty_pools(device: int) -> None:
    """They keep a block of each size that they have met. The thread's current GPU stays as it is."""
    with Current(device):
        empty_memory_pools()
