"""What the runtime takes from TVM beyond its public API, and the state that this leaves in the process.

The public API needs `import tvm`, which loads the compiler and takes seconds. Check this file and
emit/tvm/internals.py on each upgrade of TVM.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import tvm_ffi

from convchain.system import processor

_NAIVE_ALLOCATOR, _POOLED_ALLOCATOR = 1, 2
_SHARE_THE_GIVEN_CPUS = -3  # an affinity mode of the thread pool

# Held while TVM launches a network's kernels or uses the default stream. Runners on one file share their kernels,
# which TVM sets up without a lock, and the default stream is out of bounds while TVM records a graph.
cuda_lock = threading.RLock()

_libraries: WeakValueDictionary[tuple[int, int], Library] = WeakValueDictionary()  # by device and inode
_loading = threading.Lock()
_thread_pool = threading.local()


@cache
def load_runtime() -> None:
    """TVM's runtime library alone, which is all that a CPU module needs."""
    package = find_spec("tvm")
    folders = [Path(folder) / "lib" for folder in (package and package.submodule_search_locations) or ()]
    tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL", extra_lib_paths=folders)


def load_library(path: Path) -> Library:
    """Once for each file. The system maps it only once, and its code keeps pointers into the TVM module."""
    status = path.stat()
    with _loading:
        library = _libraries.get((status.st_dev, status.st_ino)) or Library(path)
        _libraries[status.st_dev, status.st_ino] = library
        return library


class Library:
    """A loaded module, which is unloaded with its last Runner."""

    def __init__(self, path: Path) -> None:
        # Under a new name, since for a name that it knows the system returns the old module, not the file's.
        with tempfile.TemporaryDirectory() as folder:
            link = Path(folder) / "module.so"
            link.symlink_to(path.resolve())
            self._module = tvm_ffi.load_module(link, keep_module_alive=False)

    def tir_function(self, name: str) -> tvm_ffi.Function | None:
        has_it = self._module.implements_function(name, query_imports=True)
        return self._module.get_function(name, query_imports=True) if has_it else None

    def virtual_machine(self, accelerator: tvm_ffi.Device | None, pooled: bool) -> tvm_ffi.Module:
        """A new one, which holds the Relax functions."""
        allocator = _POOLED_ALLOCATOR if pooled else _NAIVE_ALLOCATOR
        devices = [*filter(None, [accelerator]), tvm_ffi.device("cpu", 0)]
        settings = [(device.dlpack_device_type(), device.index, allocator) for device in devices]
        machine = self._module["vm_load_executable"]()
        machine["vm_initialization"](*(number for setting in settings for number in setting))
        return machine


def items(array: Any, count: int) -> Iterator[Any]:
    """Those of a tuple that a Relax function returned. Iterating over it would take microseconds more."""
    return map(_function("ffi.ArrayGetItem"), [array] * count, range(count), strict=True)


def size_thread_pool(count: int) -> bool:
    """Asks for so many threads in the calling thread's pool. Returns whether it has them, since a pool cannot grow."""
    if getattr(_thread_pool, "asked", None) != count:
        cpus = processor.usable_cpus()
        slots = [str(cpus[slot % len(cpus)]) for slot in range(max(count, len(cpus)))]
        _function("runtime.config_threadpool")(_SHARE_THE_GIVEN_CPUS, count, slots)
        _thread_pool.asked, _thread_pool.size = count, _function("runtime.NumThreads")()
    return _thread_pool.size == count


def forgo_thread_pool() -> None:
    """For the rest of the calling thread's life. Even the unused threads of a pool would spin for up to a second."""
    if not hasattr(_thread_pool, "asked"):
        cpus = processor.usable_cpus()
        _function("runtime.config_threadpool")(_SHARE_THE_GIVEN_CPUS, 1, [str(cpus[0])])  # a thread for each CPU named
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cpus)  # TVM has tied this thread to that one CPU
        _thread_pool.asked = _thread_pool.size = 1


def empty_memory_pools() -> None:
    """Those of all virtual machines. It makes each GPU current in turn, and leaves the last one so."""
    _function("vm.builtin.memory_manager.clear")()


@cache
def register_callback(name: str, function: Callable[..., Any]) -> None:
    """For the rest of the process, since a module keeps the function that it first found under a name."""
    tvm_ffi.register_global_func(name, function, override=True)


@cache
def _function(name: str) -> tvm_ffi.Function:
    return tvm_ffi.get_global_func(name)
