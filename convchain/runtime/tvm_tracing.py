"""Collects the layers' results that a CPU module's `trace` shows."""

import ctypes
import json
from contextvars import ContextVar

import numpy as np
import tvm_ffi
from numpy.lib.stride_tricks import as_strided

from convchain.ir.signature import Trace

_results: ContextVar[list[np.ndarray]] = ContextVar("results")


def traced(trace: tvm_ffi.Function, *inputs: tvm_ffi.Tensor) -> Trace:
    """Each result, with the layer that it belongs to."""
    token = _results.set(results := list[np.ndarray]())
    try:
        return list(zip(json.loads(trace(*inputs)), results, strict=True))
    finally:
        _results.reset(token)


@tvm_ffi.register_global_func("convchain.show_result", override=True)
def _keep(dtype: str, address: int, *layout: int) -> None:
    """`layout` is the shape, and then the strides in elements."""
    rank, item_size = len(layout) // 2, np.dtype(dtype).itemsize
    first = np.ctypeslib.as_array((ctypes.c_byte * item_size).from_address(address)).view(dtype)
    view = as_strided(first, layout[:rank], [stride * item_size for stride in layout[rank:]])
    _results.get().append(view.copy("K"))
