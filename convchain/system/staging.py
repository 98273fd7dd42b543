"""Writes files so that a failure leaves nothing behind, and an earlier output stays."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from convchain.errors import ConvchainError, file_errors


def is_among(path: Path, files: Iterable[Path]) -> bool:
    return path.exists() and any(other.exists() and path.samefile(other) for other in files)


@contextmanager
def staged(path: Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """Gives a temporary path with the same name. If the block succeeds, it and all beside it move in together."""
    with file_errors("write", path):
        protected = {_identity(file) for file in inputs if file.exists()}
        _check_destination(path, protected)
        with _scratch_folder(path.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new / path.name
            names = sorted((file.name for file in new.iterdir()), key=lambda name: name == path.name)
            for name in names:
                _check_destination(path.with_name(name), protected)
            _move_in(names, new, path.parent, old)


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix=".convchain-", dir=parent)
    try:
        yield folder
    finally:
        try:
            shutil.rmtree(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # a signal may have cut the first attempt short


def _move_in(names: list[str], new: Path, folder: Path, old: Path) -> None:
    """All or none. The last rename settles it; until then, what the others replace waits in `old`."""
    if not names:
        return
    *companions, last = names
    try:
        for name in companions:
            if (folder / name).exists():
                (folder / name).replace(old / name)
            (new / name).replace(folder / name)
        (new / last).replace(folder / last)
    finally:
        for name in companions if (new / last).exists() else ():
            if (old / name).exists():
                (old / name).replace(folder / name)
            elif not (new / name).exists():
                (folder / name).unlink()


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _check_destination(path: Path, protected: set[tuple[int, int]]) -> None:
    if path.exists() and _identity(path) in protected:
        raise ConvchainError(f"{path} is one of the inputs. Choose another output with -o.")
    if path.exists() and not path.is_file():
        raise ConvchainError(f"{path} is not a regular file. Give -o a file's name.")
    if not path.parent.is_dir():
        raise ConvchainError(f"Cannot write {path}: there is no folder {path.parent}.")
