"""Runs each job in a process of its own, so that a crash or a hang takes down only that job."""

import multiprocessing
import signal
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from convchain.errors import ConvchainError
from convchain.system.environment import environment
from convchain.zoo.report import Verdict

# Gets a folder for temporary files. It must be picklable.
type Job = Callable[[Path], Verdict]

# A fork of the caller could inherit a thread pool without its threads. A fork server has none, and imports once.
# Windows has no fork at all.
_CONTEXT: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")


def run_each(
    jobs: Sequence[Job], workers: int, timeout: float, preload: list[str]
) -> Generator[tuple[int, Verdict, float]]:
    """Each job's index, verdict and seconds, as it ends."""
    if _CONTEXT.get_start_method() == "forkserver":
        _CONTEXT.set_forkserver_preload(preload)
    waiting = deque(enumerate(jobs))
    active: dict[Any, _Worker] = {}
    try:
        while waiting or active:
            while waiting and len(active) < workers:
                worker = _Worker(*waiting.popleft())
                active[worker.pipe] = worker
            ready = wait(list(active), timeout - max(worker.seconds for worker in active.values()))
            for worker in [worker for pipe, worker in active.items() if pipe in ready or worker.seconds >= timeout]:
                late = Verdict("crashed", f"it was stopped after {timeout:g} s; see --timeout")
                result = worker.index, worker.verdict() if worker.pipe in ready else late, worker.seconds
                active.pop(worker.pipe).close()
                yield result
    finally:
        for worker in active.values():
            worker.close()


class _Worker:
    def __init__(self, index: int, job: Job) -> None:
        self.index = index
        self._scratch = tempfile.TemporaryDirectory(prefix="convchain-", ignore_cleanup_errors=True)
        self.pipe, other_end = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(target=_work, args=(job, Path(self._scratch.name), other_end))
        # Beside PyTorch, importing TVM would start CUDA in the fork server, and then no fork of it could use a GPU.
        with environment(TVM_FFI_DISABLE_TORCH_C_DLPACK="1"):
            self._process.start()
        other_end.close()
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def verdict(self) -> Verdict:
        try:
            return self.pipe.recv()
        except EOFError:
            self._process.join()
            code = self._process.exitcode or 0
            return Verdict("crashed", f"the process ended: {signal.strsignal(-code) if code < 0 else f'exit {code}'}")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()
        self._scratch.cleanup()


def _work(job: Job, scratch: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends its workers
    tempfile.tempdir = str(scratch)
    try:
        pipe.send(job(scratch))
    except ConvchainError as error:
        pipe.send(Verdict("refused", str(error)))
    except Exception:
        pipe.send(Verdict("crashed", traceback.format_exc(limit=-3).strip()))
