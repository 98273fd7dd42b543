"""Loading and running CPU modules."""

import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from convchain import ConvchainError, Runner
from convchain.ir import ops
from convchain.ir.dims import symbol
from convchain.runtime import c_library, module_file
from convchain.system import processor
from tests.support import SAMPLE, assert_close, model_of, normal, placeholder

INPUTS = {"input": normal(1, 3, 160, 160)}


def scaling(factor, path):
    x = placeholder(symbol("batch"), 4)
    return model_of([x], [x * factor], {"batch": 1}).to_tvm(path)


def test_any_number_of_threads_gives_the_same_result(shapes_so):
    first, *others = (Runner(shapes_so, threads).run(INPUTS)["scores"] for threads in (1, 7, 2, 16, 3))
    for scores in others:
        np.testing.assert_array_equal(scores, first)


def test_results_outlive_later_calls_and_the_runner(shapes, shapes_so):
    runner = Runner(shapes_so)
    scores = runner.run(INPUTS)["scores"]
    runner.run({"input": -INPUTS["input"]})
    del runner
    assert_close(scores, shapes.run(INPUTS)["scores"])
    scores[:] = 0  # they are the caller's


def test_a_thread_may_outlive_the_main_one(shapes_so):
    code = """
import convchain, sys, threading
runner = convchain.Runner(sys.argv[1], threads=2)
runner.detect(sys.argv[2])
def serve():
    threading.main_thread().join()
    print(len(runner.detect(sys.argv[2])) > 0)
threading.Thread(target=serve).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code, shapes_so, SAMPLE], text=True) == "True\n"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_runner_works_after_a_fork(shapes_so):
    runner, context = Runner(shapes_so, threads=2), multiprocessing.get_context("fork")
    before, answers = runner.run(INPUTS)["boxes"], context.Queue()
    child = context.Process(target=lambda: answers.put(runner.run(INPUTS)["boxes"]), daemon=True)
    child.start()
    np.testing.assert_array_equal(answers.get(timeout=120), before)


def test_a_replaced_file_is_loaded_anew(tmp_path):
    old = Runner(scaling(2, tmp_path / "m.so"))
    new = Runner(scaling(3, tmp_path / "m.so"))
    ones = {"x": np.ones((5, 4), "f4")}
    assert (old.run(ones)["y0"][4, 3], new.run(ones)["y0"][4, 3]) == (2, 3)


def test_runners_on_one_file_work_side_by_side_and_then_unload_it(shapes_so, tmp_path):
    path = shutil.copy(shapes_so, tmp_path / "shared.so")
    runners = [Runner(path, threads=1) for _ in range(3)]
    want = runners.pop(0).run(INPUTS)["scores"]
    with ThreadPoolExecutor(2) as pool:
        for got in pool.map(Runner.run, runners * 4, [INPUTS] * 8):
            np.testing.assert_array_equal(got["scores"], want)
    assert str(path) in Path("/proc/self/maps").read_text()
    runners.clear()
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_opening_a_module_copies_no_weights(tmp_path):
    x, weight = placeholder(1, 4096), normal(4096, 4096)
    path = model_of([x], [ops.Dense(weight, weight[0])(x)]).to_tvm(tmp_path / "m.so")
    code = """
import convchain.runtime.c_engine, re, sys
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1]) * 1024
before, runner = peak(), convchain.Runner(sys.argv[1])
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code, path])) < weight.nbytes / 2


def test_modules_keep_their_own_weights_when_their_symbols_are_global(tmp_path):
    x = placeholder(1, 4)
    paths = [model_of([x], [x * np.arange(4.0) * n]).to_tvm(tmp_path / f"{n}.so") for n in (1, 2)]
    code = """
import convchain, ctypes, sys, tvm
libraries = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in sys.argv[1:]]
print(*(convchain.Runner(path).run({"x": [[1.0] * 4]})["y0"].sum() for path in sys.argv[1:]))
"""
    assert subprocess.check_output([sys.executable, "-c", code, *paths], text=True) == "6.0 12.0\n"


def test_a_module_that_this_cpu_cannot_execute_is_refused(shapes_so, monkeypatch):
    needed = module_file.read_metadata(shapes_so).target["extensions"]
    if not needed:
        pytest.skip("this machine's modules need no extension")
    monkeypatch.setattr(processor, "extensions", lambda: frozenset(needed[1:]))
    monkeypatch.setattr(c_library, "Library", pytest.fail)
    with pytest.raises(ConvchainError, match=f"this CPU lacks {needed[0]}"):
        Runner(shapes_so)


def test_a_cut_file_is_refused(shapes_so, tmp_path):
    (tmp_path / "cut.so").write_bytes(shapes_so.read_bytes()[: shapes_so.stat().st_size * 9 // 10])
    with pytest.raises(ConvchainError, match="cut short"):
        Runner(tmp_path / "cut.so")


@pytest.mark.parametrize("content", [b"", b"<html>", shutil.which("sh")])
def test_another_file_is_refused(content, tmp_path):
    path = tmp_path / "other.so"
    path.write_bytes(content) if isinstance(content, bytes) else shutil.copyfile(content, path)
    with pytest.raises(ConvchainError, match="not a module that convchain compiled"):
        Runner(path)


def test_a_profile_names_the_layers(shapes_so):
    layers = Runner(shapes_so, threads=1).time_layers(INPUTS)
    assert any(label.startswith("conv_2 Conv [1, 32, 20, 20]") for label, _ in layers)
    assert all(seconds >= 0 for _, seconds in layers)


def test_inputs_are_still_checked_after_a_good_call(shapes_so):
    runner, x = Runner(shapes_so), INPUTS["input"]
    scores = runner.run({"input": x})["scores"]
    for same in (x.astype("f8"), np.asfortranarray(x), x.tolist()):
        np.testing.assert_array_equal(runner.run({"input": same})["scores"], scores)
    for wrong in ({"image": x}, {"input": x[:, :2]}, {"input": x.view("i4")}, {"input": x, "more": x}):
        with pytest.raises(ConvchainError, match=r"[Ii]nput"):
            runner.run(wrong)
