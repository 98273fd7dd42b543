"""What NVIDIA's compiler makes of a program's kernels."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from convchain.emit.tvm import internals, targets
from convchain.emit.tvm.cuda import module
from convchain.emit.tvm.cuda.gpu import Gpu
from convchain.emit.tvm.cuda.program import CudaProgram
from convchain.ir.rewrites import half_precision
from convchain.system.progress import silent

# As TVM compiles them.
_FLAGS = ["-cubin", "--keep", "-O3", "--use_fast_math", "--ptxas-options=-v,--register-usage-level=10"]
_REPORT = re.compile(
    r"Function properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)
# ptxas only remarks on it when it has to add a fence, or to run each `wgmma` to its end before the next.
_WGMMA_REMARK = re.compile(r"\(C75\d\d\) .* function '(\w+)'")
_LOOP = re.compile(r"^(\.L_x_\d+):$(?=(.*BRA[^;]*\(\1\)))", re.DOTALL | re.MULTILINE)  # to the last jump back
_OPCODE = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@\S+ )?([A-Z0-9]+)")
_MULTIPLIERS = ("HGMMA", "HMMA", "FFMA")
# From the CUDA programming guide's table of compute capabilities.
_SHARED_KIB = {75: 64, 86: 99, 87: 163, 90: 227, 120: 99}
ARCHS = [75, 86, 90]
_MAX_THREADS, _REGISTERS = 1024, 65536


@dataclass(frozen=True)
class Usage:
    registers: int
    local_bytes: int  # spilt registers, and arrays that could not be held in registers
    mends_wgmma: bool
    # The compiler takes such a load's memory for constant, and may move it above the wait for the kernel before.
    has_invariant_loads: bool


@dataclass(frozen=True)
class MainLoop:
    multiplier: str  # such as HMMA
    multiplies: int
    others: int


def built(graph, arch, precision, sizes):
    """The program for a typical GPU of the architecture, and its module, which holds the kernels as source."""
    program = CudaProgram(half_precision(graph) if precision == "fp16" else graph, sizes, Gpu.typical(arch), silent)
    with internals.keeping_cuda_source():
        return program, module.build(program, targets.parse(f"cuda:sm_{arch}"))


def source_of(executable):
    return executable.mod.imports[0].imports[0].inspect_source()


def compile_with_nvcc(source: str, arch: int, folder: Path) -> dict[str, Usage]:
    """Leaves kernels.ptx and kernels.cubin in the folder."""
    (folder / "kernels.cu").write_text(source)
    name = f"{arch}a" if arch == 90 else arch  # with wgmma
    command = ["nvcc", *_FLAGS, f"-gencode=arch=compute_{name},code=sm_{name}", "kernels.cu"]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(process.stderr)
    mended, ptx = (
        _WGMMA_REMARK.findall(process.stderr),
        _by_kernel(r"\.entry (\w+)", (folder / "kernels.ptx").read_text()),
    )
    return {
        name: Usage(int(registers), max(int(stack), int(spilt)), name in mended, "ld.global.nc" in ptx[name])
        for name, stack, spilt, registers in _REPORT.findall(process.stderr)
    }


def main_loops(folder: Path) -> dict[str, MainLoop]:
    """From the SASS that `compile_with_nvcc` left: each kernel's loop with the most multiplying instructions."""
    listing = subprocess.check_output(["nvdisasm", "--print-code", "kernels.cubin"], cwd=folder, text=True)
    found = {}
    for name, code in _by_kernel(r"^\.text\.(\w+):$", listing).items():
        loops = [Counter(_OPCODE.findall(body)) for _, body in _LOOP.findall(code)]
        for multiplier in _MULTIPLIERS:
            if loop := max((x for x in loops if x[multiplier]), key=lambda x: x[multiplier], default=None):
                found.setdefault(name, MainLoop(multiplier, loop[multiplier], loop.total() - loop[multiplier]))
    return found


def faults(program, usages: dict[str, Usage], arch: int) -> list[str]:
    """The launches that exceed a limit of the GPU, use local memory, or that the compiler may reorder or has slowed."""
    found = []
    for label, launch in zip(program.storage.labels, program.launches, strict=True):
        usage = usages[launch.name]
        fits = launch.threads <= min(_MAX_THREADS, _REGISTERS // usage.registers)
        is_sound = not (usage.local_bytes or usage.mends_wgmma or usage.has_invariant_loads)
        if not (fits and launch.shared_bytes <= _SHARED_KIB[arch] << 10 and is_sound):
            found.append(f"{label}: {launch.threads} threads, {launch.shared_bytes} bytes shared, {usage}")
    return found


def _by_kernel(heading: str, listing: str) -> dict[str, str]:
    _, *parts = re.split(heading, listing, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))
