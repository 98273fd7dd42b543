"""What NVIDIA's compiler makes of a program's kernels."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

# As TVM compiles them.
_FLAGS = ["-w", "-cubin", "--keep", "-O3", "--use_fast_math", "--ptxas-options=-v,--register-usage-level=10"]
_REPORT = re.compile(
    r"Function properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)
# From the CUDA programming guide's table of compute capabilities.
_SHARED_KIB = {75: 64, 87: 163, 90: 227}
ARCHS = list(_SHARED_KIB)
_MAX_THREADS, _REGISTERS = 1024, 65536


@dataclass(frozen=True)
class Usage:
    registers: int
    local_bytes: int  # spilt registers, and arrays that could not be held in registers


def compile_with_nvcc(source: str, arch: int, folder: Path) -> dict[str, Usage]:
    """Leaves kernels.ptx in the folder."""
    (folder / "kernels.cu").write_text(source)
    command = ["nvcc", *_FLAGS, f"-arch=sm_{arch}", "kernels.cu"]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(process.stderr)
    rows = _REPORT.findall(process.stderr)
    return {name: Usage(int(registers), max(int(stack), int(spilt))) for name, stack, spilt, registers in rows}


def faults(program, usages: dict[str, Usage], arch: int) -> list[str]:
    """The launches that exceed a limit of the GPU, or use local memory."""
    found = []
    for label, launch in zip(program.storage.labels, program.launches, strict=True):
        usage = usages[launch.name]
        fits = launch.threads <= min(_MAX_THREADS, _REGISTERS // usage.registers)
        if not fits or launch.shared_bytes > _SHARED_KIB[arch] << 10 or usage.local_bytes:
            found.append(f"{label}: {launch.threads} threads, {launch.shared_bytes} bytes shared, {usage}")
    return found
