"""What the engines of compiled modules share in timing and tracing layers."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

PROFILE_RUNS = 9

# Takes an address on the module's device and a size, and returns those bytes.
type Read = Callable[[int, int], np.ndarray]


def read_in_place(address: int, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_byte * size).from_address(address))


def copied_result(dtype: str, address: int, layout: Sequence[int], read: Read = read_in_place) -> np.ndarray:
    """`layout` is the shape, and then the strides in elements."""
    rank, item_size = len(layout) // 2, np.dtype(dtype).itemsize
    shape, strides = layout[:rank], [stride * item_size for stride in layout[rank:]]
    if 0 in shape:
        return np.empty(shape, dtype)
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    content = read(address - before, sum(map(abs, reaches)) + item_size)
    return np.ndarray(shape, dtype, content.data, before, strides).copy("K")
