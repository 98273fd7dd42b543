import pytest
from tvm.target import Target

from convchain import ConvchainError, cuda_toolkit
from convchain.errors import CannotRunHere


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
    (folder / "nvcc").write_text(f'#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\n{script}\n')
    (folder / "nvcc").chmod(0o755)


def compiled(source, arch="sm_87"):
    with Target({"kind": "cuda", "arch": arch}):
        return cuda_toolkit.compile_kernels(source)


def test_a_missing_compiler_is_named_with_its_remedy(tools):
    with pytest.raises(CannotRunHere, match=r"NVRTC or nvcc.*convchain\[cuda\]"):
        compiled("kernels")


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
