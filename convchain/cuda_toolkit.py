"""Finds what TVM needs to use an NVIDIA GPU: the driver, CUDA's runtime library, and a compiler for the kernels."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tvm
import tvm_ffi
from tvm.support import nvcc

from convchain.errors import CannotRunHere, ConvchainError
from convchain.system.environment import environment

_DRIVER, _RUNTIME, _FATBIN = "libcuda.so.1", "libcudart.so.13", "libnvfatbin.so.13"
_INSTALL = "pip install 'convchain[cuda]' brings it"
_HOPPER = 90  # whose wgmma needs the suffix "a". Code with that suffix runs on no later GPU

_wanted: ContextVar[tuple[int, bool] | None] = ContextVar("wanted", default=None)


def set_up_tvm() -> None:
    """Loads CUDA's libraries into TVM, and makes `compile_kernels` its CUDA compiler for the whole process.

    Raises ConvchainError if there is no GPU to use.
    """
    if reason := why_no_gpu():
        raise ConvchainError(f"TVM cannot use a GPU: {reason}.")


@cache
def why_no_gpu() -> str | None:
    """Does what `set_up_tvm` does, but gives the reason for a failure instead of raising it."""
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", compile_kernels, override=True)
    if not tvm.get_global_func("device_api.cuda", allow_missing=True):
        if not _load(_DRIVER):
            return "no NVIDIA driver is installed"
        # TVM has passed over its CUDA library in silence, since the system does not search pip's folders.
        if not _toolkit_library(_RUNTIME):
            return f"CUDA's runtime library {_RUNTIME} is missing; {_INSTALL}"
        if not _load(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"):
            return "this build of TVM cannot use CUDA"
    return None if tvm.cuda().exist else "the NVIDIA driver shows no GPU, or is older than 580, which CUDA 13 needs"


def present_archs() -> list[int]:
    """Such as 87, for each GPU."""
    count = 0 if why_no_gpu() else tvm.get_global_func("runtime.GetCudaDeviceCount")()
    return [int(tvm.cuda(device).compute_version.replace(".", "")) for device in range(count)]


def present_arch() -> int | None:
    """That of the first GPU, for which conversions are made."""
    return next(iter(present_archs()), None)


def why_not(arch: str, device: int = 0) -> str | None:
    """Why a module for an architecture such as sm_87 cannot run on that GPU."""
    present = present_archs()
    if present and device >= len(present):
        return f"there is no GPU {device}, since the driver shows {len(present)}, counted from 0"
    if present and present[device] >= arch_number(arch):
        return None
    return f"it needs an NVIDIA GPU of {arch} or later, and {why_no_gpu() or f'this one is sm_{present[device]}'}"


def arch_number(arch: str) -> int:
    if not (digits := re.fullmatch(r"sm_(\d{2,3})[a-z]?", arch)):
        raise ConvchainError(f"{arch} is not a CUDA architecture, such as sm_87.")
    return int(digits[1])


def compiler() -> str | None:
    if chosen := os.environ.get("TVM_CUDA_COMPILE_MODE"):
        return chosen.lower()
    # PyTorch brings NVRTC too, but not the headers that TVM's kernels include.
    has_headers = any((folder / "include" / "cccl").exists() for folder in _pip_toolkits())
    if has_headers and _toolkit_library(_FATBIN) and find_spec("cuda") and find_spec("cuda.bindings"):
        return "nvrtc"
    return "nvcc" if shutil.which("nvcc") else None


@contextmanager
def compiling_for(arch: int, and_later: bool) -> Iterator[None]:
    """Tells `compile_kernels`, to which TVM passes only the source, which GPUs the result must suit."""
    token = _wanted.set((arch, and_later))
    try:
        yield
    finally:
        _wanted.reset(token)


def compile_kernels(source: str) -> bytes:
    """By default for the current target, or else the first GPU. It takes seconds, so the user's cache keeps it."""
    if not (tool := compiler()):
        raise CannotRunHere(Path("the module"), f"it needs NVRTC or nvcc to compile its kernels; {_INSTALL}")
    arch, and_later = _wanted.get() or (int(re.sub(r"\D", "", nvcc.get_target_compute_version())), False)
    codes = _codes(tool, arch, and_later)
    name = hashlib.sha256(f"{tvm.__version__} {tool} {codes} {source}".encode()).hexdigest()
    kept = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "convchain" / "cuda" / name
    with suppress(OSError):
        digest, _, binary = kept.read_bytes().partition(b"\n")
        if digest == _digest(binary):
            return binary
    binary = _compiled(source, tool, codes)
    with suppress(OSError):  # a cache that cannot be written only costs time
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=kept.parent, delete=False) as file:
            file.write(_digest(binary) + b"\n" + binary)
        Path(file.name).replace(kept)
    return binary


