"""Finds what TVM needs to use an NVIDIA GPU: the driver, CUDA's runtime library, and a compiler for the kernels."""

import ctypes
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tvm
import tvm_ffi
from tvm.support import nvcc

from convchain.errors import CannotRunHere, ConvchainError

_DRIVER, _RUNTIME = "libcuda.so.1", "libcudart.so.13"
_INSTALL = "pip install 'convchain[cuda]' brings it"


@cache
def why_no_gpu() -> str | None:
    """Makes `tvm.cuda()` ready for use, or says what it lacks."""
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", compile_kernels, override=True)
    if not tvm.get_global_func("device_api.cuda", allow_missing=True):
        if not _load(_DRIVER):
            return "no NVIDIA driver is installed"
        # TVM has passed over its CUDA library in silence, since the system does not search pip's folders.
        if not any(_load(folder / "lib" / _RUNTIME) for folder in _pip_toolkits()) and not _load(_RUNTIME):
            return f"CUDA's runtime library {_RUNTIME} is missing; {_INSTALL}"
        if not _load(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"):
            return "this build of TVM cannot use CUDA"
    return None if tvm.cuda().exist else "the NVIDIA driver shows no GPU, or is older than 580, which CUDA 13 needs"


def present_arch() -> int | None:
    """Such as 87."""
    return None if why_no_gpu() else int(tvm.cuda().compute_version.replace(".", ""))


def why_not(arch: str) -> str | None:
    """Why a module for an architecture such as sm_87 cannot run here."""
    present = present_arch()
    if present and present >= arch_number(arch):
        return None
    return f"it needs an NVIDIA GPU of {arch} or later, and {why_no_gpu() or f'this one is sm_{present}'}"


def arch_number(arch: str) -> int:
    if not (digits := re.fullmatch(r"sm_(\d{2,3})[a-z]?", arch)):
        raise ConvchainError(f"{arch} is not a CUDA architecture, such as sm_87.")
    return int(digits[1])


def compiler() -> str | None:
    if chosen := os.environ.get("TVM_CUDA_COMPILE_MODE"):
        return chosen.lower()
    if _pip_toolkits() and find_spec("cuda") and find_spec("cuda.bindings"):
        return "nvrtc"
    return "nvcc" if shutil.which("nvcc") else None


def compile_kernels(source: str) -> bytes:
    """For the current target, or else the GPU present. It takes seconds, so the result is kept in the user's cache."""
    if not (tool := compiler()):
        raise CannotRunHere(Path("the module"), f"it needs NVRTC or nvcc to compile its kernels; {_INSTALL}")
    arch = nvcc.get_target_compute_version()
    name = hashlib.sha256(f"{tvm.__version__} {tool} {arch} {source}".encode()).hexdigest()
    kept = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "convchain" / "cuda" / name
    with suppress(OSError):
        digest, _, binary = kept.read_bytes().partition(b"\n")
        if digest == _digest(binary):
            return binary
    binary = _compiled(source, tool, arch)
    with suppress(OSError):  # a cache that cannot be written only costs time
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=kept.parent, delete=False) as file:
            file.write(_digest(binary) + b"\n" + binary)
        Path(file.name).replace(kept)
    return binary


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Some of TVM's settings can be given in no other way."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _compiled(source: str, tool: str, arch: str) -> bytes:
    settings, options = {}, []
    if tool == "nvrtc" and (toolkits := _pip_toolkits()):  # whose headers TVM does not find
        settings, options = {"CUDA_PATH": str(toolkits[0])}, [f"-I{toolkits[0] / 'include' / 'cccl'}"]
        for library in toolkits[0].glob("lib/libnvrtc-builtins.so.*"):  # NVRTC opens it by its bare name
            _load(library)
    try:
        with environment(**settings):
            return bytes(nvcc.compile_cuda(source, "cubin", options=options, compiler=tool))
    except (RuntimeError, ValueError, OSError) as error:
        complaint = "\n".join(str(error).replace(source, "").strip().splitlines()[:8])
        raise ConvchainError(
            f"{tool} could not compile the kernels for compute capability {arch}: {complaint}"
        ) from error


def _pip_toolkits() -> list[Path]:
    package = find_spec("nvidia")
    folders = (Path(folder) / "cu13" for folder in (package and package.submodule_search_locations) or ())
    return [folder for folder in folders if (folder / "lib" / _RUNTIME).exists()]


def _load(library: str | Path) -> bool:
    try:
        ctypes.CDLL(str(library))
    except OSError:
        return False
    return True


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
