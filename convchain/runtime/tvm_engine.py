"""Runs a compiled module in TVM's virtual machine."""

import ctypes
import json
import mmap
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import tvm_ffi

from convchain.artifact.metadata import MODULE_MARKER, Metadata
from convchain.errors import CannotRunHere, ConvchainError, file_errors
from convchain.ir.dims import is_static
from convchain.ir.signature import Trace
from convchain.runtime.photos import Resize, Taps
from convchain.runtime.tvm_threads import Threads
from convchain.runtime.tvm_tracing import traced
from convchain.system import processor

_FRESH_MEMORY, _POOLED_MEMORY = 1, 2  # TVM's allocators
_PROFILE_RUNS = 9

_libraries: WeakValueDictionary[tuple[int, int], "_Library"] = WeakValueDictionary()  # by device and inode
_loading = threading.Lock()


class TvmEngine:
    """For the CPU, and for devices of TVM's stock pipeline. NVIDIA's have `CudaEngine`."""

    def __init__(self, path: Path, threads: int | None, device: int = 0) -> None:
        self._path, self.metadata = path, read_metadata(path)
        check_processor(path, self.metadata)
        accelerator = _device(path, self.metadata, device)
        self._item = tvm_ffi.get_global_func("ffi.ArrayGetItem")  # iterating would take microseconds more
        self._threads = Threads(threads)
        self._load()
        # A pool keeps a block for each size that it has met, and so would grow without end.
        self._start(accelerator, pooled=all(is_static(x.shape) for x in self.metadata.inputs.values()))

    def _load(self) -> None:
        with self._loading_errors():
            self._library = _load(self._path)
        self.resize = _compiled_resize(self._library.module)

    def _start(self, accelerator: Any, pooled: bool) -> None:
        self._device, memory = accelerator, _POOLED_MEMORY if pooled else _FRESH_MEMORY
        devices = [*filter(None, [accelerator]), tvm_ffi.device("cpu", 0)]
        places = [(device.dlpack_device_type(), device.index) for device in devices]
        with self._loading_errors():
            self._machine = self._library.module["vm_load_executable"]()
            self._machine["vm_initialization"](*(number for place in places for number in (*place, memory)))
            self._main = self._machine["main"]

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
        tensors = [result] if count == 1 else map(self._item, [result] * count, range(count))
        return [tensor.numpy() if self._device else np.from_dlpack(tensor) for tensor in tensors]

    def time_layers(self, arrays: Sequence[np.ndarray]) -> list[tuple[str, float]]:
        """What each kernel computes, and the median of its seconds."""
        if not self._machine.implements_function("profile"):
            raise ConvchainError(f"{self._path} was built by TVM's stock pipeline, which does not time layers.")
        clocks, labels = self._profile(arrays, _PROFILE_RUNS)
        seconds = np.diff(clocks, axis=1) @ [1, 1e-9]
        return list(zip(json.loads(labels), np.median(seconds, axis=0).tolist(), strict=True))

    def _profile(self, arrays: Sequence[np.ndarray], runs: int) -> tuple[list[np.ndarray], str]:
        """Each run's clock, and the kernels' labels as JSON."""
        results = [self._call(self._machine["profile"], arrays) for _ in range(runs)]
        return [np.from_dlpack(clock) for clock, _ in results], results[0][1]

    def trace(self, arrays: Sequence[np.ndarray], layers: Collection[str]) -> Trace | None:
        """The layers' results that reach memory. Only modules with our own kernels show them."""
        if not self._machine.implements_function("trace"):
            return None
        return self._call(partial(traced, self._machine["trace"], layers, self._read), arrays)

    def _read(self, address: int, size: int) -> np.ndarray:
        """A view of bytes in the device's memory."""
        return np.ctypeslib.as_array((ctypes.c_byte * size).from_address(address))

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


def read_metadata(path: Path) -> Metadata:
    """Without loading the module, which would run its code."""
    marker = f"\0{MODULE_MARKER}".encode()
    with file_errors("read", path), path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
        start = content.find(marker)
        if start < 0:
            raise ConvchainError(f"{path} is not a module that convchain compiled.")
        _check_is_whole(path, content[:64], len(content))
        text = content[start + len(marker) : content.find(b"\0", start + 1)]
    return Metadata.from_json(text.decode(errors="replace"), str(path))


def _compiled_resize(module: tvm_ffi.Module) -> Resize | None:
    """Modules from TVM's stock pipeline have none."""
    if not module.implements_function("resize_photo", query_imports=True):
        return None
    function = module.get_function("resize_photo", query_imports=True)

    def resize(lines: np.ndarray, step: int, rows: Taps, columns: Taps, planes: np.ndarray) -> None:
        tensors = map(tvm_ffi.from_dlpack, (rows.sources, rows.shares, columns.sources, columns.shares, planes))
        function(lines.ctypes.data, lines.strides[0], lines.shape[1], step, *tensors)

    return resize


def _check_is_whole(path: Path, header: bytes, size: int) -> None:
    """The system's loader dies on a cut file. An ELF file ends with its table of sections."""
    if header.startswith(b"\x7fELF\x02\x01") and int.from_bytes(header[40:48], "little") > size:
        raise ConvchainError(f"{path} is cut short, at {size} bytes. Copy or convert it again.")


def check_processor(path: Path, metadata: Metadata) -> None:
    target = metadata.target
    if target["machine"] != processor.architecture():
        raise CannotRunHere(path, f"it is built for {target['machine']}, and this is {processor.architecture()}")
    if missing := sorted(set(target["extensions"]) - processor.extensions()):
        raise CannotRunHere(path, f"it is built for {target['cpu']}, and this CPU lacks {', '.join(missing)}")


def _device(path: Path, metadata: Metadata, index: int) -> Any:
    """The accelerator that the module runs on, or None for the CPU."""
    kind = metadata.target["kind"]
    if kind == "llvm":
        _load_runtime()
        return None
    import tvm

    device = tvm.device(kind, index)
    if not device.exist:
        raise CannotRunHere(path, f"it needs a {kind} device and its driver, and TVM finds none numbered {index}")
    return device


@cache
def _load_runtime() -> None:
    """`import tvm` would take seconds more, for the compiler."""
    package = find_spec("tvm")
    folders = [Path(folder) / "lib" for folder in (package and package.submodule_search_locations) or ()]
    tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL", extra_lib_paths=folders)


def _load(path: Path) -> "_Library":
    """Once for each file. The system maps it only once, and its code keeps pointers into the TVM module."""
    status = path.stat()
    with _loading:
        library = _libraries.get((status.st_dev, status.st_ino)) or _Library(path)
        _libraries[status.st_dev, status.st_ino] = library
        return library


class _Library:
    """A loaded file, which is unloaded with its last Runner."""

    def __init__(self, path: Path) -> None:
        # Under a new name, since for a name that it knows the system returns the old module, not the file's.
        with tempfile.TemporaryDirectory() as folder:
            link = Path(folder) / "module.so"
            link.symlink_to(path.resolve())
            self.module = tvm_ffi.load_module(link, keep_module_alive=False)
