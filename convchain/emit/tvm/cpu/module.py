"""The Relax functions of a CPU module. Each allocates the outputs and calls the entry function."""

import tvm
from tvm import ir

from convchain.artifact.module_functions import MAIN, PROFILE, TRACE
from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.cpu.entry import entry_function
from convchain.emit.tvm.cpu.program import CpuProgram
from convchain.emit.tvm.library import Compiled
from convchain.emit.tvm.module import RelaxWriter
from convchain.emit.tvm.program import ENTRY


def build(program: CpuProgram, target: tvm.target.Target) -> Compiled:
    writer = RelaxWriter(program.storage)
    for name, clock_view in {**writer.clocks, TRACE: writer.clocks[MAIN]}.items():
        inputs, is_traced = writer.parameters(writer.inputs), tir.index(int(name == TRACE))
        with writer.builder.function(name, inputs, pure=False):
            threads = writer.call(internals.NUM_THREADS, ty_args=[ir.PrimType("int64")])
            outputs, clock = [writer.allocate(view) for view in writer.outputs], writer.allocate(clock_view)
            writer.call(ENTRY, threads, is_traced, *inputs, *outputs, clock)
            writer.finish([clock, writer.labels] if name == PROFILE else outputs)
    module = program.module()
    module[ENTRY] = entry_function(program)
    return Compiled(writer.compiled(module, target), program.storage.constants, program.integer_share)
