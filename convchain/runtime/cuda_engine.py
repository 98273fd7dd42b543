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
from convchain.errors import CannotRunHere, ConvchainError
from convchain.metadata import Metadata
from convchain.runtime.cuda_driver import Current, Graph, Pinned, Stream
from convchain.runtime.cuda_photos import CandidateFilter, PhotoFitter
from convchain.runtime.photos import Fitting
from convchain.runtime.results import Candidates
from convchain.runtime.tvm_engine import TvmEngine, check_processor

# Held while TVM launches a network's kernels or uses the default stream. Runners on one file share their kernels,
# which TVM sets up without a lock, and the default stream is out of bounds while `profile` records its graph.
_in_tvm = threading.RLock()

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
            with _in_tvm:
                self._start(tvm.cuda(device), pooled=True)
                is_fixed = self._machine.implements_function("main_launches")
                self._network = (_Replayed if is_fixed else _Launched)(self._machine, self._device, metadata)
                Stream(device, is_default=True).synchronise()  # on which the weights are still on their way
            self._stream = self._network.stream
            self._uploads, self._downloads = (
                [Pinned(device) for _ in xs] for xs in (metadata.inputs, metadata.outputs)
            )
            self._dtypes = [np.dtype(y.dtype) for y in metadata.outputs.values()]
            self._fitter = PhotoFitter.of(self._library.module, metadata, self._stream)
            self._filter = CandidateFilter.of(self._library.module, metadata, self._stream)

    def __del__(self) -> None:
        """TVM would keep the memory in its pool, and leave the thread on this GPU."""
        if "_library" in vars(self):
            with suppress(RuntimeError), Current(self._index):
                index = self._index
                vars(self).clear()
                _empty_pools(index)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._turn():
            addresses = self._network.inputs([x.shape for x in arrays])
            for array, pinned, address in zip(arrays, self._uploads, addresses, strict=True):
                np.copyto(pinned.array(array.shape, array.dtype, array.nbytes), array)
                self._stream.upload(address, pinned, array.nbytes)
            return self._downloaded(self._network.launch())

    def run_photo(
        self, pixels: np.ndarray, fitting: Fitting, conf: float | None
    ) -> list[np.ndarray] | Candidates | None:
        """None if the CPU must prepare this photo. With `conf`, the scores above it may stand in for the outputs."""
        if not (self._fitter and self._fitter.can_fit(pixels, fitting)):
            return None
        with self._turn():
            self._fitter.fit(pixels, fitting, *self._network.inputs([fitting.shape]))
            outputs = self._network.launch()
            return (self._filter and conf is not None and self._filter.above(conf, outputs)) or self._downloaded(
                outputs
            )

    def _downloaded(self, tensors: Sequence[tvm_ffi.Tensor]) -> list[np.ndarray]:
        views = []
        for tensor, pinned, dtype in zip(tensors, self._downloads, self._dtypes, strict=True):
            size = tensor.numel() * dtype.itemsize
            views.append(pinned.array(tensor.shape, dtype, size))
            self._stream.download(pinned, tensor.data_ptr(), size)
        self._stream.synchronise()
        return [view.copy() for view in views]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The caller's own thread does the work, one call at a time."""
        stream = tvm_ffi.use_raw_stream(self._device, self._stream.handle)
        with self._network.lock, self._refusing(), Current(self._index), stream:
            yield

    def _call(self, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Any:
        """For `profile` and `trace`, whose results TVM fetches on the default stream."""
        with _in_tvm, self._refusing(), Current(self._index), tvm_ffi.use_raw_stream(self._device, 0):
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


class _Replayed:
    """Fixed shapes: one graph, on a stream of its own, so that Runners overlap.

    The module's `main` has a graph too, but TVM records that in a mode that makes other threads' CUDA calls fail.
    """

    def __init__(self, machine: tvm_ffi.Module, device: tvm_ffi.Device, metadata: Metadata) -> None:
        self.stream, self.lock = Stream(device.index), threading.Lock()
        self._launch, self._tensors = machine["main_launches"], list(machine["main_tensors"]())
        self._addresses = [x.data_ptr() for x in self._tensors[: len(metadata.inputs)]]
        self._outputs = self._tensors[len(metadata.inputs) :][: len(metadata.outputs)]
        self._graph: Graph | None = None

    def inputs(self, _: Sequence[tuple[int, ...]]) -> list[int]:
        return self._addresses

    def launch(self) -> Sequence[tvm_ffi.Tensor]:
        if self._graph:
            self._graph.launch()
            return self._outputs
        with _in_tvm:
            self._launch(*self._tensors)  # which loads the kernels
            self._graph = Graph(self.stream, lambda: self._launch(*self._tensors))
        return self._outputs


class _Launched:
    """Dynamic shapes: `main` launches the kernels one by one. TVM's pools are safe only on one stream, the default."""

    def __init__(self, machine: tvm_ffi.Module, device: tvm_ffi.Device, metadata: Metadata) -> None:
        self.stream, self.lock = Stream(device.index, is_default=True), _in_tvm
        self._main, self._device, self._types = machine["main"], device, list(metadata.inputs.values())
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
    """They keep a block for each size that they have met."""
    with Current(device):  # since TVM moves to each GPU in turn
        tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()
