"""Writes a graph's kernels, and the function that runs them on TVM's thread pool."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm import tir
from convchain.emit.tvm.cpu.dispatch import write_kernel
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.prepare import prepared
from convchain.emit.tvm.memory import aligned
from convchain.emit.tvm.plan import Step, plan
from convchain.emit.tvm.prepare import ahead_of_steps
from convchain.emit.tvm.program import ENTRY, Functions, Storage, in_kernel_ops
from convchain.emit.tvm.views import View
from convchain.ir import Graph, ops
from convchain.progress import Progress

# Waking the other threads takes about as long as this many cycles of work.
_WORTH_SHARING = 6000


@dataclass(frozen=True)
class _Call:
    function: ir.GlobalVar
    views: list[View]
    threaded: bool


class CpuProgram:
    """`network` takes the number of threads, the inputs, the outputs and the weights."""

    def __init__(self, graph: Graph, typical_sizes: Mapping[str, int], machine: Machine, progress: Progress) -> None:
        self._rules, self._machine = graph.size_rules, machine
        graph = prepared(in_kernel_ops(graph), machine)
        self.storage = Storage(plan(graph, machine.pitch), typical_sizes)
        self.functions = Functions()
        self._scratch_size = 0

        steps, exact = self.storage.plan.steps, ahead_of_steps(graph)
        self._calls = []
        for number, step in enumerate(steps):
            progress("Writing kernels", number, len(steps))
            self._calls.append(self._write_kernel(step, step.group.main in exact, _growth(step)))
        self.functions[ir.GlobalVar(ENTRY)] = tir.function(self._write_entry).with_attr("global_symbol", ENTRY)

    def _write_kernel(self, step: Step, exact: bool, growth: float) -> _Call:
        kernel = CpuKernel(step, self.storage.typical_sizes, self._machine)
        body = tir.function(lambda: write_kernel(kernel, exact, growth)).body
        parameters = [parameter for parameter, _ in kernel.arguments]
        parameters += [*kernel.sizes.values(), kernel.scratch_address, kernel.thread, kernel.threads]
        views = [view for _, view in kernel.arguments]
        self.storage.use(views, step.label + kernel.method)
        self._scratch_size = max(self._scratch_size, kernel.scratch_size)
        threaded = kernel.cycles > _WORTH_SHARING or (bool(kernel.sizes) and kernel.cycles > _WORTH_SHARING / 16)
        return _Call(self.functions.define(tirx.PrimFunc(parameters, body), step), views, threaded)

    def _write_entry(self) -> None:
        threads = T.arg("threads", ir.Var("threads", "int64"))
        scratch_bytes = aligned(self._scratch_size * 4)
        frame = self.storage.enter(self._rules, extra_bytes=threads * scratch_bytes)

        def call(target: _Call, thread: tir.Index, threads: tir.Index) -> None:
            scratch = tir.byte_address(frame.workspace, frame.end + thread * scratch_bytes, "float32")
            arguments = [*map(frame.address, target.views), *frame.sizes.values(), scratch]
            T.evaluate(ir.Call(target.function, [*arguments, tir.index(thread), tir.index(threads)], ret_ty="int32"))

        for number, target in enumerate(self._calls):
            frame.mark(number)
            if target.threaded:
                with T.parallel(tir.index(0), threads) as thread:
                    call(target, thread, threads)
            else:
                call(target, 0, 1)
        frame.mark(len(self._calls))

    def module(self) -> ir.IRModule:
        def kept_apart(name: ir.GlobalVar, function: tirx.PrimFunc) -> tirx.PrimFunc:
            # Inlined kernels would share their buffers, which LLVM has been told do not overlap.
            body = tirx.AttrStmt(0, "compute_scope", ir.StringImm(f"{name.name_hint}_body"), function.body)
            success = tirx.SeqStmt([body, tirx.Return(tirx.const(0, "int32"))])
            return (
                function if name.name_hint == ENTRY else tirx.PrimFunc(function.params, success, ir.PrimType("int32"))
            )

        return ir.IRModule({name: kept_apart(name, function) for name, function in self.functions.items()})


def _growth(step: Step) -> float:
    return 8.0 if isinstance(step.op, ops.Conv) and step.op.weight.size < 400_000 else 1.0