def _codes(tool: str, arch: int, and_later: bool) -> list[str]:
    """What the compiler is to make: machine code such as sm_86, PTX such as compute_86, or both."""
    known = _known_archs(tool)
    if arch not in known and (older := [other for other in known if other < arch]):
        return [f"compute_{max(older)}"]  # the driver compiles PTX for a GPU that is newer than the toolkit
    return [f"sm_{arch}" + "a" * (arch == _HOPPER), *[f"compute_{arch}"] * and_later]


def _known_archs(tool: str) -> list[int]:
    """None at all if the compiler is broken, which compiling will then report."""
    with suppress(ImportError, OSError, RuntimeError):
        if tool == "nvrtc":
            from cuda.bindings import nvrtc

            return list(nvrtc.nvrtcGetSupportedArchs()[1])
        listing = subprocess.run(["nvcc", "--list-gpu-arch"], capture_output=True, text=True, check=False).stdout
        return [int(number) for number in re.findall(r"compute_(\d+)", listing)]
    return []


def _compiled(source: str, tool: str, codes: list[str]) -> bytes:
    arch = int(re.sub(r"\D", "", codes[0]))
    try:
        return _by_nvrtc(source, codes) if tool == "nvrtc" else _by_nvcc(source, codes, tool, arch)
    except (RuntimeError, ValueError, OSError) as error:
        complaint = "\n".join(str(error).replace(source, "").strip().splitlines()[:8])
        raise ConvchainError(
            f"{tool} could not compile the kernels for compute capability {arch / 10}: {complaint}"
        ) from error


def _by_nvcc(source: str, codes: list[str], tool: str, arch: int) -> bytes:
    pairs = [f"-gencode=arch={code.replace('sm_', 'compute_')},code={code}" for code in codes]
    kind = "fatbin" if len(codes) > 1 else _kind(codes[0])
    options = [f"--threads={len(codes)}", "--no-compress"]
    with tvm.target.Target({"kind": "cuda", "arch": f"sm_{arch}"}):  # without which TVM asks the first GPU
        return bytes(nvcc.compile_cuda(source, kind, pairs, options, compiler=tool))


def _by_nvrtc(source: str, codes: list[str]) -> bytes:
    settings, options = {}, []
    if toolkits := _pip_toolkits():  # whose headers TVM does not find
        settings, options = {"CUDA_PATH": str(toolkits[0])}, [f"-I{toolkits[0] / 'include' / 'cccl'}"]
        for library in toolkits[0].glob("lib/libnvrtc-builtins.so.*"):  # NVRTC opens it by its bare name
            _load(library)
    with environment(**settings), ThreadPoolExecutor(len(codes)) as pool:
        jobs = [pool.submit(nvcc.compile_cuda, source, _kind(code), code, options) for code in codes]
        images = [bytes(job.result()) for job in jobs]
    return images[0] if len(codes) == 1 else _fatbin(dict(zip(codes, images, strict=True)))


def _fatbin(images: dict[str, bytes]) -> bytes:
    """One file of all these, from which the driver picks the best for its GPU."""
    if not (library := _toolkit_library(_FATBIN)):
        raise OSError(f"{_FATBIN} is missing; {_INSTALL}")
    handle, size = ctypes.c_void_p(), ctypes.c_size_t()

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            raise RuntimeError(f"{function} failed with status {status}")

    call("nvFatbinCreate", ctypes.byref(handle), (ctypes.c_char_p * 2)(b"-64", b"-compress=false"), ctypes.c_size_t(2))
    try:
        for code, image in images.items():
            entry = handle, image, ctypes.c_size_t(len(image)), code.partition("_")[2].encode(), code.encode()
            if _kind(code) == "ptx":
                call("nvFatbinAddPTX", *entry, b"")
            else:
                call("nvFatbinAddCubin", *entry)
        call("nvFatbinSize", handle, ctypes.byref(size))
        call("nvFatbinGet", handle, fatbin := ctypes.create_string_buffer(size.value))
        return fatbin.raw
    finally:
        call("nvFatbinDestroy", ctypes.byref(handle))


def _kind(code: str) -> str:
    return "cubin" if code.startswith("sm_") else "ptx"


def _pip_toolkits() -> list[Path]:
    package = find_spec("nvidia")
    folders = (Path(folder) / "cu13" for folder in (package and package.submodule_search_locations) or ())
    return [folder for folder in folders if (folder / "lib" / _RUNTIME).exists()]


def _toolkit_library(name: str) -> ctypes.CDLL | None:
    return next(filter(None, map(_load, [*(str(folder / "lib" / name) for folder in _pip_toolkits()), name])), None)


def _load(library: str | Path) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(library))
    except OSError:
        return None


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
