"""What the choice of kernels knows about a GPU."""

from dataclasses import dataclass, replace

import tvm

from convchain import cuda_toolkit

KIB, MIB = 1 << 10, 1 << 20
WARP = 32
VECTOR_BYTES = 16  # the widest load


@dataclass(frozen=True)
class Gpu:
    """Rates are per cycle. Only `arch` and `shared_per_block` bear on whether a kernel runs; the rest steer speed."""

    arch: int
    multiprocessors: int
    multiply_adds: int  # float32, for each multiprocessor
    tensor_multiply_adds: int  # float16 with float32 sums, through `mma.sync`; 0 before that instruction
    shared_memory: int
    shared_per_block: int
    cache: int
    memory_bytes: int

    @classmethod
    def of(cls, target: tvm.target.Target) -> Gpu:
        """A typical GPU of the target's generation, or the one in this machine if it is of that generation."""
        gpu = cls.typical(cuda_toolkit.arch_number(str(target.attrs["arch"])))
        is_present = gpu.arch == cuda_toolkit.present_arch()
        return replace(gpu, multiprocessors=tvm.cuda().multi_processor_count) if is_present else gpu

    @classmethod
    def typical(cls, arch: int) -> Gpu:
        if arch in _KNOWN:
            return _KNOWN[arch]
        # Every GPU grants a block 48 KiB.
        return replace(_KNOWN[86 if arch > 75 else 61], arch=arch, shared_per_block=48 * KIB)

    @property
    def copies_asynchronously(self) -> bool:
        return self.arch >= 80

    @property
    def overlaps_kernels(self) -> bool:
        """Whether a kernel can start while the one before it runs: programmatic dependent launch."""
        return self.arch >= 90

    @property
    def threads(self) -> int:
        """About how many keep it busy."""
        return 1024 * self.multiprocessors

    @property
    def has_wgmma(self) -> bool:
        return self.arch == 90


# No block asks for over 99 KiB, so that a module also runs on the generations after its own.
_KNOWN = {
    gpu.arch: gpu
    for gpu in (
        Gpu(53, 1, 128, 0, 64 * KIB, 48 * KIB, MIB // 4, 25),  # Jetson Nano
        Gpu(61, 20, 128, 0, 96 * KIB, 48 * KIB, 2 * MIB, 190),  # GTX 1080
        Gpu(62, 2, 128, 0, 64 * KIB, 48 * KIB, MIB // 2, 45),  # Jetson TX2
        Gpu(72, 8, 64, 0, 96 * KIB, 48 * KIB, MIB // 2, 100),  # Jetson Xavier
        Gpu(75, 68, 64, 256, 64 * KIB, 64 * KIB, 5 * MIB, 380),  # RTX 2080 Ti
        Gpu(80, 108, 64, 1024, 164 * KIB, 99 * KIB, 40 * MIB, 1100),  # A100
        Gpu(86, 68, 128, 256, 100 * KIB, 99 * KIB, 5 * MIB, 440),  # RTX 3080
        Gpu(87, 8, 128, 1024, 164 * KIB, 99 * KIB, 2 * MIB, 100),  # Jetson Orin Nano
        Gpu(89, 76, 128, 256, 100 * KIB, 99 * KIB, 48 * MIB, 290),  # RTX 4080
        Gpu(90, 132, 128, 1280, 228 * KIB, 99 * KIB, 50 * MIB, 1700),  # H100
        Gpu(100, 148, 128, 1024, 228 * KIB, 99 * KIB, 126 * MIB, 4000),  # B200
        Gpu(110, 20, 128, 1024, 228 * KIB, 99 * KIB, 32 * MIB, 170),  # Jetson Thor
        Gpu(120, 84, 128, 256, 100 * KIB, 99 * KIB, 64 * MIB, 360),  # RTX 5080
    )
}
