"""Collects the layers' results that a module's `trace` shows."""

import json
from collections.abc import Collection
from contextvars import ContextVar

import tvm_ffi

from convchain.artifact.module_functions import SHOW_RESULT
from convchain.ir.signature import Trace
from convchain.runtime.layer_results import Read, copied_result
from convchain.runtime.tvm_internals import register_callback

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
    (layers, read, results), layer = _request.get(), json.loads(quoted_layer)
    if layer in layers or not layers:
        results.append((layer, copied_result(dtype, address, layout, read)))
