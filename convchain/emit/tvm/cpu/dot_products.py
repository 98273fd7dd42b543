"""The instructions that multiply pairs of 16-bit integers, and add them to 32-bit sums."""

from collections.abc import Collection
from dataclasses import dataclass

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Value


@dataclass(frozen=True)
class DotProduct:
    feature: str  # LLVM's name for the extension that has it
    lanes: int
    intrinsic: str
    accumulates: bool  # otherwise an addition follows, which needs registers
    cycles: float  # as a multiple of a float32 multiply-add's, with that addition

    def add(self, total: Value, a: Value, b: Value) -> Value:
        """Each lane of `a` and `b` holds two int16, whatever its type says."""
        pairs = (tirx.reinterpret(tir.vector_type("int16", 2 * self.lanes), x) for x in (a, b))
        sums = tir.vector_type("int32", self.lanes)
        if self.accumulates:
            return tirx.call_llvm_pure_intrin(sums, self.intrinsic, total, *pairs)
        return total + tirx.call_llvm_pure_intrin(sums, self.intrinsic, *pairs)


# Without VNNI, AVX-512 has no third unit for the additions, and NEON's 16-bit products are no faster than float32's.
_DOT_PRODUCTS = (
    DotProduct("avx512vnni", 16, "llvm.x86.avx512.vpdpwssd.512", accumulates=True, cycles=1),
    DotProduct("avxvnni", 8, "llvm.x86.avx512.vpdpwssd.256", accumulates=True, cycles=1),
    DotProduct("avx2", 8, "llvm.x86.avx2.pmadd.wd", accumulates=False, cycles=1.4),
)


def fastest(features: Collection[str], lanes: int) -> DotProduct | None:
    """None where integers would gain nothing."""
    return next((dot for dot in _DOT_PRODUCTS if dot.feature in features and dot.lanes == lanes), None)
