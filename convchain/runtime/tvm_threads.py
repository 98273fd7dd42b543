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

from convchain.runtime.tvm_internals import forgo_thread_pool, size_thread_pool
from convchain.system import processor

_FIRST_PROCESS = os.getpid()


class Threads:
    """One call runs at a time: in place if the main thread makes it and has a large enough pool, else on a worker."""

    def __init__(self, count: int | None) -> None:
        self.count = count or processor.default_threads()
        # By process, since a fork may leave a lock held, and leaves a worker without its thread.
        self._locks: dict[int, threading.Lock] = {}
        self._workers: dict[int, _Worker] = {}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        process, count = os.getpid(), self.count
        lock = self._locks.setdefault(process, threading.Lock())

        def locked() -> Any:
            size_thread_pool(count)
            with lock:
                return function(*arguments)

        is_main = process == _FIRST_PROCESS and threading.current_thread() is threading.main_thread()
        if is_main and size_thread_pool(count):
            return locked()
        return (self._workers.get(process) or self._workers.setdefault(process, _Worker())).run(locked)


class CallingThread:
    """Calls in place and on one core, for a thread that does no other work in TVM."""

    count = 1

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        forgo_thread_pool()
        return function(*arguments)


class _Worker:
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
