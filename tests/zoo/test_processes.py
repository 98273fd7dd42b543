import multiprocessing
import os
import signal
import time

from convchain.zoo.processes import run_each
from convchain.zoo.report import Verdict


def succeed(scratch):
    return Verdict("right", str(os.getpid()))


def die(scratch):
    signal.raise_signal(signal.SIGKILL)


def fail(scratch):
    raise ZeroDivisionError


def hang(scratch):
    time.sleep(600)


def verdicts(jobs, timeout=600):
    return [verdict for _, verdict, _ in sorted(run_each(jobs, 2, timeout, [__name__]))]


def test_a_crash_takes_down_only_its_own_job():
    first, killed, failed, last = verdicts([succeed, die, fail, succeed])
    assert first.status == last.status == "right"
    assert first.detail != last.detail
    assert killed == Verdict("crashed", "the process ended: Killed")
    assert (failed.status, failed.detail.splitlines()[-1]) == ("crashed", "ZeroDivisionError")


def test_a_hang_is_stopped():
    assert verdicts([hang], timeout=0.1) == [Verdict("crashed", "it was stopped after 0.1 s; see --timeout")]


def test_jobs_run_where_there_is_no_fork(monkeypatch):
    monkeypatch.setattr("convchain.zoo.processes._CONTEXT", multiprocessing.get_context("spawn"))
    assert [verdict.status for verdict in verdicts([succeed, die])] == ["right", "crashed"]
