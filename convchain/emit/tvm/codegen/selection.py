"""NMS's test of two boxes, which every target's kernel shares."""

from collections.abc import Callable, Sequence

from tvm import tirx

from convchain.emit.tvm.codegen import tir, vector_math
from convchain.emit.tvm.codegen.tir import Value
from convchain.ir import ops


def suppresses(op: ops.Nms, better: Sequence[Value], worse: Sequence[Value]) -> Value:
    """For the edges of two boxes of one class, or of a vector of such pairs."""
    width = tir.lanes_of(worse[0])

    def on_floats(function: Callable) -> Callable:
        return lambda a, b: tir.let(function(a, tir.splat(b, width) if isinstance(b, float) else b))

    def power(x: Value, exponent: Value) -> Value:
        return tirx.power(x, exponent) if width == 1 else vector_math.exp(tir.let(vector_math.log(x) * exponent))

    return op.overlap(better, worse, *map(on_floats, (tirx.Max, tirx.Min, power))) > op.threshold
