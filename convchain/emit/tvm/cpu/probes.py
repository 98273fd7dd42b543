"""What `network` does between kernels when it is called by `profile` or `trace`."""

import json
from collections.abc import Sequence

from tvm import tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm import tir
from convchain.emit.tvm.program import Frame
from convchain.emit.tvm.views import View
from convchain.ir.dims import substitute

_CLOCK_REALTIME = 0  # the one clock that has the same number on every system


def note_time(frame: Frame, number: int) -> None:
    """Before the kernel of this number."""
    for _ in tir.when(frame.is_profiled):
        T.evaluate(tirx.call_extern("int32", "clock_gettime", _CLOCK_REALTIME, (frame.clock + 2 * number).address))


def show_results(frame: Frame, results: Sequence[tuple[str, View]]) -> None:
    """To runtime/tvm_tracing.py, before a later kernel reuses their memory."""
    for layer, view in results:
        address = tirx.reinterpret("int64", frame.address(view))
        layout = (tir.index(substitute(dim, frame.sizes)) for dim in (*view.shape, *view.strides))
        T.evaluate(tirx.call_packed("convchain.show_result", json.dumps(layer), view.dtype, address, *layout))
