"""Mean images: Caffe's `.binaryproto`, and the `.npy` that people make of it."""

from pathlib import Path

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.files import checked_size
from convchain.ir.images import TO_CHANNELS_FIRST, is_channels_last
from convchain.system.arrays import read_arrays

MAX_MEAN_BYTES = 32 << 20  # so that it still fits into a prototxt's comment


def read_mean(path: Path) -> np.ndarray:
    """Float32 of [C, H, W]. A mean for each channel comes as [C, 1, 1]."""
    checked_size(path, MAX_MEAN_BYTES)
    if path.suffix.lower() == ".npy":
        stored = next(iter(read_arrays(path).values()))
    else:
        from convchain.importers.caffe.binaryproto import read_binaryproto

        stored = read_binaryproto(path)
    mean = stored.reshape(-1, 1, 1) if stored.ndim < 2 else stored
    mean = mean.reshape((1,) * (4 - mean.ndim) + mean.shape)
    if mean.ndim != 4 or len(mean) != 1 or not mean.size or mean.dtype.kind not in "fiu":
        raise ConvchainError(f"{path} holds {stored.dtype} of {list(stored.shape)}, but a mean is [C, H, W].")
    if not np.isfinite(mean).all():
        raise ConvchainError(f"{path} holds NaN or infinity. Compute the mean again.")
    return (mean.transpose(TO_CHANNELS_FIRST) if is_channels_last(mean.shape) else mean)[0].astype("f4")
