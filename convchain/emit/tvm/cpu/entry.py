"""The entry function of a CPU module, which calls the kernels in order on TVM's thread pool."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm import internals, library
from convchain.emit.tvm.codegen import tir, tracing
from convchain.emit.tvm.codegen.tir import Index
from convchain.emit.tvm.cpu.program import Call, CpuProgram
from convchain.emit.tvm.cpu.system import HUGE_PAGE, on_huge_pages, without_subnormals
from convchain.emit.tvm.program import ENTRY, Frame

_CALLS_PER_FUNCTION = 64  # LLVM's time grows with the square of a function's length
_CLOCK_REALTIME = 0  # the one clock that has the same number on every system


def entry_function(program: CpuProgram) -> tirx.PrimFunc:
    """It takes the number of threads, whether to trace, the inputs, the outputs and the clock."""

    def write() -> None:
        threads, is_traced = (T.arg(name, ir.Var(name, "int64")) for name in ("threads", "is_traced"))
        scratch = threads * program.scratch_bytes
        frame = program.storage.enter(library.weights_address(), extra_bytes=scratch + 2 * HUGE_PAGE)
        frame = replace(frame, workspace=on_huge_pages(frame.workspace, frame.end + scratch))

        def probe(steps_done: int) -> None:
            _record_time(frame, steps_done)
            tracing.show_results(frame, program.storage.plan, steps_done, is_traced)

        _call_kernels(program, frame, threads, probe)

    return tir.function(write).with_attr("global_symbol", ENTRY)


def _call_kernels(program: CpuProgram, frame: Frame, threads: Index, probe: Callable[[int], None]) -> None:
    """`probe` writes what runs before each kernel and after the last. It gets the number of those that are done."""

    def emit(call: Call, phase: int, thread: Index, count: Index) -> None:
        scratch = tir.argument_address(frame.workspace, frame.end + thread * program.scratch_bytes, "float32")
        arguments = [*map(frame.address, call.views), *frame.sizes.values(), scratch]
        with without_subnormals() if call.flushes_subnormals else nullcontext():
            T.evaluate(ir.Call(call.function, [*arguments, *map(tir.index, (phase, thread, count))], ret_ty="int32"))

    def run(call: Call) -> None:
        for phase in range(call.phases):
            if program.is_parallel(call):
                with T.parallel(tir.index(0), threads) as thread:
                    emit(call, phase, thread, threads)
            else:
                emit(call, phase, 0, 1)

    for first in range(0, len(program.calls), _CALLS_PER_FUNCTION):
        with internals.outlining(f"layers_from_{first}"):
            for number, call in enumerate(program.calls[first : first + _CALLS_PER_FUNCTION], first):
                probe(number)
                run(call)
    probe(len(program.calls))


def _record_time(frame: Frame, number: int) -> None:
    for _ in tir.when(frame.is_profiled):
        T.evaluate(tirx.call_extern("int32", "clock_gettime", _CLOCK_REALTIME, (frame.clock + 2 * number).address))
