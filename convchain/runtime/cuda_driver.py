"""The few things that TVM does not offer from NVIDIA's driver: pinned memory, asynchronous copies and safe graphs."""

import ctypes
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

_NON_BLOCKING = 1  # a stream that neither waits for the default stream nor holds it up
_RELAXED = 2  # the mode of capture that forbids no thread to allocate, free or wait

# The parameters of each function, under the name that cuda.h binds it to.
_FUNCTIONS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuThreadExchangeStreamCaptureMode": [c_void_p],
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, c_void_p],
    "cuGraphInstantiateWithFlags": [c_void_p, c_void_p, c_uint64],
    "cuGraphDestroy": [c_void_p],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuMemAlloc_v2": [c_void_p, c_size_t],
    "cuMemFree_v2": [c_void_p],
    "cuMemAllocHost_v2": [c_void_p, c_size_t],
    "cuMemFreeHost": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemsetD32Async": [c_void_p, c_uint, c_size_t, c_void_p],
}


class Current:
    """`with Current(device):` makes a GPU the thread's own, and afterwards restores what PyTorch or others had set.

    Inside, the thread may also allocate and wait while another records a graph in CUDA's global mode, as TVM does.
    """

    def __init__(self, device: int) -> None:
        self._context, self._mode = _primary_context(device), c_int(_RELAXED)

    def __enter__(self) -> None:
        _driver().cuCtxPushCurrent_v2(self._context)
        _driver().cuThreadExchangeStreamCaptureMode(byref(self._mode))

    def __exit__(self, *_: object) -> None:
        try:
            _driver().cuThreadExchangeStreamCaptureMode(byref(self._mode))
        finally:
            _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


class Stream:
    """A queue of work for a GPU, which must be `Current` when it is made or used."""

    def __init__(self, device: int, is_default: bool = False) -> None:
        self.device, self.handle, self._cu = device, 0, _driver()
        if not is_default:
            self.handle = _created(self._cu.cuStreamCreate, _NON_BLOCKING)
            _release_with(self, device, self._cu.cuStreamDestroy_v2, self.handle)

    def upload(self, address: int, pinned: Pinned, size: int) -> None:
        if size:
            self._cu.cuMemcpyHtoDAsync_v2(address, pinned.address, size, self.handle)

    def download(self, pinned: Pinned, address: int, size: int) -> None:
        if size:
            self._cu.cuMemcpyDtoHAsync_v2(pinned.address, address, size, self.handle)

    def fetch(self, address: int, size: int) -> np.ndarray:
        """Waits for those bytes, which is slower but pins no memory."""
        content = np.empty(size, np.uint8)
        self._cu.cuMemcpyDtoHAsync_v2(content.ctypes.data, address, size, self.handle)
        self.synchronise()
        return content

    def zero_word(self, address: int) -> None:
        self._cu.cuMemsetD32Async(address, 0, 1, self.handle)

    def synchronise(self) -> None:
        self._cu.cuStreamSynchronize(self.handle)


class Graph:
    """What `launch` puts on a stream, recorded without running it."""

    def __init__(self, stream: Stream, launch: Callable[[], object]) -> None:
        self._stream, self._cu, graph = stream, _driver(), c_void_p()
        self._cu.cuStreamBeginCapture_v2(stream.handle, _RELAXED)
        try:
            launch()
        finally:
            self._cu.cuStreamEndCapture(stream.handle, byref(graph))
        try:
            self._handle = _created(self._cu.cuGraphInstantiateWithFlags, graph, 0)
        finally:
            self._cu.cuGraphDestroy(graph)
        _release_with(self, stream.device, self._cu.cuGraphExecDestroy, self._handle)

    def launch(self) -> None:
        self._cu.cuGraphLaunch(self._handle, self._stream.handle)


class Memory:
    """A block on the GPU that is kept from call to call. It grows when it must, and then loses its contents."""

    _ALLOCATE, _FREE = "cuMemAlloc_v2", "cuMemFree_v2"

    def __init__(self, device: int) -> None:
        self.address, self._size, self._device = 0, 0, device
        self._release: Callable[[], object] = lambda: None

    def reserve(self, size: int) -> int:
        """Returns the address."""
        if size > self._size or not self.address:
            self._release()
            self.address, size = 0, max(size, 1)
            self.address, self._size = _created(getattr(_driver(), self._ALLOCATE), size), size
            self._release = _release_with(self, self._device, getattr(_driver(), self._FREE), self.address)
        return self.address


class Pinned(Memory):
    """The same on the host, where the GPU can copy to and from it unaided."""

    _ALLOCATE, _FREE = "cuMemAllocHost_v2", "cuMemFreeHost"

    def array(self, shape: tuple[int, ...], dtype: np.dtype, size: int) -> np.ndarray:
        """A view of its first `size` bytes, which is valid until the next `reserve`."""
        return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(self.reserve(size))))


@cache
def _driver() -> SimpleNamespace:
    """Its functions raise RuntimeError, as TVM's do."""
    library = ctypes.CDLL("libcuda.so.1")

    def check(status: Any, function: Any, _: object) -> Any:
        if status:
            library.cuGetErrorName(status, byref(name := ctypes.c_char_p()))
            raise RuntimeError(f"{function.__name__} failed with {(name.value or b'').decode() or status}")

    functions = {name: library[name] for name in _FUNCTIONS}
    for name, function in functions.items():
        function.argtypes, function.errcheck = _FUNCTIONS[name], check
    functions["cuInit"](0)
    return SimpleNamespace(**functions)


@cache
def _primary_context(device: int) -> int:
    """The one that CUDA's runtime library uses, and so TVM."""
    _driver().cuDeviceGet(byref(handle := c_int()), device)
    return _created(_driver().cuDevicePrimaryCtxRetain, handle)


def _created(create: Callable[..., object], *arguments: object) -> int:
    create(byref(handle := c_void_p()), *arguments)
    return handle.value or 0


def _release_with(owner: object, device: int, release: Callable[[int], object], handle: int) -> Callable[[], object]:
    """When `owner` is collected, on whichever thread, or when the result is called."""

    def finalise() -> None:
        with suppress(RuntimeError), Current(device):  # after a kernel's fault, every call fails
            release(handle)

    finaliser = weakref.finalize(owner, finalise)
    finaliser.atexit = False
    return finaliser
