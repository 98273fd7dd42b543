"""Vectorised, threaded kernels for x86-64 and AArch64."""

from collections.abc import Mapping

import tvm

from convchain.emit.tvm import module, targets
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.program import CpuProgram
from convchain.ir import Graph
from convchain.progress import Progress


def build(
    graph: Graph, typical_sizes: Mapping[str, int], target: tvm.target.Target, progress: Progress
) -> tvm.runtime.Executable:
    program = CpuProgram(graph, typical_sizes, Machine.with_features(targets.features(target)), progress)
    progress("Compiling", 0, 0)
    return module.build(program.module(), program.storage, target)
