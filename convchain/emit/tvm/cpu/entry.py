"""The functions through which runtime.c runs the network, and the one through which TVM's `main` reaches runtime.c."""

from collections.abc import Sequence
from contextlib import nullcontext

from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.artifact.c_interface import Status
from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import tir, tracing
from convchain.emit.tvm.codegen.tir import Index, Pointer, Value
from convchain.emit.tvm.cpu import calling
from convchain.emit.tvm.cpu.calling import Parameters
from convchain.emit.tvm.cpu.program import Call, CpuProgram
from convchain.emit.tvm.cpu.system import without_subnormals
from convchain.emit.tvm.program import WRONG_SIZE, Frame, Storage
from convchain.ir.dims import substitute, volume

_CALLS_PER_FUNCTION = 64  # LLVM's time grows with the square of a function's length


def write_measure(storage: Storage, takes: Parameters) -> None:
    """Stores the extents of the inputs and outputs, and the workspace's bytes: -1 if the sizes do not work."""
    sizes, extents, workspace = takes.sizes(storage), takes.array("int64"), takes.array("int64")
    for number, dim in enumerate(dim for view in storage.passed for dim in view.shape):
        (extents + number).store(tir.index(substitute(dim, sizes)))
    _, size = storage.offsets(sizes)
    workspace.store(tir.select(tir.both(*storage.conditions(sizes)), tir.index(size), tir.index(-1)))


def write_network(program: CpuProgram, takes: Parameters) -> None:
    """Hands each kernel's arguments to the pool, in order."""
    storage, context = program.storage, takes.address()
    sizes = takes.sizes(storage)
    bases = takes.buffers(storage.plan.inputs.values()) | takes.buffers(storage.plan.outputs.values())
    weights, workspace, is_traced = takes.address(), takes.address(), takes.number()
    frame = Frame(sizes, bases, weights, storage.constants, workspace, storage.offsets(sizes)[0])
    numbers = {function: number for number, function in enumerate(_distinct(program.calls))}

    def show_results(steps_done: int, slots: Pointer) -> None:
        for layer, dtype, address, layout in tracing.results(frame, storage.plan, steps_done, is_traced):
            calling.call("convchain_show", context, layer, dtype, address, len(layout) // 2, _stored(layout, slots))

    needed = [len(call.views) + len(sizes) for call in program.calls]
    needed += [2 * len(view.shape) for results in storage.plan.layer_results.values() for _, view in results]
    for first in range(0, len(program.calls) + 1, _CALLS_PER_FUNCTION):
        with internals.outlining(f"layers_from_{first}"):
            slots = Pointer.local(max([1, *needed]), "int64")
            for number, call in enumerate([*program.calls, None][first : first + _CALLS_PER_FUNCTION], first):
                show_results(number, slots)
                if call:
                    addresses = [tirx.reinterpret("int64", frame.address(view)) for view in call.views]
                    job = tir.index(numbers[call.function]), _stored([*addresses, *sizes.values()], slots)
                    calling.call(
                        "convchain_spread", context, *job, *map(tir.index, (call.phases, program.pieces(call)))
                    )


def write_kernel_switch(program: CpuProgram, takes: Parameters) -> None:
    """Runs one piece of the kernel with the given number. TIR cannot take a function's address."""
    wanted, arguments, scratch = takes.number(), takes.array("int64"), takes.address("float32")
    phase_and_piece = [takes.number() for _ in ("phase", "piece", "pieces", "threads")]
    for number, call in enumerate(_distinct(program.calls).values()):
        for _ in tir.when(tirx.EQ(wanted, tir.index(number))):
            addresses = [tir.argument_address((arguments + n).live, 0, view.dtype) for n, view in enumerate(call.views)]
            sizes = [(arguments + len(addresses) + n).live for n in range(len(program.storage.typical_sizes))]
            with without_subnormals() if call.flushes_subnormals else nullcontext():
                T.evaluate(ir.Call(call.function, [*addresses, *sizes, scratch, *phase_and_piece], ret_ty="int32"))


def write_tvm_entry(storage: Storage) -> None:
    """It takes the inputs and the outputs as TVM's tensors."""
    sizes, bases = storage.declare_tensors()
    fields = [
        field
        for view in storage.passed
        for field in (
            tirx.reinterpret("int64", bases[view.buffer]),
            substitute(volume(view.shape), sizes) * view.buffer.item_size,
        )
    ]
    slots = Pointer.local(len(fields) + len(sizes), "int64")
    inputs, outputs = _stored([*fields, *sizes.values()], slots), (slots + 2 * len(storage.plan.inputs)).address
    status = tir.let(tirx.call_extern("int32", "convchain_run_for_tvm", (slots + len(fields)).address, inputs, outputs))
    for failure, message in {
        Status.BAD_SIZE: WRONG_SIZE,
        Status.WRONG_PROCESSOR: "This processor lacks instructions that the module needs.",
        Status.BAD_BUFFER: "An input is not aligned as its type asks.",
        Status.OUT_OF_MEMORY: "There is not enough memory.",
    }.items():
        with T.Assert(status != int(failure), message):
            T.evaluate(0)


def _distinct(calls: Sequence[Call]) -> dict[ir.GlobalVar, Call]:
    return {call.function: call for call in calls}


def _stored(values: Sequence[Index], slots: Pointer) -> Value:
    """The address of an array of them."""
    for number, value in enumerate(values):
        (slots + number).store(tir.index(value))
    return slots.address
