"""Writes files so that a failure leaves nothing behind, and an earlier output stays."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convchain.errors import ConvchainError, file_errors
from convchain.system.paths import is_present


def is_among(path: Path, files: Iterable[Path]) -> bool:
    return path.exists() and any(other.exists() and path.samefile(other) for other in files)


@contextmanager
def staged(path: Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """Gives a temporary path with the same name. If the block succeeds, it and all beside it move in together."""
    with file_errors("write", path):
        protected = _identities(inputs)
        _check_destination(path, protected)
        with _scratch_folders(path.parent) as (new, old):
            yield new / path.name
            names = sorted((file.name for file in new.iterdir()), key=lambda name: name == path.name)
            for name in names:
                _check_destination(path.with_name(name), protected)
            _move_in(names, new, path.parent, old)


@contextmanager
def staged_folder(folder: Path, names: Iterable[str], inputs: Iterable[Path]) -> Iterator[Path]:
    """Gives an empty folder. If the block succeeds, the files at any depth in it join those that `folder` has.

    `names` are the files that are known beforehand, so that a refusal need not wait for the work.
    """
    with file_errors("write", folder):
        protected, made = _identities(inputs), list[Path]()
        for name in names:
            _check_replaceable(folder / name, protected)
        try:
            _make(folder, made)
            with _scratch_folders(folder) as (new, old):
                yield new
                written = []
                for parent, _, files in os.walk(new):  # from the top
                    below = Path(parent).relative_to(new)
                    _make(folder / below, made)
                    (old / below).mkdir(exist_ok=True)
                    written += [str(below / file) for file in files]
                for name in written:
                    _check_replaceable(folder / name, protected)
                _move_in(written, new, folder, old)
        except BaseException:
            for path in reversed(made):
                with suppress(OSError):  # a signal that comes after the files have moved in
                    path.rmdir()
            raise


def _make(folder: Path, made: list[Path]) -> None:
    if not folder.is_dir():
        with file_errors("make the folder", folder):
            folder.mkdir()
        made.append(folder)


@contextmanager
def _scratch_folders(parent: Path) -> Iterator[tuple[Path, Path]]:
    """One for the new files, and one for those that they replace."""
    folder = tempfile.mkdtemp(prefix=".convchain-", dir=parent)
    try:
        new, old = Path(folder, "new"), Path(folder, "old")
        new.mkdir()
        old.mkdir()
        yield new, old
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


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    return set(map(_identity, filter(os.path.exists, paths)))


def _check_replaceable(path: Path, protected: set[tuple[int, int]]) -> None:
    if path.exists() and _identity(path) in protected:
        raise ConvchainError(f"{path} is one of the inputs. Choose another output with -o.")
    if path.exists() and not path.is_file():
        raise ConvchainError(f"{path} is not a regular file. Give -o a file's name.")


def _check_destination(path: Path, protected: set[tuple[int, int]]) -> None:
    _check_replaceable(path, protected)
    if not (is_present(path.parent) and path.parent.is_dir()):
        raise ConvchainError(f"Cannot write {path}: there is no folder {path.parent}.")
