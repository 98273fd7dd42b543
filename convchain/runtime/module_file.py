"""What is read from a compiled module, and checked, before any of its code runs."""

import mmap
from pathlib import Path

from convchain.artifact.metadata import MODULE_MARKER, Metadata
from convchain.errors import CannotRunHere, ConvchainError, file_errors
from convchain.system import processor


def read_metadata(path: Path) -> Metadata:
    """Without loading the module, which would run its code."""
    marker = f"\0{MODULE_MARKER}".encode()
    with file_errors("read", path), path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
        start = content.find(marker)
        if start < 0:
            raise ConvchainError(f"{path} is not a module that convchain compiled.")
        _check_not_truncated(path, content[:64], len(content))
        text = content[start + len(marker) : content.find(b"\0", start + 1)]
    return Metadata.from_json(text.decode(errors="replace"), str(path))


def check_processor(path: Path, metadata: Metadata) -> None:
    target = metadata.target
    if target["machine"] != processor.architecture():
        raise CannotRunHere(path, f"it is built for {target['machine']}, and this is {processor.architecture()}")
    if missing := sorted(set(target["extensions"]) - processor.extensions()):
        raise CannotRunHere(path, f"it is built for {target['cpu']}, and this CPU lacks {', '.join(missing)}")


def _check_not_truncated(path: Path, header: bytes, size: int) -> None:
    """The system's loader crashes on a truncated file. An ELF file ends with its table of sections."""
    if header.startswith(b"\x7fELF\x02\x01") and int.from_bytes(header[40:48], "little") > size:
        raise ConvchainError(f"{path} is cut short, at {size} bytes. Copy or convert it again.")
