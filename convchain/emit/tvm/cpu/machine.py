"""What the kernels need to know about a processor."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from convchain.emit.tvm.cpu.dot_products import DotProduct
from convchain.ir.dims import ceil_div
from convchain.system import processor

LINE = 16  # floats in a cache line
KIB = 256  # floats in a kibibyte


@dataclass(frozen=True)
class Machine:
    """Sizes count floats. Caches are those of the smaller processors with each instruction set."""

    lanes: int
    registers: int
    l1: int = 32 * KIB
    l2: int = 512 * KIB
    is_x86: bool = False
    cores: int = 4  # to tune for; a module runs on any number
    # Each is set if the precision allows such products, and they are faster.
    dot: DotProduct | None = None  # of int16
    byte_dot: DotProduct | None = None

    @classmethod
    def with_features(cls, features: Collection[str]) -> Machine:
        """`features` are LLVM's names."""
        if "avx512f" in features:
            return cls(lanes=16, registers=32, l2=1024 * KIB)
        if "avx" in features:
            return cls(lanes=8, registers=16)
        return cls(lanes=4, registers=32 if "fp-armv8" in features else 16)

    def as_here(self) -> Machine:
        """With the caches and cores of the machine that this runs on."""
        l1, l2 = ((processor.cache_bytes(level) or 0) // 4 for level in (1, 2))
        return replace(self, l1=l1 or self.l1, l2=min(l2 or self.l2, 2048 * KIB), cores=processor.usable_cores())

    def pitch(self, channels: int) -> int:
        """The stride between pixels: whole vectors, and never one that maps neighbouring pixels to one cache set."""
        if channels < self.lanes:
            return channels
        whole = ceil_div(channels, self.lanes) * self.lanes
        return whole + LINE * (whole % KIB == 0)
