"""Collects the layers' results that a CPU module's `trace` shows."""

import ctypes
import json
from collections.abc import Collection
from contextvars import ContextVar

import numpy as np
import tvm_ffi
from numpy.lib.stride_tricks import as_strided

from convchain.ir.signature import Trace

_wish: ContextVar[tuple[Collection[str], Trace]] = ContextVar("wish")


def traced(trace: tvm_ffi.Function, layers: Collection[str], *inputs: tvm_ffi.Tensor) -> Trace:
    results: Trace = []
    token = _wish.set((layers, results))
    try:
        trace(*inputs)
    finally:
        _wish.reset(token)
    return results


@tvm_ffi.register_global_func("convchain.show_result", override=True)
def _keep(quoted_layer: str, dtype: str, address: int, *layout: int) -> None:
    """`layout` is the shape, and then the strides in elements."""
    (layers, results), layer = _wish.get(), json.loads(quoted_layer)
    if not layers or layer in layers:
        rank, item_size = len(layout) // 2, np.dtype(dtype).itemsize
        first = np.ctypeslib.as_array((ctypes.c_byte * item_size).from_address(address)).view(dtype)
        view = as_strided(first, layout[:rank], [stride * item_size for stride in layout[rank:]])
        results.append((layer, view.copy("K")))
