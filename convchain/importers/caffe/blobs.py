"""Weights that the user gives with `--blob`, because no caffemodel holds them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from convchain.artifact.caffe_schema import MAX_CAFFEMODEL_BYTES
from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.caffe.net import Declared
from convchain.importers.files import checked_size
from convchain.ir import ShapeError
from convchain.ir.dims import shape_text
from convchain.system.arrays import read_arrays


def read_blobs(given: Mapping[str, Path | ArrayLike], layers: Sequence[Declared]) -> dict[str, np.ndarray]:
    names = [layer.name for layer in layers]
    for name in given:
        if any(layer.name == name and layer.is_source for layer in layers):
            raise ConvchainError(f"--blob names {name!r}, but that is an input, which has no weights.")
        if name not in names:
            raise ConvchainError(f"--blob names {name!r}, but inference runs no such layer.{did_you_mean(name, names)}")
    return {name: _as_floats(name, source) for name, source in given.items()}


def fitted(values: np.ndarray, role: str, shape: tuple[int, ...]) -> np.ndarray:
    """Axes of length 1 do not count, and a matrix is transposed if only that fits."""
    squeezed, wanted = values.squeeze(), tuple(extent for extent in shape if extent != 1)
    if squeezed.shape == wanted:
        return values.reshape(shape)
    if squeezed.ndim == 2 and squeezed.T.shape == wanted:
        return np.ascontiguousarray(squeezed.T).reshape(shape)
    raise ShapeError(f"its {role} needs the shape {shape_text(shape)}, but --blob gives {shape_text(values.shape)}.")


def _as_floats(name: str, source: Path | ArrayLike) -> np.ndarray:
    if isinstance(source, Path):
        checked_size(source, MAX_CAFFEMODEL_BYTES)
        place, arrays = str(source), list(read_arrays(source).values())
    else:
        place, arrays = f"The blob for {name}", [np.asarray(source)]
    if len(arrays) != 1 or arrays[0].dtype.kind not in "fiu":
        raise ConvchainError(f"{place} must be one array of numbers, as numpy.save writes it.")
    with np.errstate(over="ignore"):
        values = arrays[0].astype("f4")
    if not np.isfinite(values).all():
        raise ConvchainError(f"{place} holds NaN or infinity, or numbers beyond float32.")
    return values
