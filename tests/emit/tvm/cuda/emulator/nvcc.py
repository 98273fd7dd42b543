"""Takes the place of nvcc, which TVM calls with `... arch=compute_90 ... -o IMAGE SOURCE`. It compiles for the CPU."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SANITIZED = "-O0 -fsanitize=address --param asan-instrumentation-with-call-threshold=0"
FAST = "-O2 -march=native"

_END_OF_TVMS_HEADER = "#define ushort unsigned short\n#endif\n"
_BINDER = 'extern "C" BoundKernel* bind_{name}(void** values) {{ return new Bound({name}, {threads}, values); }}'
_ASSEMBLY = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);$', re.DOTALL | re.MULTILINE)
_WGMMA = re.compile(r"wgmma.mma_async.sync.aligned.m64n(\d+)(k\d+.f32.\w+).\w+")
_OPERANDS = {"k16.f32.f16": "kHalves", "k16.f32.bf16": "kBfloat16", "k8.f32.tf32": "kTf32"}


def as_call(statement: re.Match) -> str:
    """Inline PTX as a call of the function that emulates it."""
    instruction, _, operands = "".join(re.findall(r'"([^"]*)"', statement[1])).rstrip(";").partition(" ")
    expressions = re.findall(r'"[=+]?[flr]"\(([^()]*)\)', statement[2])
    if wgmma := _WGMMA.fullmatch(instruction):
        operands = ",".join(re.sub(r"{(%\d+)[^}]*}", r"\1", operands).split(",")[:4])
        instruction, operands = "wgmma", f"{_OPERANDS[wgmma[2]]}, {wgmma[1]}, {operands}"
    operands = re.sub(r"[][{}]", "", operands).replace("%%", "ptx::")
    operands = re.sub(r"%(\d+)", lambda number: expressions[int(number[1])], operands)
    return f"ptx::{re.sub(r'[.:]+', '_', instruction)}({operands});"


def for_the_cpu(source: str) -> str:
    kernels = _ASSEMBLY.sub(as_call, source.partition(_END_OF_TVMS_HEADER)[2])
    kernels = re.sub(r"extern __shared__ __align__\(\d+\) uchar (\w+)\[\];", r"uchar* \1 = emulator_shared;", kernels)
    binders = (
        _BINDER.format(name=name, threads=threads or 1024)
        for threads, name in re.findall(r"__global__ void (?:__launch_bounds__\((\d+)[^)]*\) )?(\w+)\(.*\);", kernels)
    )
    return "\n".join(
        ['#include "device.h"', "using uchar = unsigned char;", "using uint = unsigned;", kernels, *binders]
    )


def compiled(source: str, arch: int | str, flags: str, folder: Path) -> bytes:
    """What the emulated driver takes in place of a cubin."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    (folder / "kernels.cpp").write_text(for_the_cpu(source))
    always = ["-std=c++20", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", f"-I{Path(__file__).parent}"]
    features = [f"-D__CUDA_ARCH__={arch}0", *["-D__CUDA_ARCH_FEAT_SM90_ALL"] * (str(arch) == "90")]
    command = ["g++", *always, *flags.split(), *features, "kernels.cpp", "-o", "kernels.so"]
    subprocess.run(command, cwd=folder, check=True)
    return f"emulated {folder / 'kernels.so'}\0".encode()


if __name__ == "__main__":
    *_, image, source = map(Path, sys.argv)
    arch = re.findall(r"arch=compute_(\d+)", " ".join(sys.argv))[0]
    image.write_bytes(
        compiled(source.read_text(), arch, os.environ["EMULATOR_FLAGS"], Path(os.environ["EMULATOR_FOLDER"]))
    )
