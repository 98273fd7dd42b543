"""Files of NumPy arrays."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convchain.errors import ConvchainError, file_errors
from convchain.ir.signature import Arrays

ARRAY_SUFFIXES = (".npy", ".npz")


def read_inputs(names: Sequence[str], files: Sequence[Path]) -> Arrays:
    """One .npz with the inputs by name, or an .npy for each input, in order."""
    suffixes = [file.suffix.lower() for file in files]
    if suffixes not in ([".npz"], [".npy"] * len(names)):
        raise ConvchainError(f"Give one .npz file, or an .npy file for each of {list(names)}, or photos.")
    return {key: x for name, file in zip(names, files, strict=False) for key, x in read_arrays(file, name).items()}


def read_arrays(path: Path, name: str = "input") -> Arrays:
    """The arrays of an .npz, or that of an .npy under `name`. Nothing is unpickled."""
    try:
        with file_errors("read", path), path.open("rb") as stream:
            stored = np.load(stream, allow_pickle=False)
            return {name: stored} if isinstance(stored, np.ndarray) else {k: np.asarray(x) for k, x in stored.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConvchainError(f"{path} does not hold plain NumPy arrays. Write it with numpy.save.") from error


def write_arrays(path: Path, arrays: Arrays) -> None:
    """As numpy.savez, which would take an array named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
