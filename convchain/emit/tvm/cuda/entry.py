"""The host functions of a CUDA module: the entry function, and one for each kernel outside the network."""

from collections.abc import Sequence
from functools import partial

from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.codegen import tir, tracing
from convchain.emit.tvm.cuda import photos
from convchain.emit.tvm.cuda.kernel import MAX_ELEMENTS
from convchain.emit.tvm.cuda.program import TOO_LARGE, CudaProgram, Launch
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.program import ENTRY
from convchain.ir.dims import substitute


def host_module(program: CudaProgram) -> ir.IRModule:
    writers = {ENTRY: partial(_write_entry, program)}
    for name, launch in program.photo_launches.items():
        _, integers = photos.KERNELS[name]
        writers[name] = partial(_write_launcher, launch, integers)
    for number, (step, launch) in enumerate(program.copies):
        writers[copy_function(number)] = partial(_write_copy, step, launch)
    return ir.IRModule({name: tir.function(write).with_attr("global_symbol", name) for name, write in writers.items()})


def copy_function(number: int) -> str:
    """The name of the one that copies a tensor. The inputs are numbered first, and then the outputs."""
    return f"copy_{number}"


def _write_entry(program: CudaProgram) -> None:
    """It takes a workspace if the shapes are fixed, then whether to trace, the weights, inputs, outputs and clock."""
    storage, workspace = program.storage, None
    if program.is_static:
        workspace = T.arg("workspace", T.buffer([ir.Var("workspace_bytes", "int64")], "uint8", layout=None)).data
    is_traced = T.arg("is_traced", ir.Var("is_traced", "int64"))
    weights = T.arg("weights", T.buffer([tir.index(storage.constants.size)], "uint8", layout=None)).data
    frame = storage.enter(weights, workspace=workspace)
    for extent in sorted(program.dynamic_extents, key=str):
        with T.Assert(substitute(extent, frame.sizes) <= MAX_ELEMENTS, TOO_LARGE):
            T.evaluate(0)

    for number, launch in enumerate([*program.launches, None]):
        for steps_done in program.steps_done.get(number, ()):
            tracing.show_results(frame, storage.plan, steps_done, is_traced)
        for _ in tir.when(frame.is_profiled):
            program.timestamp.emit([(frame.clock + 2 * number).address], frame.sizes)
        if launch:
            with T.serial(0, 1):  # a scope, since TVM would otherwise nest all that follows under each address
                launch.emit([frame.address(view) for view in launch.views], frame.sizes)


def _write_launcher(launch: Launch, integers: Sequence[str]) -> None:
    """It takes the kernel's addresses, and then its integers."""
    names = [*(f"address_{number}" for number in range(len(launch.views))), *integers]
    values = [T.arg(name, ir.Var(name, "int64")) for name in names]
    pairs = zip(values, launch.views, strict=False)
    addresses = [tirx.reinterpret(tir.address_parameter("", view.dtype).ty, value) for value, view in pairs]
    launch.emit(addresses, dict(zip(integers, values[len(addresses) :], strict=True)))


def _write_copy(step: Step, launch: Launch) -> None:
    """It takes the source, and then the target."""
    (source,), target = step.operands, step.out
    tensor = partial(T.buffer, list(map(tir.index, target.shape)), target.dtype, align=1, layout=None)
    bases = {source.buffer: T.arg("source", tensor()).data, target.buffer: T.arg("target", tensor()).data}
    launch.emit([bases[view.buffer] for view in launch.views], {})
