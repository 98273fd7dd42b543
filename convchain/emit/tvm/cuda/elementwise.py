"""Elementwise maps, copies, gathers and reductions."""

import math
from collections.abc import Callable, Sequence

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.pointwise import Pointwise
from convchain.emit.tvm.codegen.tir import Index, Value
from convchain.emit.tvm.cuda.epilogue import VectorEpilogue
from convchain.emit.tvm.cuda.gpu import WARP
from convchain.emit.tvm.cuda.kernel import CudaKernel, holding
from convchain.emit.tvm.cuda.team import Team
from convchain.ir.dims import ceil_div


def write(kernel: CudaKernel) -> None:
    work = _Pointwise(kernel)
    views = work.results
    if work.reduces:
        value = work.main(work.team.place, 1)
        for _ in work.team.as_leader():
            VectorEpilogue(kernel, views, 1).begin(work.team.place)(holding(value))
        return

    *outer_shape, line = work.shape
    # Vectors only if some tensor can use them. Otherwise one element for each thread coalesces better.
    width = 1 if kernel.step.op else max(kernel.context.widest(view, kernel.typical(line)) for view in views)
    epilogue = VectorEpilogue(kernel, views, width)
    for *outer, number in kernel.each([*outer_shape, ceil_div(line, width)]):
        place = [*outer, tir.let(number * width)]
        epilogue.begin(place)(holding(work.main(place, 1)) if kernel.step.op else None)


class _Pointwise(Pointwise):
    """A warp stands in for a vector: both do best where their lanes touch neighbouring elements."""

    def __init__(self, kernel: CudaKernel) -> None:
        super().__init__(kernel, WARP)
        if self.reduces:
            self.team = Team(kernel, self.shape, self.reads_per_result, self.vectors_along_depth, "float32")

    def reduce(self, coordinates: Sequence[Index], width: int, combine: Callable, neutral: float) -> Value:
        tensors = self.reduced(coordinates)
        depth = tensors[0].shape

        def term(number: Index) -> Value:
            at = tir.unravel(number, depth)
            first, *others = (tensor.load(at) for tensor in tensors)
            return math.prod(others, start=first)

        return self.team.combined(math.prod(depth), term, combine, neutral)
