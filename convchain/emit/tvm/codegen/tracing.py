"""What the entry function does between kernels when it is called by `trace`."""

import json
from collections.abc import Iterator

from tvm import tirx
from tvm.tirx.script.builder import ir as T

from convchain.artifact.module_functions import SHOW_RESULT
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.planning.plan import Plan
from convchain.emit.tvm.program import Frame
from convchain.ir.dims import substitute


def results(
    frame: Frame, plan: Plan, steps_done: int, is_traced: tir.Value
) -> Iterator[tuple[str, str, tir.Value, list[tir.Value]]]:
    """Those that have just been completed, before their memory is reused, and only when the call is traced.

    Each is its layer's name as JSON, its data type, its address, and its shape followed by its strides.
    """
    completed = plan.layer_results.get(steps_done, ())
    for _ in tir.when(bool(completed) and is_traced > 0):
        for layer, view in completed:
            layout = [tir.index(substitute(dim, frame.sizes)) for dim in (*view.shape, *view.strides)]
            yield json.dumps(layer), view.dtype, frame.address(view), layout


def show_results(frame: Frame, plan: Plan, steps_done: int, is_traced: tir.Value) -> None:
    """Passes them through TVM to runtime/tvm_tracing.py."""
    for layer, dtype, address, layout in results(frame, plan, steps_done, is_traced):
        T.evaluate(tirx.call_packed(SHOW_RESULT, layer, dtype, tirx.reinterpret("int64", address), *layout))
