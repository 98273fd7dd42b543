"""Compiles graphs for any vector width, and runs them where a stray read or a stale value shows."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from convchain import Runner
from convchain.emit.tvm import cpu
from convchain.emit.tvm.cpu.machine import Machine
from tests.support import IS_LONG, before_a_gap

# LLVM splits vectors that are wider than the processor's, so each of these runs anywhere.
MACHINES = {
    "avx512": Machine.with_features({"avx512f"}),
    "avx2": Machine.with_features({"avx"}),
    "neon": Machine.with_features({"fp-armv8"}),
}
each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)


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
            mock.patch.object(cpu.program, "_PIECE", 1),
            tempfile.TemporaryDirectory() as folder,
        ):
            path = model.to_tvm(Path(folder, "m.so"), verify=False)
            self._runners = {count: Runner(path, count) for count in (1, 2, 3, 5)}

    def __call__(self, inputs, threads=2):
        self._run({name: np.full_like(x, np.nan) for name, x in inputs.items()}, threads)
        return self._run(inputs, threads)

    def _run(self, inputs, threads):
        """The outputs too end at a gap, as a C program's may."""
        with mock.patch.object(np, "empty", lambda shape, dtype: before_a_gap(np.ones(shape, dtype))):
            return list(self._runners[threads].run({name: before_a_gap(x) for name, x in inputs.items()}).values())
