"""Compiles graphs for any vector width, and runs them where a stray read or a stale value shows."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tvm
import tvm_ffi

from convchain.emit.tvm import cpu
from convchain.emit.tvm.cpu.machine import Machine
from convchain.runtime.tvm_threads import Threads
from tests.support import IS_LONG, before_a_gap

# LLVM splits vectors that are wider than the processor's, so each of these runs anywhere.
MACHINES = {
    "avx512": Machine.with_features({"avx512f"}),
    "avx2": Machine.with_features({"avx"}),
    "neon": Machine.with_features({"fp-armv8"}),
}
each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)

_THREADS = {count: Threads(count) for count in (1, 2, 3, 5)}


def seeds(quick):
    return pytest.mark.parametrize("seed", range(quick * (25 if IS_LONG else 1)))


class Compiled:
    def __init__(self, model, machine, method=None):
        """`method` is forced on every convolution that has a choice."""
        choose = cpu.costs.choose
        if method:
            choose = mock.Mock(side_effect=lambda problems, *_: [cpu.costs.Choice(method, np.inf, 0)] * len(problems))
        with (
            mock.patch.object(cpu, "machine_of", return_value=machine),
            mock.patch.object(cpu.costs, "choose", choose),
            mock.patch.object(cpu.program, "_WORTH_SHARING", -1),
            tempfile.TemporaryDirectory() as folder,
        ):
            path = model.to_tvm(Path(folder, "m.so"), verify=False)
            self._main = tvm.relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())["main"]

    def __call__(self, inputs, threads=2):
        self._run([np.full_like(x, np.nan) for x in inputs.values()], threads)
        return self._run(inputs.values(), threads)

    def _run(self, arrays, threads):
        result = _THREADS[threads].call(self._main, *(tvm_ffi.from_dlpack(before_a_gap(x)) for x in arrays))
        return [y.numpy() for y in ([result] if hasattr(result, "numpy") else result)]
