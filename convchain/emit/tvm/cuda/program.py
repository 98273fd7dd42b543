"""Writes a graph's CUDA kernels, and lists the launches that run them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.cuda import dispatch, elementwise, instructions, photos
from convchain.emit.tvm.cuda.gpu import Gpu
from convchain.emit.tvm.cuda.kernel import INDEX_TYPE, MAX_ELEMENTS, Context, CudaKernel, Writer
from convchain.emit.tvm.cuda.prepare import planned, prepared
from convchain.emit.tvm.planning.fusion import Group
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import View
from convchain.emit.tvm.program import Functions, Storage
from convchain.errors import ConvchainError
from convchain.ir import Dim, Graph, Node, ops
from convchain.ir.dims import substitute, volume
from convchain.ir.layers import before_thresholds
from convchain.system.progress import Progress

TOO_LARGE = f"CUDA kernels take tensors of up to {MAX_ELEMENTS:,} elements. Use a smaller batch or size."


@dataclass(frozen=True)
class Launch:
    name: str
    views: Sequence[View]
    blocks: Dim
    threads: int
    shared_bytes: int

    def emit(self, addresses: Sequence[tir.Value], sizes: Mapping[str, tir.Value]) -> None:
        geometry = [tir.index(substitute(self.blocks, sizes)), self.threads, self.shared_bytes]
        narrow_sizes = (tir.cast(size, INDEX_TYPE) for size in sizes.values())
        T.evaluate(tirx.call_packed(self.name, *addresses, *narrow_sizes, *geometry))


def kernel_module(kernels: Mapping[str, tirx.PrimFunc], gpu: Gpu) -> ir.IRModule:
    """The kernels as device functions, which `Launch.emit` can launch by these names."""
    return ir.IRModule(
        {name: internals.as_cuda_kernel(f, name, gpu.arch, gpu.overlaps_kernels) for name, f in kernels.items()}
    )


class CudaProgram:
    """The kernels, their launches and their memory. entry.py writes the host functions that make those launches."""

    def __init__(self, graph: Graph, typical_sizes: Mapping[str, int], gpu: Gpu, progress: Progress) -> None:
        rules, self.is_static = graph.size_rules, not typical_sizes
        graph = prepared(graph)
        self.storage = Storage(planned(graph, typical_sizes), rules, typical_sizes)
        inputs, outputs = self.storage.plan.inputs, self.storage.plan.outputs
        self._context = Context(gpu, typical_sizes, {view.buffer for view in inputs.values()})
        self._kernels = Functions()
        self.dynamic_extents: set[Dim] = set()  # which must stay within MAX_ELEMENTS at run time

        steps, exact = self.storage.plan.steps, before_thresholds(graph)
        self.launches: list[Launch] = []
        self.steps_done: dict[int, list[int]] = {}  # by the number of launches that are done
        for number, step in enumerate(steps):
            progress("Writing kernels", number, len(steps))
            self.steps_done.setdefault(len(self.launches), []).append(number)
            for write in dispatch.kernels(step, self._context, step.group.first in exact):
                launch, method = self._written(step, write)
                self.storage.use(launch.views, step.label + method)
                self.launches.append(launch)
        self.steps_done.setdefault(len(self.launches), []).append(len(steps))

        no_layer = _copy_of(ops.Constant(np.zeros((), "f4"))())
        self.timestamp, _ = self._written(no_layer, _write_timestamp)
        self.photo_launches: dict[str, Launch] = {}
        if [len(view.shape) for view in inputs.values()] == [4]:
            for name, (writer, integers) in photos.KERNELS.items():
                self.photo_launches[name], _ = self._written(no_layer, writer, Context(gpu, dict.fromkeys(integers, 1)))

        # A CUDA graph holds addresses, so it works on tensors of its own. Inputs are copied in, and outputs out.
        self.copies: list[tuple[Step, Launch]] = []
        if self.is_static:
            for node in [*(graph.inputs[name] for name in inputs), *(graph.outputs[name] for name in outputs)]:
                step = _copy_of(node)
                launch, _ = self._written(step, elementwise.write, Context(gpu, {}, [step.operands[0].buffer]))
                self.copies.append((step, launch))

    def module(self) -> ir.IRModule:
        return kernel_module({name.name_hint: kernel for name, kernel in self._kernels.items()}, self._context.gpu)

    def _written(self, step: Step, write: Writer, context: Context | None = None) -> tuple[Launch, str]:
        kernel = CudaKernel(step, context or self._context)
        self._check_sizes([*step.main_inputs, *step.results], kernel)
        name = self._kernels.define(kernel.written_by(write), step).name_hint
        views = [view for _, view in kernel.arguments]
        self._check_sizes(views, kernel)
        return Launch(name, views, kernel.blocks, kernel.threads, kernel.shared_bytes), kernel.method

    def _check_sizes(self, views: Sequence[View], kernel: CudaKernel) -> None:
        extents = {extent for view in views for extent in (view.buffer.size, volume(view.shape))}
        if max(map(kernel.typical, extents)) > MAX_ELEMENTS:
            raise ConvchainError(f"{kernel.step.label}: {TOO_LARGE}")
        self.dynamic_extents |= {extent for extent in extents if not isinstance(extent, int)}


def _copy_of(node: Node) -> Step:
    return Step(Group(node), [], [View.dense(node.shape, node.dtype)], View.dense(node.shape, node.dtype))


def _write_timestamp(kernel: CudaKernel) -> None:
    """The GPU's own time, in seconds and nanoseconds."""
    clock, now = kernel.tensor(View.dense((2,), "int64")), tir.let(instructions.nanoseconds())
    kernel.threads = 1
    clock.store([0], tirx.truncdiv(now, 10**9))
    clock.store([1], tirx.truncmod(now, 10**9))
