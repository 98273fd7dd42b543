"""What the entry function does between kernels when it is called by `trace`."""

import json

from tvm import tirx
from tvm.tirx.script.builder import ir as T

from convchain.artifact.module_functions import SHOW_RESULT
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.planning.plan import Plan
from convchain.emit.tvm.program import Frame
from convchain.ir.dims import substitute


def show_results(frame: Frame, plan: Plan, steps_done: int, is_traced: tir.Value) -> None:
    """Passes the results that have just been completed to runtime/tvm_tracing.py, before their memory is reused."""
    results = plan.layer_results.get(steps_done, ())
    for _ in tir.when(bool(results) and is_traced > 0):
        for layer, view in results:
            address = tirx.reinterpret("int64", frame.address(view))
            layout = (tir.index(substitute(dim, frame.sizes)) for dim in (*view.shape, *view.strides))
            T.evaluate(tirx.call_packed(SHOW_RESULT, json.dumps(layer), view.dtype, address, *layout))
