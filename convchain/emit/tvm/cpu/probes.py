"""What `network` does between kernels when it is called by `profile`."""

from tvm import tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.program import Frame

_CLOCK_REALTIME = 0  # the one clock that has the same number on every system


def note_time(frame: Frame, number: int) -> None:
    """Before the kernel of this number."""
    for _ in tir.when(frame.is_profiled):
        T.evaluate(tirx.call_extern("int32", "clock_gettime", _CLOCK_REALTIME, (frame.clock + 2 * number).address))
