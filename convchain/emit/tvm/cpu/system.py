"""What a module asks of the processor, besides arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.codegen import tir

_FLUSH_TO_ZERO, _SUBNORMALS_ARE_ZERO = 1 << 15, 1 << 6  # bits of x86's MXCSR register


@contextmanager
def without_subnormals() -> Iterator[None]:
    """For x86. Trained weights often decay below 1e-38, where Intel's processors take a hundred cycles to multiply."""
    callers, ours = tir.Pointer.local(1, "int32"), tir.Pointer.local(1, "int32")
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.stmxcsr", callers.address))
    ours.store(callers.load() | (_FLUSH_TO_ZERO | _SUBNORMALS_ARE_ZERO))
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.ldmxcsr", ours.address))
    yield
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.ldmxcsr", callers.address))
