"""The Relax functions `main`, `profile` and `trace`. With fixed shapes the first two each replay one CUDA graph.

`Runner` records graphs of its own: `main_launches` on what `main_tensors` gives, and likewise for `profile`, whose
kernels `labels` names.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.cuda.program import CudaProgram
from convchain.emit.tvm.module import Callers
from convchain.emit.tvm.planning.memory import Constants
from convchain.emit.tvm.planning.views import View
from convchain.emit.tvm.program import ENTRY


def build(program: CudaProgram, target: tvm.target.Target) -> tvm.runtime.Executable:
    callers, weights = Callers(program.storage), _as_constant(program.storage.constants)
    for key, (name, clock_view) in enumerate(callers.clocks.items()):
        recording = _Recording(callers, program, weights, name, key) if program.is_static else None
        inputs = callers.parameters(callers.inputs)
        with callers.builder.function(name, inputs, pure=False):
            outputs = [callers.allocate(view) for view in callers.outputs]
            if recording:
                clock = recording.replay(inputs, outputs)
            else:
                callers.call(ENTRY, tir.index(0), weights, *inputs, *outputs, clock := callers.allocate(clock_view))
            if name == "profile":
                host = map(tir.index, (tvm.cpu().dlpack_device_type(), 0))
                outputs = [callers.call("vm.builtin.to_device", clock, *host), callers.labels]
            callers.give(outputs)
    if program.is_static:
        with callers.builder.function("labels", []):
            callers.give([callers.labels])
    inputs = callers.parameters(callers.inputs)
    with callers.builder.function("trace", inputs, pure=False):
        room = [callers.allocate(_workspace(program))] if program.is_static else []
        outputs, clock = [callers.allocate(view) for view in callers.outputs], callers.allocate(callers.clocks["main"])
        callers.call(ENTRY, *room, tir.index(1), weights, *inputs, *outputs, clock)
        callers.give(outputs)
    return callers.compiled(program.module(target), target)


def _workspace(program: CudaProgram) -> View:
    return View.dense((program.workspace_bytes,), "uint8")


def _as_constant(weights: Constants) -> relax.Expr:
    """The virtual machine copies it to the GPU."""
    weights.write(content := io.BytesIO())
    return relax.const(tvm.runtime.tensor(np.frombuffer(content.getbuffer(), np.uint8)))


class _Recording:
    """A CUDA graph and the tensors that it works on, which the virtual machine keeps under `key`."""

    def __init__(self, callers: Callers, program: CudaProgram, weights: relax.Expr, name: str, key: int) -> None:
        self._callers, self._key = callers, tir.index(key)
        self._copies = [name for name, _ in program.copies]
        views = [*callers.inputs, *callers.outputs, callers.clocks[name], _workspace(program)]
        with callers.builder.function(f"{name}_tensors", [], pure=False):
            self._allocate = callers.give([callers.allocate(view) for view in views])

        # On the first call TVM runs this twice, for real and then to record it. So it must allocate nothing.
        *passed, clock, room = tensors = callers.parameters(views)
        with callers.builder.function(f"{name}_launches", tensors, pure=False):
            callers.call(ENTRY, room, tir.index(0), weights, *passed, clock)
            self._launch = callers.give(tensors)  # unused, but TVM fails on an empty result

    def replay(self, inputs: Sequence[relax.Var], outputs: Sequence[relax.Var]) -> relax.Var:
        """Gives the clock."""
        callers, kept = self._callers, self._builtin("get_cached_alloc", self._allocate)
        *own, clock = (callers.builder.emit(kept[number]) for number in range(len(self._copies) + 1))
        for number, x in enumerate(inputs):
            callers.call(self._copies[number], x, own[number])
        self._builtin("run_or_capture", self._launch, kept)
        for number, y in enumerate(outputs, start=len(inputs)):
            callers.call(self._copies[number], own[number], y)
        return clock

    def _builtin(self, name: str, function: ir.GlobalVar, *arguments: Any) -> relax.Var:
        name, result = f"vm.builtin.cuda_graph.{name}", function.ty.ret
        call = relax.op.call_builtin_with_ctx(name, [function, *arguments, self._key], ty_args=result)
        return self._callers.builder.emit(call)
