"""Writes files so that a failure leaves nothing behind, and an earlier output stays."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from convchain.errors import ConvchainError, file_errors


def is_among(path: Path, files: Iterable[Path]) -> bool:
    return path.exists() and any(other.exists() and path.samefile(other) for other in files)


@contextmanager
def staged(path: Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """Gives a temporary path with the same name. If the block succeeds, it and its companions move in."""
    inputs = list(inputs)
    with file_errors("write", path):
        _check_destination(path, inputs)
        with tempfile.TemporaryDirectory(prefix=".convchain-", dir=path.parent) as folder:
            yield Path(folder) / path.name
            written = sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name)
            for file in written:
                _check_destination(path.with_name(file.name), inputs)
            for file in written:
                file.replace(path.with_name(file.name))


def _check_destination(path: Path, inputs: list[Path]) -> None:
    if is_among(path, inputs):
        raise ConvchainError(f"{path} is one of the inputs. Choose another output with -o.")
    if path.exists() and not path.is_file():
        raise ConvchainError(f"{path} is not a regular file. Give -o a file's name.")
    if not path.parent.is_dir():
        raise ConvchainError(f"Cannot write {path}: there is no folder {path.parent}.")
