"""With CONVCHAIN_REAL_GPU=1, this machine's GPU takes the emulator's place in the tests."""

import os

import pytest

from convchain import cuda_toolkit

IS_REAL = bool(os.environ.get("CONVCHAIN_REAL_GPU"))

only_emulated = pytest.mark.skipif(IS_REAL, reason="it needs the emulator")


class RealGpu:
    def __init__(self) -> None:
        cuda_toolkit.set_up_tvm()
        self.arch = cuda_toolkit.present_arch()

    def compiled(self, source: str, arch: int) -> bytes:
        """Kernels for an older GPU are compiled for this one, as they are when their module is loaded."""
        if arch > self.arch:
            pytest.skip(f"it needs sm_{arch}")
        with cuda_toolkit.compiling_for(self.arch, and_later=False):
            return cuda_toolkit.compile_kernels(source)

    def environment(self, arch: int | str, sanitized: bool) -> dict[str, str]:
        """For a process that is to find CUDA's libraries without convchain's help."""
        folders = [*(str(toolkit / "lib") for toolkit in cuda_toolkit._pip_toolkits()), os.getenv("LD_LIBRARY_PATH")]
        return os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
