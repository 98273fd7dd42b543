"""Collects the layers' results that a module's `trace` shows."""

import json
from collections.abc import Callable, Collection
from contextvars import ContextVar

import numpy as np
import tvm_ffi

from convchain.artifact.module_functions import SHOW_RESULT
from convchain.ir.signature import Trace
from convchain.runtime.tvm_internals import register_callback

# Takes an address on the module's device and a size, and returns those bytes.
type Read = Callable[[int, int], np.ndarray]

# The layers that the current call asks for, how to read them, and where they go.
_request: ContextVar[tuple[Collection[str], Read, Trace]] = ContextVar("request")


def traced(trace: tvm_ffi.Function, layers: Collection[str], read: Read, *inputs: tvm_ffi.Tensor) -> Trace:
    register_callback(SHOW_RESULT, _keep)
    results: Trace = []
    token = _request.set((layers, read, results))
    try:
        trace(*inputs)
    finally:
        _request.reset(token)
    return results


def _keep(quoted_layer: str, dtype: str, address: int, *layout: int) -> None:
    """`layout` is the shape, and then the strides in elements."""
    (layers, read, results), layer = _request.get(), json.loads(quoted_layer)
    if layers and layer not in layers:
        return
    rank, item_size = len(layout) // 2, np.dtype(dtype).itemsize
    shape, strides = layout[:rank], [stride * item_size for stride in layout[rank:]]
    if 0 in shape:
        results.append((layer, np.empty(shape, dtype)))
        return
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    content = read(address - before, sum(map(abs, reaches)) + item_size)
    results.append((layer, np.ndarray(shape, dtype, content.data, before, strides).copy("K")))
