"""The Relax functions of a CUDA module. With fixed shapes, `main` and `profile` each replay one CUDA graph."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax

from convchain.artifact.module_functions import LABELS, MAIN, PROFILE, TRACE, launches_of, tensors_of
from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.cuda import entry
from convchain.emit.tvm.cuda.program import CudaProgram
from convchain.emit.tvm.module import RelaxWriter
from convchain.emit.tvm.planning.memory import Constants
from convchain.emit.tvm.program import ENTRY


def build(program: CudaProgram, target: tvm.target.Target) -> tvm.runtime.Executable:
    module = program.module()
    module.update(entry.host_module(program))
    writer, weights = RelaxWriter(program.storage), _as_constant(program.storage.constants)
    for key, (name, clock_view) in enumerate(writer.clocks.items()):
        recording = _Recording(writer, program, weights, name, key) if program.is_static else None
        inputs = writer.parameters(writer.inputs)
        with writer.builder.function(name, inputs, pure=False):
            outputs = [writer.allocate(view) for view in writer.outputs]
            if recording:
                clock = recording.replay(inputs, outputs)
            else:
                writer.call(ENTRY, tir.index(0), weights, *inputs, *outputs, clock := writer.allocate(clock_view))
            if name == PROFILE:
                host = map(tir.index, (tvm.cpu().dlpack_device_type(), 0))
                outputs = [writer.call(internals.TO_DEVICE, clock, *host), writer.labels]
            writer.finish(outputs)
    if program.is_static:
        with writer.builder.function(LABELS, []):
            writer.finish([writer.labels])
    inputs = writer.parameters(writer.inputs)
    with writer.builder.function(TRACE, inputs, pure=False):
        workspace = [writer.allocate(program.storage.fixed_workspace())] if program.is_static else []
        outputs, clock = [writer.allocate(view) for view in writer.outputs], writer.allocate(writer.clocks[MAIN])
        writer.call(ENTRY, *workspace, tir.index(1), weights, *inputs, *outputs, clock)
        writer.finish(outputs)
    return writer.compiled(module, target)


def _as_constant(weights: Constants) -> relax.Expr:
    """The virtual machine copies it to the GPU."""
    weights.write(content := io.BytesIO())
    return relax.const(tvm.runtime.tensor(np.frombuffer(content.getbuffer(), np.uint8)))


class _Recording:
    """A CUDA graph and the tensors that it works on, which the virtual machine keeps under `key`."""

    def __init__(self, writer: RelaxWriter, program: CudaProgram, weights: relax.Expr, name: str, key: int) -> None:
        self._writer, self._key = writer, tir.index(key)
        self._copies = [entry.copy_function(number) for number in range(len(program.copies))]
        views = [*writer.inputs, *writer.outputs, writer.clocks[name], program.storage.fixed_workspace()]
        with writer.builder.function(tensors_of(name), [], pure=False):
            self._allocate = writer.finish([writer.allocate(view) for view in views])

        # On the first call TVM runs this twice, for real and then to record it. So it must allocate nothing.
        *passed, clock, workspace = tensors = writer.parameters(views)
        with writer.builder.function(launches_of(name), tensors, pure=False):
            writer.call(ENTRY, workspace, tir.index(0), weights, *passed, clock)
            self._launch = writer.finish(tensors)  # unused, but TVM fails on an empty result

    def replay(self, inputs: Sequence[relax.Var], outputs: Sequence[relax.Var]) -> relax.Var:
        """Copies the inputs in, runs the graph, and copies the outputs out. Returns the clock."""
        writer, kept = self._writer, self._builtin(internals.CACHED_ALLOCATION, self._allocate)
        *own, clock = (writer.builder.emit(kept[number]) for number in range(len(self._copies) + 1))
        for number, x in enumerate(inputs):
            writer.call(self._copies[number], x, own[number])
        self._builtin(internals.RUN_OR_CAPTURE, self._launch, kept)
        for number, y in enumerate(outputs, start=len(inputs)):
            writer.call(self._copies[number], own[number], y)
        return clock

    def _builtin(self, name: str, function: ir.GlobalVar, *arguments: Any) -> relax.Var:
        call = relax.op.call_builtin_with_ctx(name, [function, *arguments, self._key], ty_args=function.ty.ret)
        return self._writer.builder.emit(call)
