"""Calls into a module on a thread whose TVM pool has the right size.

TVM gives each calling thread a pool of its own. That pool cannot grow, and does not survive a fork.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tvm_ffi

from convchain import processor

_SHARE_THE_GIVEN_CPUS = -3  # one of TVM's affinity modes
_FIRST_PROCESS = os.getpid()
_pool = threading.local()


class Threads:
    """One call runs at a time: on the main thread if that calls and its pool will do, else on a helper."""

    def __init__(self, count: int | None) -> None:
        setting = os.environ.get("TVM_NUM_THREADS", "")
        self.count = count or (int(setting) if setting.isdigit() else 0) or processor.usable_cores()
        self._by_process: dict[int, tuple[threading.Lock, ThreadPoolExecutor]] = {}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        process = os.getpid()
        if process not in self._by_process:
            self._by_process.setdefault(process, (threading.Lock(), ThreadPoolExecutor(1, initializer=self._size_pool)))
        lock, helper = self._by_process[process]

        def locked() -> Any:
            with lock:
                return function(*arguments)

        if process == _FIRST_PROCESS and threading.current_thread() is threading.main_thread() and self._size_pool():
            return locked()
        return helper.submit(locked).result()

    def _size_pool(self) -> bool:
        if getattr(_pool, "asked", None) != self.count:
            cpus = processor.usable_cpus()
            slots = [str(cpus[slot % len(cpus)]) for slot in range(max(self.count, len(cpus)))]
            tvm_ffi.get_global_func("runtime.config_threadpool")(_SHARE_THE_GIVEN_CPUS, self.count, slots)
            _pool.asked, _pool.size = self.count, tvm_ffi.get_global_func("runtime.NumThreads")()
        return _pool.size == self.count
