"""What a module asks of the operating system and the processor, besides arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.codegen import tir

HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14  # Linux's; other systems decline it
_FLUSH_TO_ZERO, _SUBNORMALS_ARE_ZERO = 1 << 15, 1 << 6  # bits of x86's MXCSR register


def on_huge_pages(memory: tir.Value, size: tir.Index) -> tir.Value:
    """Aligns `memory` to a huge page, and asks for `size` bytes of those. Layers on large maps gain a sixth."""
    gap = -tirx.Cast("int64", tirx.reinterpret("uint64", memory)) & (HUGE_PAGE - 1)
    start = tir.let(tir.argument_address(memory, gap, "uint8"))
    pages = tir.quotient(size + HUGE_PAGE // 2, HUGE_PAGE)
    T.evaluate(tirx.call_extern("int32", "madvise", start, tir.index(pages * HUGE_PAGE), _MADV_HUGEPAGE))
    return start


@contextmanager
def without_subnormals() -> Iterator[None]:
    """For x86. Trained weights often decay below 1e-38, where Intel's processors take a hundred cycles to multiply."""
    callers, ours = tir.Pointer.local(1, "int32"), tir.Pointer.local(1, "int32")
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.stmxcsr", callers.address))
    ours.store(callers.load() | (_FLUSH_TO_ZERO | _SUBNORMALS_ARE_ZERO))
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.ldmxcsr", ours.address))
    yield
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.ldmxcsr", callers.address))
