"""What a process that runs for long needs: threads that rest and end, memory that comes back, forks and exits."""

import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import convchain
from convchain import Runner
from convchain.emit.tvm import cpu
from convchain.terminal.process import exiting_cleanly
from tests.faults import edit
from tests.support import SAMPLE, write_classifier

PHOTO = np.zeros((9, 9, 3), np.uint8)
OPENED = """
import convchain, os, signal, sys, threading, time
runner = convchain.Runner(sys.argv[1], threads=2)
want = runner.detect(sys.argv[2])
def serve_forever():
    has_begun = threading.Event()
    def serve():
        while runner.detect(sys.argv[2]):
            has_begun.set()
    threading.Thread(target=serve, daemon=True).start()
    has_begun.wait()
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A dynamic classifier that uses its threads, however little work it has."""
    cfg = write_classifier(tmp_path_factory.mktemp("tiny"))
    edit(cfg, "linear", "leaky")  # so that the map before the pool is computed
    with mock.patch.object(cpu.program, "_WORTH_SHARING", -1):
        return convchain.load(cfg, size="dynamic").to_tvm(cfg.with_suffix(".so"), verify=False)


def printed_by(code, *words):
    ending = subprocess.run(
        [sys.executable, "-Wignore", "-c", code, *words], capture_output=True, text=True, timeout=120
    )
    assert (ending.returncode, ending.stderr) == (0, "")
    return ending.stdout.split()


def threads():
    return set(os.listdir("/proc/self/task"))  # noqa: PTH208


def resident_bytes():
    return int(re.search(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def comes_true(condition):
    return any(condition() or time.sleep(0.01) for _ in range(3000))


def test_threads_sleep_when_idle_and_end_with_their_runner(tiny):
    before, runner = threads(), Runner(tiny, threads=4)
    caller = threading.Thread(target=runner.classify, args=[PHOTO])
    caller.start()
    caller.join()
    assert comes_true(lambda: len(threads() - before) == 3)
    states = [Path(f"/proc/self/task/{number}/status") for number in threads() - before]
    assert comes_true(lambda: all("(sleeping)" in state.read_text() for state in states))
    del runner
    assert comes_true(lambda: threads() <= before)


def test_one_thread_means_the_callers_alone(tiny):
    before, runner = threads(), Runner(tiny, threads=1)
    runner.classify(PHOTO)
    assert threads() <= before


def test_the_workspace_goes_with_its_runner(tiny):
    runner, before = Runner(tiny), resident_bytes()
    runner.classify(PHOTO, size=(1500, 1500))
    assert resident_bytes() > before + 50e6
    del runner
    assert resident_bytes() < before + 5e6


def test_20000_calls_and_300_runners_leave_nothing_behind(tiny):
    def held_after(runners):
        for _ in range(runners):
            runner = Runner(tiny, threads=2)
            for call in range(34):
                runner.classify(PHOTO, size=(8 + call % 3, 8))
                runner.run({"input": np.zeros((1, 3, 8, 8 + call), "f4")})
        del runner
        return resident_bytes(), threads(), len(list(Path("/proc/self/fd").iterdir()))

    (memory, earlier, descriptors), after = held_after(20), held_after(300)
    assert after[0] < memory + 2e6 and after[2] == descriptors
    assert comes_true(lambda: threads() <= earlier)


def test_forked_children_work_and_exit_while_the_parent_is_in_a_call(shapes_artifact):
    """The main thread too ends during another thread's call."""
    code = f"""{OPENED}
serve_forever()
for work in range(3):
    if not (child := os.fork()):
        signal.alarm(60)
        runners = [runner, convchain.Runner(sys.argv[1], threads=2)] if work == 2 else [runner] * work
        sys.exit(7 * all(each.detect(sys.argv[2]) == want for each in runners))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
    assert printed_by(code, shapes_artifact, SAMPLE) == ["7"] * 3


def test_numpy_and_pillow_suffice(shapes_so):
    code = f"""
import sys
before = set(sys.modules)
{OPENED}
print(*sorted({{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names))
"""
    imported = {name for name in printed_by(code, shapes_so, SAMPLE) if not name.startswith("_")}
    assert imported - {"defusedxml"} == {"PIL", "convchain", "numpy"}  # Pillow takes that one if it is there


def test_stock_tvm_runs_on_the_modules_pool_and_hears_its_errors(tiny, monkeypatch):
    import tvm

    monkeypatch.setenv("TVM_NUM_THREADS", "3")
    x = np.ones((1, 3, 5, 6), "f4")
    want, before = Runner(tiny, threads=1).run({"input": x})["output"], threads()
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(tiny), tvm.cpu())["main"]
    np.testing.assert_array_equal(main(tvm.runtime.tensor(x)).numpy(), want)
    assert len(threads() - before) == 2
    with pytest.raises(RuntimeError, match="cannot take this size"):
        main(tvm.runtime.tensor(x[:, :, :0].copy()))


def test_the_small_install_names_the_package_that_it_lacks(capsys):
    with pytest.raises(SystemExit), exiting_cleanly():
        raise ModuleNotFoundError(name="google")
    assert "This needs protobuf" in capsys.readouterr().err
