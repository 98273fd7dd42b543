"""The Relax functions `main`, `profile` for timing, and `trace` for looking at each layer's result."""

import tvm
from tvm import ir

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.cpu.program import CpuProgram
from convchain.emit.tvm.library import Compiled
from convchain.emit.tvm.module import Callers
from convchain.emit.tvm.program import ENTRY


def build(program: CpuProgram, target: tvm.target.Target) -> Compiled:
    callers = Callers(program.storage)
    for name, clock_view in {**callers.clocks, "trace": callers.clocks["main"]}.items():
        inputs, is_traced = callers.parameters(callers.inputs), tir.index(int(name == "trace"))
        with callers.builder.function(name, inputs, pure=False):
            threads = callers.call("runtime.NumThreads", ty_args=[ir.PrimType("int64")])
            outputs, clock = [callers.allocate(view) for view in callers.outputs], callers.allocate(clock_view)
            callers.call(ENTRY, threads, is_traced, *inputs, *outputs, clock)
            callers.give([clock, callers.labels] if name == "profile" else outputs)
    return Compiled(callers.compiled(program.module(), target), program.storage.constants)
