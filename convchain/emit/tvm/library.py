"""Links a compiled module, its weights and its metadata into one shared library."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import tvm
from tvm.support import cc

from convchain.artifact.c_interface import HEADER
from convchain.artifact.metadata import MODULE_MARKER, Metadata
from convchain.emit.tvm import internals
from convchain.emit.tvm.planning.memory import ALIGNMENT, Constants
from convchain.errors import ConvchainError
from convchain.system import processor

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
.balign {alignment}
NAME: .incbin "{symbol}"
"""
_RUNTIME = Path(__file__).parent / "cpu/runtime.c"
_AS_C = ["-x", "c", "-std=gnu11", "-fPIC", "-fvisibility=hidden", f"-I{HEADER.parent}", f"-I{_RUNTIME.parent}"]
_IS_ELF = sys.platform != "darwin"
# A module calls its own functions, though others in the program have the same names, and needs no C++ library.
_ELF_OPTIONS = ["-Wl,-Bsymbolic", "-Wl,--as-needed"]
# glibc 2.34 moved these into libc under a new version, which older systems lack. So a module is linked against
# stand-ins for their former homes, which give them no version. Every glibc still has files of those names.
_FORMER_HOMES = {
    "libpthread.so.0": "pthread_create pthread_join pthread_sigmask sem_destroy sem_init sem_post sem_wait",
    "libdl.so.2": "dlsym",
}
_STAND_IN = """\
#include <limits.h>
#ifdef __GLIBC__
{functions}
#endif
"""


@dataclass(frozen=True)
class Compiled:
    executable: tvm.runtime.Executable
    # For kernels that read them in the mapped file. TVM's own constants are copied three times on loading.
    weights: Constants | None = None
    integer_share: float = 0.0  # of the convolutions' multiply-adds, how many are in integers
    description: str | None = None  # the C source that runtime.c needs of a CPU module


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


def export(compiled: Compiled, metadata: Metadata, path: Path, linker: str) -> None:
    # Beside the output, since the system's folder for temporary files is often small.
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name).resolve()

        def as_assembly(symbol: str, write: Callable[[BinaryIO], object]) -> str:
            with (folder / symbol).open("wb") as file:
                write(file)
            source = folder / f"{symbol}.S"
            source.write_text(_DATA.format(symbol=symbol, alignment=ALIGNMENT))
            return str(source)

        def pack_imports(module: tvm.runtime.Module, *_: object) -> str:
            symbol, blob = internals.serialised_imports(module)
            return as_assembly(symbol, lambda file: file.write(blob.data))

        def link(output: str, inputs: list[str]) -> None:
            with _linking(linker, path.name):
                cc.create_shared(output, [*inputs, *c_parts, "-lm"], cc=linker, cwd=str(folder))

        description = f"\0{MODULE_MARKER}{metadata.to_json()}\0".encode()
        addons = [as_assembly("convchain_metadata", lambda file: file.write(description))]
        if compiled.weights:
            addons.append(as_assembly("convchain_weights", compiled.weights.write))
        c_parts: list[str] = []
        if compiled.description:
            (folder / "model.c").write_text(compiled.description)
            with _linking(linker, path.name):
                files = _runtime_files(linker)
            for file, content in files.items():
                (folder / file).write_bytes(content)
            c_parts = [*_ELF_OPTIONS * _IS_ELF, *files, *_AS_C, "model.c", "-pthread", "-ldl"]
        # LLVM ends the process if the disk fills while it writes, so we find out first.
        (folder / "room").write_bytes(bytes(_ROOM_FOR_CODE))
        (folder / "room").unlink()
        compiled.executable.export_library(
            str(path.resolve()), fcompile=link, fpack_imports=pack_imports, addons=addons, workspace_dir=folder
        )


@cache
def _runtime_files(compiler: str) -> dict[str, bytes]:
    """What every CPU module is linked with, by name."""
    homes = _FORMER_HOMES if _IS_ELF else {}
    with tempfile.TemporaryDirectory() as folder:
        cc.create_executable(f"{folder}/runtime.o", [str(_RUNTIME)], ["-c", "-O1", *_AS_C], cc=compiler)
        for home, names in homes.items():
            source = Path(folder, "stand_in.c")
            source.write_text(_STAND_IN.format(functions="\n".join(f"void {x}(void) {{}}" for x in names.split())))
            options = ["-nostdlib", f"-Wl,-soname,{home}"]
            cc.create_shared(f"{folder}/{home}", ["-x", "c", "-w", str(source)], options, cc=compiler)
        return {name: Path(folder, name).read_bytes() for name in ("runtime.o", *homes)}


@contextmanager
def _linking(linker: str, name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        complaint = str(error).partition("\n")[2].partition("\nCommand line")[0].strip()
        raise ConvchainError(f"{linker} could not link {name}: {complaint}") from error
