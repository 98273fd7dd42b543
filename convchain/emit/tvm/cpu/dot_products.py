"""The instructions that multiply the narrow integers in each 32-bit lane, and add them to that lane's sum."""

from collections.abc import Collection
from dataclasses import dataclass

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Value

_PMADDWD, _PMADDUBSW = "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmadd.ub.sw"


@dataclass(frozen=True)
class DotProduct:
    feature: str  # LLVM's name for the extension that has it
    lanes: int
    bits: int  # of each integer
    intrinsic: str
    cycles: float = 1  # as a multiple of a float32 multiply-add's, with the instructions that must follow it
    offset: int = 0  # is added to each input, where the instruction takes those as unsigned

    @property
    def terms(self) -> int:
        """How many products a lane sums."""
        return 32 // self.bits

    @property
    def accumulates(self) -> bool:
        """Otherwise an addition follows, which needs registers."""
        return self.intrinsic not in (_PMADDWD, _PMADDUBSW)

    @property
    def saturates(self) -> bool:
        """Whether each pair of products must fit in 16 bits."""
        return self.intrinsic == _PMADDUBSW

    def add(self, total: Value, inputs: Value, weights: Value) -> Value:
        """Each lane of `inputs` and `weights` holds `terms` integers, whatever its type says."""
        narrow = tir.vector_type(f"int{self.bits}", self.terms * self.lanes)
        operands, sums = [tirx.reinterpret(narrow, x) for x in (inputs, weights)], tir.vector_type("int32", self.lanes)
        if self.accumulates:
            return tirx.call_llvm_pure_intrin(sums, self.intrinsic, total, *operands)
        if self.saturates:
            pairs = tirx.call_llvm_pure_intrin(tir.vector_type("int16", 2 * self.lanes), _PMADDUBSW, *operands)
            operands = [pairs, tir.splat(1, 2 * self.lanes, "int16")]
        return total + tirx.call_llvm_pure_intrin(sums, _PMADDWD, *operands)


# Without VNNI, AVX-512 has no third unit for the additions, and NEON's 16-bit products are no faster than float32's.
_DOT_PRODUCTS = (
    DotProduct("avx512vnni", 16, 16, "llvm.x86.avx512.vpdpwssd.512"),
    DotProduct("avx512vnni", 16, 8, "llvm.x86.avx512.vpdpbusd.512", offset=128),
    DotProduct("avxvnni", 8, 16, "llvm.x86.avx512.vpdpwssd.256"),
    DotProduct("avxvnni", 8, 8, "llvm.x86.avx512.vpdpbusd.256", offset=128),
    DotProduct("avx2", 8, 16, _PMADDWD, cycles=1.4),
    DotProduct("avx2", 8, 8, _PMADDUBSW, cycles=2.1, offset=128),
    DotProduct("dotprod", 4, 8, "llvm.aarch64.neon.sdot"),
)


def fastest(features: Collection[str], lanes: int, bits: int) -> DotProduct | None:
    """None where integers of this width would gain nothing."""
    return next((x for x in _DOT_PRODUCTS if x.feature in features and (x.lanes, x.bits) == (lanes, bits)), None)


def of_bytes(feature: str) -> DotProduct:
    """The 8-bit one of that extension. Raises KeyError if there is none."""
    return {dot.feature: dot for dot in _DOT_PRODUCTS if dot.bits == 8}[feature]
