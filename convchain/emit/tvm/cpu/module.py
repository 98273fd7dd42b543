"""Assembles a CPU module: the kernels, the functions that runtime.c calls, and a Relax `main` for stock TVM."""

from functools import partial

import tvm

from convchain.artifact.metadata import Metadata
from convchain.artifact.module_functions import MAIN
from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.cpu import calling, entry
from convchain.emit.tvm.cpu.description import description
from convchain.emit.tvm.cpu.program import CpuProgram
from convchain.emit.tvm.library import Compiled
from convchain.emit.tvm.module import RelaxWriter
from convchain.emit.tvm.program import ENTRY


def build(program: CpuProgram, metadata: Metadata, target: tvm.target.Target) -> Compiled:
    storage, module = program.storage, program.module()
    writers = {
        "measure": partial(entry.write_measure, storage),
        "network": partial(entry.write_network, program),
        "kernel": partial(entry.write_kernel_switch, program),
    }
    for field, write in writers.items():
        module[calling.symbol_of(field)] = calling.function(field, write)
    module[ENTRY] = tir.function(partial(entry.write_tvm_entry, storage)).with_attr("global_symbol", ENTRY)

    writer = RelaxWriter(storage)
    inputs = writer.parameters(writer.inputs)
    with writer.builder.function(MAIN, inputs, pure=False):
        outputs = [writer.allocate(view) for view in writer.outputs]
        writer.call(ENTRY, *inputs, *outputs)
        writer.finish(outputs)
    executable = internals.build(writer.builder.get(), module, target)
    return Compiled(
        executable, storage.constants, program.integer_share, description(program, metadata, target, writers)
    )
