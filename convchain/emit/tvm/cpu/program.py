"""Writes a graph's kernels, and the function that runs them on TVM's thread pool."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm import library
from convchain.emit.tvm.codegen import tir, tracing
from convchain.emit.tvm.cpu import costs, probes
from convchain.emit.tvm.cpu.dispatch import problem_of, write_kernel
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.prepare import prepared
from convchain.emit.tvm.cpu.system import HUGE_PAGE, on_huge_pages, without_subnormals
from convchain.emit.tvm.planning.memory import aligned
from convchain.emit.tvm.planning.plan import Step, plan
from convchain.emit.tvm.planning.views import View
from convchain.emit.tvm.program import ENTRY, Functions, Storage, in_kernel_ops
from convchain.ir import Graph, ops
from convchain.ir.layers import before_thresholds
from convchain.system.progress import Progress

# Waking the other threads takes about as long as this many cycles of work.
_WORTH_SHARING = 6000
_SMALLEST_THREADED = 20  # times that work; a smaller network is better off in one core's cache
_ROOM_TO_GROW = 16  # a dynamic size may bring this many times the usual work
# Weights that are stored transformed may add this share, which keeps a module under twice their size.
_EXTRA_WEIGHTS = 0.9
_EXTRA_FLOATS = 1 << 20  # or this much, in a small one
_CALLS_PER_FUNCTION = 64  # LLVM's time grows with the square of a function's length


@dataclass(frozen=True)
class _Call:
    function: ir.GlobalVar
    views: list[View]
    cycles: float
    phases: int
    flushes_subnormals: bool


class CpuProgram:
    """`network` takes the number of threads, whether to trace, the inputs, the outputs and the clock."""

    def __init__(self, graph: Graph, typical_sizes: Mapping[str, int], machine: Machine, progress: Progress) -> None:
        self._rules, self._machine = graph.size_rules, machine
        weights = sum(node.op.weight.size for node in graph.nodes if isinstance(node.op, ops.Conv))
        room = max(int(weights * _EXTRA_WEIGHTS), _EXTRA_FLOATS)
        graph = prepared(in_kernel_ops(graph), machine)
        self.storage = Storage(plan(graph, machine.pitch), typical_sizes)
        self.functions = Functions()
        self._scratch_size = 0

        steps, exact = self.storage.plan.steps, before_thresholds(graph)
        posed = {n: problem_of(step, typical_sizes, step.group.main in exact) for n, step in enumerate(steps)}
        problems = {number: problem for number, problem in posed.items() if problem}
        choices = dict(zip(problems, costs.choose(list(problems.values()), machine, room), strict=True))
        self._calls = []
        for number, step in enumerate(steps):
            progress("Writing kernels", number, len(steps))
            self._calls.append(self._write_kernel(step, choices.get(number)))
        self.functions[ir.GlobalVar(ENTRY)] = tir.function(self._write_entry).with_attr("global_symbol", ENTRY)

    def _write_kernel(self, step: Step, choice: costs.Choice | None) -> _Call:
        kernel = CpuKernel(step, self.storage.typical_sizes, self._machine)
        body = tir.function(lambda: write_kernel(kernel, choice)).body
        parameters = [parameter for parameter, _ in kernel.arguments]
        parameters += [
            *kernel.sizes.values(),
            kernel.scratch_address,
            kernel.current_phase,
            kernel.thread,
            kernel.threads,
        ]
        views = [view for _, view in kernel.arguments]
        self.storage.use(views, step.label + kernel.method)
        self._scratch_size = max(self._scratch_size, kernel.scratch_size)
        cycles = kernel.cycles * (_ROOM_TO_GROW if kernel.sizes else 1)
        function = self.functions.define(tirx.PrimFunc(parameters, body), step)
        flushes = self._machine.is_x86 and isinstance(step.op, ops.Conv)
        return _Call(function, views, cycles, kernel.phases or 1, flushes)

    def _write_entry(self) -> None:
        threads, is_traced = (T.arg(name, ir.Var(name, "int64")) for name in ("threads", "is_traced"))
        scratch_bytes = aligned(self._scratch_size * 4)
        frame = self.storage.enter(
            self._rules, library.weights_address(), extra_bytes=threads * scratch_bytes + 2 * HUGE_PAGE
        )
        frame = replace(frame, workspace=on_huge_pages(frame.workspace, frame.end + threads * scratch_bytes))

        is_threaded = sum(call.cycles for call in self._calls) > _WORTH_SHARING * _SMALLEST_THREADED

        def emit(call: _Call, *place: tir.Index) -> None:
            """`place` is the phase, the thread and the number of threads."""
            scratch = tir.argument_address(frame.workspace, frame.end + place[1] * scratch_bytes, "float32")
            arguments = [*map(frame.address, call.views), *frame.sizes.values(), scratch, *map(tir.index, place)]
            with without_subnormals() if call.flushes_subnormals else nullcontext():
                T.evaluate(ir.Call(call.function, arguments, ret_ty="int32"))

        def probe(steps_done: int) -> None:
            probes.note_time(frame, steps_done)
            tracing.show_results(frame, self.storage.plan, steps_done, is_traced)

        def run(number: int, call: _Call) -> None:
            probe(number)
            for phase in range(call.phases):
                if is_threaded and call.cycles > _WORTH_SHARING:
                    with T.parallel(tir.index(0), threads) as thread:
                        emit(call, phase, thread, threads)
                else:
                    emit(call, phase, 0, 1)

        for first in range(0, len(self._calls), _CALLS_PER_FUNCTION):
            with T.attr(0, "compute_scope", f"layers_from_{first}"):
                for number, call in enumerate(self._calls[first : first + _CALLS_PER_FUNCTION], first):
                    run(number, call)
        probe(len(self._calls))

    def module(self) -> ir.IRModule:
        return ir.IRModule(
            {
                name: function if name.name_hint == ENTRY else _never_inlined(name, function)
                for name, function in self.functions.items()
            }
        )


def _never_inlined(name: ir.GlobalVar, kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Inlined kernels would share their buffers, which LLVM has been told do not overlap."""
    body = tirx.AttrStmt(0, "compute_scope", ir.StringImm(f"{name.name_hint}_body"), kernel.body)
    success = tirx.Return(tirx.const(0, "int32"))
    return tirx.PrimFunc(kernel.params, tirx.SeqStmt([body, success]), ir.PrimType("int32"))
