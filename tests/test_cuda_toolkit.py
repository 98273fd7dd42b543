import re
import shutil
import struct

import pytest
from tvm.target import Target

from convchain import ConvchainError, cuda_toolkit
from convchain.errors import CannotRunHere

KNOWN = 'if [ "$1" = --list-gpu-arch ]; then echo compute_75 compute_87 compute_90 compute_120; exit; fi'
# The constants show which branch was compiled.
FEATURES = """
extern "C" __global__ void kernel(int* out) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  asm volatile("wgmma.fence.sync.aligned;");
  *out = 0x12345678;
#else
  *out = 0x7654321;
#endif
}
"""


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The only folder on the PATH. The cache is in it too."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TVM_CUDA_COMPILE_MODE", raising=False)
    monkeypatch.setattr(cuda_toolkit, "_pip_toolkits", list)
    return tmp_path


def install_nvcc(folder, script):
    """Its last arguments are `-o`, the output and the source."""
    (folder / "nvcc").write_text(f'#!/bin/sh\n{KNOWN}\nall="$*"\nwhile [ "$1" != -o ]; do shift; done\n{script}\n')
    (folder / "nvcc").chmod(0o755)


def compiled(source, arch="sm_87"):
    with Target({"kind": "cuda", "arch": arch}):
        return cuda_toolkit.compile_kernels(source)


def test_a_missing_compiler_is_named_with_its_remedy(tools):
    with pytest.raises(CannotRunHere, match=r"NVRTC or nvcc.*convchain\[cuda\]"):
        compiled("kernels")


def test_an_nvrtc_without_its_headers_gives_way_to_nvcc(tools, monkeypatch):
    monkeypatch.setattr(cuda_toolkit, "_pip_toolkits", lambda: [tools])
    install_nvcc(tools, "")
    assert cuda_toolkit.compiler() == "nvcc"


def test_a_compilers_complaint_is_shown_without_the_source(tools):
    install_nvcc(tools, "echo Unsupported gpu architecture; exit 1")
    with pytest.raises(ConvchainError, match=r"(?s)capability 5\.3.*Unsupported gpu architecture") as refusal:
        compiled("pages of source", "sm_53")
    assert "pages of source" not in str(refusal.value)


def test_kernels_are_compiled_once_for_each_source_and_gpu(tools):
    install_nvcc(tools, 'echo first > "$2"')
    assert compiled("kernels") == b"first\n"
    install_nvcc(tools, 'echo second > "$2"')
    assert compiled("kernels") == b"first\n"
    assert compiled("others") == compiled("kernels", "sm_90") == b"second\n"

    for entry in (tools / "convchain" / "cuda").iterdir():
        entry.write_bytes(entry.read_bytes()[:-2])
    assert compiled("kernels") == b"second\n"


def test_a_cache_that_cannot_be_written_does_no_harm(tools):
    (tools / "convchain").write_text("a file")
    install_nvcc(tools, 'echo binary > "$2"')
    assert compiled("kernels") == b"binary\n"


@pytest.mark.parametrize(
    ("arch", "and_later", "wanted"),
    [
        (87, False, "--cubin code=sm_87"),
        (90, False, "--cubin code=sm_90a"),
        (90, True, "--fatbin code=sm_90a code=compute_90"),
        (120, True, "--fatbin code=sm_120 code=compute_120"),
        (100, False, "--ptx code=compute_90"),
        (130, True, "--ptx code=compute_120"),
    ],
)
def test_the_forms_that_are_compiled(tools, arch, and_later, wanted):
    install_nvcc(tools, 'echo "$all" > "$2"')
    with cuda_toolkit.compiling_for(arch, and_later):
        command = cuda_toolkit.compile_kernels("kernels").decode()
    assert " ".join(re.findall(r"^--\w+|code=[sc]\w+", command)) == wanted


@pytest.fixture(params=["nvrtc", "nvcc"])
def real_compiler(request, tmp_path, monkeypatch):
    if not (shutil.which("nvcc") if request.param == "nvcc" else cuda_toolkit.compiler() == "nvrtc"):
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", request.param)


def entries_of(fatbin):
    """The kind, architecture and payload of each, where kind 1 is PTX and 2 is machine code."""
    assert fatbin[:4] == struct.pack("<I", 0xBA55ED50)
    at = 16
    while at < len(fatbin):
        kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", fatbin, at)
        yield kind, arch, fatbin[at + header : (at := at + header + size)]


def test_a_module_for_hopper_holds_its_own_instructions_and_ptx_for_later_gpus(real_compiler):
    with cuda_toolkit.compiling_for(90, and_later=True):
        (ptx, cubin) = sorted(entries_of(cuda_toolkit.compile_kernels(FEATURES)))
    assert (ptx[:2], cubin[:2]) == ((1, 90), (2, 90))
    assert cubin[2].startswith(b"\x7fELF") and struct.pack("<I", 0x12345678) in cubin[2]
    assert b".target sm_90\n" in ptx[2] and str(0x7654321).encode() in ptx[2] and b"wgmma" not in ptx[2]


def test_a_gpu_newer_than_the_compiler_gets_ptx(real_compiler):
    ptx = compiled(FEATURES, "sm_990")
    assert re.search(rb"^\.target sm_1\d\d$", ptx, re.MULTILINE) and b".entry kernel" in ptx


def test_setting_up_tvm_without_a_gpu_says_why(monkeypatch):
    monkeypatch.setattr(cuda_toolkit, "why_no_gpu", lambda: "no NVIDIA driver is installed")
    with pytest.raises(ConvchainError, match="no NVIDIA driver"):
        cuda_toolkit.set_up_tvm()
