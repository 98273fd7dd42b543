"""Writes a graph's kernels, and the host functions that launch them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import tvm
from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.codegen import tir, tracing
from convchain.emit.tvm.cuda import dispatch, elementwise, instructions, photos
from convchain.emit.tvm.cuda.gpu import Gpu
from convchain.emit.tvm.cuda.kernel import INDEX_TYPE, MAX_ELEMENTS, Context, CudaKernel, Writer
from convchain.emit.tvm.cuda.prepare import planned, prepared
from convchain.emit.tvm.planning.fusion import Group
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import View
from convchain.emit.tvm.program import ENTRY, Functions, Storage
from convchain.errors import ConvchainError
from convchain.ir import Dim, Graph, Node, ops
from convchain.ir.dims import substitute, volume
from convchain.ir.layers import before_thresholds
from convchain.system.progress import Progress

_DEVICE_KERNEL = 2  # TVM's calling convention for what the host launches
_LAUNCH_PARAMETERS = ["blockIdx.x", "threadIdx.x", "tirx.use_dyn_shared_memory"]
_START_EARLY = "tirx.use_programtic_dependent_launch"  # TVM's spelling
_TOO_LARGE = f"CUDA kernels take tensors of up to {MAX_ELEMENTS:,} elements. Use a smaller batch or size."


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


class CudaProgram:
    """`network` takes a workspace if the shapes are fixed, and then whether to trace, the weights, inputs,
    outputs and a clock.
    """

    def __init__(self, graph: Graph, typical_sizes: Mapping[str, int], gpu: Gpu, progress: Progress) -> None:
        self._rules, self.is_static = graph.size_rules, not typical_sizes
        graph = prepared(graph)
        self.storage = Storage(planned(graph, typical_sizes), typical_sizes)
        inputs, outputs = self.storage.plan.inputs, self.storage.plan.outputs
        self._context = Context(gpu, typical_sizes, {view.buffer for view in inputs.values()})
        self._kernels, self._hosts = Functions(), dict[str, tirx.PrimFunc]()

        steps, exact = self.storage.plan.steps, before_thresholds(graph)
        self.launches: list[Launch] = []
        self._extents: set[Dim] = set()
        self._steps_done: dict[int, list[int]] = {}  # by the number of launches that are done
        for number, step in enumerate(steps):
            progress("Writing kernels", number, len(steps))
            self._steps_done.setdefault(len(self.launches), []).append(number)
            for write in dispatch.kernels(step, self._context, step.group.main in exact):
                launch, method = self._written(step, write)
                self.storage.use(launch.views, step.label + method)
                self.launches.append(launch)
        self._steps_done.setdefault(len(self.launches), []).append(len(steps))
        no_layer = _copy_of(ops.Constant(np.zeros((), "f4"))())
        self._stamp, _ = self._written(no_layer, _write_stamp)
        self._define_host(ENTRY, self._write_entry)
        if [len(view.shape) for view in inputs.values()] == [4]:
            for name, (writer, integers) in photos.KERNELS.items():
                self._define_launcher(name, no_layer, writer, integers)

        # A CUDA graph holds addresses, so it works on tensors of its own, which these fill and empty.
        self.copies: list[tuple[str, Launch]] = []
        if self.is_static:
            for node in [*(graph.inputs[name] for name in inputs), *(graph.outputs[name] for name in outputs)]:
                self._define_copy(node)

    def module(self, target: tvm.target.Target) -> ir.IRModule:
        attributes = {
            "target": tvm.target.Target({"kind": "cuda", "arch": target.attrs["arch"]}),
            "calling_conv": _DEVICE_KERNEL,
            "tirx.is_global_func": True,
            "tirx.kernel_launch_params": [_START_EARLY] * self._context.gpu.overlaps_kernels + _LAUNCH_PARAMETERS,
        }
        kernels = {name.name_hint: function.with_attr(attributes) for name, function in self._kernels.items()}
        return ir.IRModule({name: f.with_attr("global_symbol", name) for name, f in (kernels | self._hosts).items()})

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
            raise ConvchainError(f"{kernel.step.label}: {_TOO_LARGE}")
        self._extents |= {extent for extent in extents if not isinstance(extent, int)}

    def _define_host(self, name: str, write: Callable[[], None]) -> None:
        self._hosts[name] = tir.function(write)

    def _write_entry(self) -> None:
        workspace = None
        if self.is_static:
            workspace = T.arg("workspace", T.buffer([ir.Var("room", "int64")], "uint8", layout=None)).data
        is_traced = T.arg("is_traced", ir.Var("is_traced", "int64"))
        weights = T.arg("weights", T.buffer([tir.index(self.storage.constants.size)], "uint8", layout=None)).data
        frame = self.storage.enter(self._rules, weights, workspace=workspace)
        self.workspace_bytes = frame.end + 1
        for extent in sorted(self._extents, key=str):
            with T.Assert(substitute(extent, frame.sizes) <= MAX_ELEMENTS, _TOO_LARGE):
                T.evaluate(0)

        for number, launch in enumerate([*self.launches, None]):
            for steps_done in self._steps_done.get(number, ()):
                tracing.show_results(frame, self.storage.plan, steps_done, is_traced)
            for _ in tir.when(frame.is_profiled):
                self._stamp.emit([(frame.clock + 2 * number).address], frame.sizes)
            if launch:
                with T.serial(0, 1):  # a scope, since TVM would otherwise nest all that follows under each address
                    launch.emit([frame.address(view) for view in launch.views], frame.sizes)

    def _define_launcher(self, name: str, step: Step, writer: Writer, integers: Sequence[str]) -> None:
        """A function that takes a kernel's addresses and integers, and launches it."""
        launch, _ = self._written(step, writer, Context(self._context.gpu, dict.fromkeys(integers, 1)))

        def write() -> None:
            names = [*(f"address_{number}" for number in range(len(launch.views))), *integers]
            values = [T.arg(name, ir.Var(name, "int64")) for name in names]
            pairs = zip(values, launch.views, strict=False)
            addresses = [tirx.reinterpret(tir.address_parameter("", view.dtype).ty, value) for value, view in pairs]
            launch.emit(addresses, dict(zip(integers, values[len(addresses) :], strict=True)))

        self._define_host(name, write)

    def _define_copy(self, node: Node) -> None:
        step, name = _copy_of(node), f"copy_{len(self.copies)}"
        (source,) = step.operands
        launch, _ = self._written(step, elementwise.write, Context(self._context.gpu, {}, [source.buffer]))

        def write() -> None:
            tensor = partial(T.buffer, list(map(tir.index, node.shape)), node.dtype, align=1, layout=None)
            bases = {source.buffer: T.arg("source", tensor()).data, step.out.buffer: T.arg("target", tensor()).data}
            launch.emit([bases[view.buffer] for view in launch.views], {})

        self._define_host(name, write)
        self.copies.append((name, launch))


def _copy_of(node: Node) -> Step:
    return Step(Group(node), [], [View.dense(node.shape, node.dtype)], View.dense(node.shape, node.dtype))


def _write_stamp(kernel: CudaKernel) -> None:
    """The GPU's own time, in seconds and nanoseconds."""
    clock, now = kernel.tensor(View.dense((2,), "int64")), tir.let(instructions.nanoseconds())
    kernel.threads = 1
    clock.store([0], tirx.truncdiv(now, 10**9))
    clock.store([1], tirx.truncmod(now, 10**9))
