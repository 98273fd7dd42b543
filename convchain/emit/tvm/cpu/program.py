"""Writes a graph's CPU kernels, and lists the calls that run them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx

from convchain.artifact.quantization import Patch
from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.cpu import costs
from convchain.emit.tvm.cpu.dispatch import problem_of, write_kernel
from convchain.emit.tvm.cpu.fusion import convolutions
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.prepare import in_cpu_ops, planned, prepared
from convchain.emit.tvm.planning.memory import aligned
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import View
from convchain.emit.tvm.program import Functions, Storage
from convchain.ir import Dim, Graph, Node, ops
from convchain.ir.dims import substitute, volume
from convchain.ir.layers import before_thresholds
from convchain.system.progress import Progress

_WORTH_SHARING = 6000  # cycles; waking the other threads takes about as long
_PIECE = 50_000  # cycles; taking one costs about a hundredth of that
_SMALLEST_THREADED = 20  # times that work; a smaller network is better off in one core's cache
_ROOM_TO_GROW = 16  # a dynamic size may bring this many times the typical work
# The budget for storing weights in Winograd's larger form, which keeps a module under twice the size of its weights.
_EXTRA_WEIGHTS = 0.9  # as a fraction of them
_EXTRA_FLOATS = 1 << 20  # but at least this many


@dataclass(frozen=True)
class Call:
    """One step's kernel.

    The function takes the views' addresses, the symbolic sizes, the address of the thread's scratch memory,
    the phase, the piece's number, and the numbers of pieces and of threads.
    """

    function: ir.GlobalVar
    views: list[View]
    cycles: float
    phases: int
    flushes_subnormals: bool


class CpuProgram:
    """The kernels, their calls and their memory. entry.py writes the function that makes those calls."""

    def __init__(
        self,
        graph: Graph,
        typical_sizes: Mapping[str, int],
        machine: Machine,
        progress: Progress,
        int8_patches: Mapping[str, Patch] | None = None,
    ) -> None:
        lowered = prepared(in_cpu_ops(graph), machine)
        self.storage = Storage(planned(lowered, machine, typical_sizes), graph.size_rules, typical_sizes)
        self.calls: list[Call] = []
        self.scratch_bytes = 0  # for each thread
        self._machine, self._kernels = machine, Functions()

        steps = self.storage.plan.steps
        choices = self._choose_methods(
            steps, before_thresholds(lowered), int8_patches or {}, _weight_budget(graph, int8_patches or {})
        )
        self.integer_share = _integer_share(steps, choices, typical_sizes)
        for number, step in enumerate(steps):
            progress("Writing kernels", number, len(steps))
            self.calls.append(self._write_kernel(step, choices.get(number)))
        self._is_threaded = sum(call.cycles for call in self.calls) > _WORTH_SHARING * _SMALLEST_THREADED

    def module(self) -> ir.IRModule:
        """The kernels, as private functions."""
        return ir.IRModule({name: _never_inlined(name, kernel) for name, kernel in self._kernels.items()})

    def pieces(self, call: Call) -> int:
        """How many its work is worth, or 0 if one thread should do it all."""
        typical = min(call.cycles / (_ROOM_TO_GROW if self.storage.typical_sizes else 1), 2**62)
        return math.ceil(typical / call.phases / _PIECE) if self._is_threaded and call.cycles > _WORTH_SHARING else 0

    def _choose_methods(
        self, steps: Sequence[Step], exact: set[Node], int8_patches: Mapping[str, Patch], budget: int
    ) -> dict[int, costs.Choice]:
        """By the number of the step, for each convolution that can be computed in several ways."""
        problems = {
            number: replace(problem, int8_patch=int8_patches.get(first.origin.layer))
            for number, step in enumerate(steps)
            if (first := step.group.first) and (problem := problem_of(step, self.storage.typical_sizes, first in exact))
        }
        return dict(zip(problems, costs.choose(list(problems.values()), self._machine, budget), strict=True))

    def _write_kernel(self, step: Step, choice: costs.Choice | None) -> Call:
        kernel = CpuKernel(step, self.storage.typical_sizes, self._machine)
        body = tir.function(lambda: write_kernel(kernel, choice)).body
        parameters = [parameter for parameter, _ in kernel.arguments]
        parameters += [
            *kernel.sizes.values(),
            kernel.scratch_address,
            kernel.current_phase,
            kernel.piece,
            kernel.pieces,
            kernel.threads,
        ]
        views = [view for _, view in kernel.arguments]
        self.storage.use(views, step.label + kernel.method)
        self.scratch_bytes = max(self.scratch_bytes, aligned(kernel.scratch_size * 4))
        cycles = kernel.cycles * (_ROOM_TO_GROW if kernel.sizes else 1)
        function = self._kernels.define(tirx.PrimFunc(parameters, body), step)
        flushes = self._machine.is_x86 and bool(convolutions(step.group.stages))
        return Call(function, views, cycles, kernel.phases or 1, flushes)


def _integer_share(steps: Sequence[Step], choices: Mapping[int, costs.Choice], sizes: Mapping[str, int]) -> float:
    """Of the convolutions' multiply-adds, how many are in integers."""
    counts = [sum(substitute(_multiply_adds(stage.main), sizes) for stage in step.group.stages) for step in steps]
    in_integers = sum(counts[number] for number, choice in choices.items() if choice.tile.dot)
    return in_integers / max(sum(counts), 1)


def _multiply_adds(node: Node | None) -> Dim:
    return volume(node.shape) * node.op.weight[0].size if node and isinstance(node.op, ops.Conv) else 0


def _weight_budget(graph: Graph, int8_layers: Collection[str]) -> int:
    weights = sum(node.op.weight.size for node in graph.nodes if isinstance(node.op, ops.Conv))
    if int8_layers:  # a large module then stays below the size of its weights in fp32, with room for its code
        return _EXTRA_FLOATS - weights // 32
    return max(int(weights * _EXTRA_WEIGHTS), _EXTRA_FLOATS)


def _never_inlined(name: ir.GlobalVar, kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Inlined kernels would share their buffers, which LLVM has been told do not overlap."""
    body = internals.outlined(f"{name.name_hint}_body", kernel.body)
    success = tirx.Return(tirx.const(0, "int32"))
    return tirx.PrimFunc(kernel.params, tirx.SeqStmt([body, success]), ir.PrimType("int32"))
