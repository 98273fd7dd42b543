"""Links a compiled module and its metadata into one shared library."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm.support import cc

from convchain import processor
from convchain.errors import ConvchainError
from convchain.metadata import MODULE_MARKER, Metadata

_ROOM_FOR_CODE = 16 << 20  # bytes; the largest networks need a tenth

# The assembler reads the bytes from a file, with none of the copies that LLVM would make of them.
_DATA = """\
#ifdef __APPLE__
#define NAME _{symbol}
.const
#else
#define NAME {symbol}
.section .note.GNU-stack, "", %progbits
.section .lrodata, "a" /* placed last on x86-64, where code reaches only 2 GB */
#endif
.globl NAME
.balign 64
NAME: .incbin "{symbol}"
"""


def find_linker(triple: str) -> str:
    """A C compiler for the triple's machine."""
    machine = processor.architecture(triple)
    if machine == processor.architecture():
        names, remedy = [cc.get_cc() or "cc"], "Install gcc or clang"
    else:
        names = [f"{prefix}-{tool}" for prefix in (f"{machine}-linux-gnu", triple) for tool in ("gcc", "clang")]
        remedy = "Install that cross compiler, or convert on the device"
    if linker := next(filter(None, map(shutil.which, names)), None):
        return linker
    raise ConvchainError(f"A module for {machine} needs a linker, and {names[0]} was not found. {remedy}.")


def export(executable: tvm.runtime.Executable, metadata: Metadata, path: Path, linker: str) -> None:
    # Beside the output, since the system's folder for temporary files is often small.
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name).resolve()

        def as_assembly(symbol: str, content: bytes | memoryview) -> str:
            (folder / symbol).write_bytes(content)
            source = folder / f"{symbol}.S"
            source.write_text(_DATA.format(symbol=symbol))
            return str(source)

        def pack_imports(module: tvm.runtime.Module, *_: object) -> str:
            blob = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module)
            return as_assembly(tvm.get_global_func("runtime.ModuleImportsBlobName")(), np.from_dlpack(blob).data)

        def link(output: str, inputs: list[str]) -> None:
            try:
                cc.create_shared(output, [*inputs, "-lm"], cc=linker, cwd=str(folder))
            except RuntimeError as error:
                complaint = str(error).partition("\n")[2].partition("\nCommand line")[0].strip()
                raise ConvchainError(f"{linker} could not link {path.name}: {complaint}") from error

        # LLVM ends the process if the disk fills while it writes, so we find out first.
        (folder / "room").write_bytes(bytes(_ROOM_FOR_CODE))
        (folder / "room").unlink()
        described = as_assembly("convchain_metadata", f"\0{MODULE_MARKER}{metadata.to_json()}\0".encode())
        executable.export_library(
            str(path.resolve()), fcompile=link, fpack_imports=pack_imports, addons=[described], workspace_dir=folder
        )
