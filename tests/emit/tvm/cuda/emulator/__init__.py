"""An NVIDIA GPU, its driver and its compiler, emulated on the CPU. TVM and our modules run on it unchanged."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.emit.tvm.cuda.emulator import nvcc

_SOURCES = Path(__file__).parent
# It ends the image with what that was compiled for, which the driver checks.
_NVCC = """#!/bin/sh
if [ "$1" = --list-gpu-arch ]; then exec printf 'compute_%s\\n' 75 80 86 87 89 90 100 120; fi
export LD_PRELOAD=
{compiler} "$@" || exit
codes=$(echo "$*" | grep -o 'code=[sc][a-z]*_[0-9a-z]*')
while [ "$1" != -o ]; do shift; done
echo $codes >> "$2"
"""


class Emulator:
    def __init__(self, folder: Path) -> None:
        """Builds the driver in `folder`."""
        self.folder = folder
        (folder / "versions").write_text("libcudart.so.13 { global: cu*; };")
        sources = [_SOURCES / "driver.cpp", _SOURCES / "multiprocessor.cpp"]
        flags = ["-std=c++17", "-O2", "-fcf-protection=none", "-shared", "-fPIC", "-Wl,--version-script=versions"]
        subprocess.run(["g++", *flags, *sources, "-ldl", "-o", "libcudart.so.13"], cwd=folder, check=True)
        (folder / "libcuda.so.1").symlink_to("libcudart.so.13")
        compiler = shlex.join([sys.executable, str(_SOURCES / "nvcc.py")])
        (folder / "nvcc").write_text(_NVCC.format(compiler=compiler))
        (folder / "nvcc").chmod(0o755)

    def compiled(self, source: str, arch: int) -> bytes:
        return nvcc.compiled(source, arch, nvcc.SANITIZED, self.folder)

    def environment(self, arch: int | str, sanitized: bool) -> dict[str, str]:
        """For a process that is to find this GPU, or several such as "86,90"."""
        preloaded = [*map(_system_library, ["libasan.so", "libstdc++.so"] * sanitized), self.folder / "libcudart.so.13"]
        return os.environ | {
            "PATH": f"{self.folder}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{self.folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":"),
            "LD_PRELOAD": ":".join(map(str, preloaded)),
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0",
            "TVM_CUDA_COMPILE_MODE": "nvcc",
            "XDG_CACHE_HOME": str(self.folder),
            "EMULATOR_ARCH": str(arch),
            "EMULATOR_FLAGS": nvcc.SANITIZED if sanitized else nvcc.FAST,
            "EMULATOR_FOLDER": str(self.folder),
        }


def _system_library(name: str) -> str:
    return subprocess.run(
        ["g++", f"-print-file-name={name}"], capture_output=True, text=True, check=True
    ).stdout.strip()
