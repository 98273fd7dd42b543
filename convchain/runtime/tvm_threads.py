"""Calls into a module on a thread whose TVM pool has the right size.

TVM gives each calling thread a pool of its own. That pool cannot grow, and does not survive a fork.
"""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import tvm_ffi

from convchain.system import processor

_SHARE_THE_GIVEN_CPUS = -3  # one of TVM's affinity modes
_FIRST_PROCESS = os.getpid()
_pool = threading.local()


class Threads:
    """One call runs at a time: on the main thread if that calls and its pool will do, else on a helper."""

    def __init__(self, count: int | None) -> None:
        setting = os.environ.get("TVM_NUM_THREADS", "")
        self.count = count or (int(setting) if setting.isdecimal() else 0) or processor.usable_cores()
        # By process, since a fork may leave a lock held, and leaves a helper without its thread.
        self._locks: dict[int, threading.Lock] = {}
        self._helpers: dict[int, _Helper] = {}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        process, count = os.getpid(), self.count
        lock = self._locks.setdefault(process, threading.Lock())

        def locked() -> Any:
            _size_pool(count)
            with lock:
                return function(*arguments)

        if process == _FIRST_PROCESS and threading.current_thread() is threading.main_thread() and _size_pool(count):
            return locked()
        return (self._helpers.get(process) or self._helpers.setdefault(process, _Helper())).run(locked)


class _Helper:
    """A thread that ends with this object, which frees its pool and its workspace.

    A ThreadPoolExecutor would refuse work once the main thread has ended, though others may still be serving.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue = SimpleQueue()
        threading.Thread(target=_serve, args=[self._jobs], name="convchain", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def run(self, job: Callable[[], Any]) -> Any:
        outcome: Future = Future()
        self._jobs.put((job, outcome))
        return outcome.result()


def _serve(jobs: SimpleQueue) -> None:
    for job, outcome in iter(jobs.get, None):
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)
        del job, outcome  # or the caller's arrays would live until the next call


def _size_pool(count: int) -> bool:
    """Whether the calling thread's pool now has so many threads."""
    if getattr(_pool, "asked", None) != count:
        cpus = processor.usable_cpus()
        slots = [str(cpus[slot % len(cpus)]) for slot in range(max(count, len(cpus)))]
        tvm_ffi.get_global_func("runtime.config_threadpool")(_SHARE_THE_GIVEN_CPUS, count, slots)
        _pool.asked, _pool.size = count, tvm_ffi.get_global_func("runtime.NumThreads")()
    return _pool.size == count
