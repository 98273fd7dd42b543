"""A CPU kernel is a plain function. It is called once for each piece of its work, on any thread."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.epilogue import Epilogue
from convchain.emit.tvm.codegen.kernel import Kernel
from convchain.emit.tvm.codegen.tir import Index, Pointer
from convchain.emit.tvm.cpu.machine import LINE, Machine
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import View
from convchain.ir import Dim
from convchain.ir.dims import ceil_div


class CpuKernel(Kernel):
    def __init__(self, step: Step, typical_sizes: Mapping[str, int], machine: Machine) -> None:
        super().__init__(step, typical_sizes)
        self.machine = machine
        # Each thread has a share of as many pieces, in a row. Those that are left over go to whichever is free.
        self.piece, self.pieces, self.threads = (ir.Var(name, "int64") for name in ("piece", "pieces", "threads"))
        self.current_phase, self.phases = ir.Var("phase", "int64"), 0
        self.scratch_address = tir.address_parameter("scratch", "float32")
        self.scratch_size = 0
        self.cycles = 0.0  # an estimate for one thread; kernels set it
        self.method = ""  # for profiles

    def epilogue(self, views: Sequence[View]) -> Epilogue:
        """`views` are the step's `results`, with their axes in the kernel's loop order."""
        out, *operands = map(self.tensor, views)
        return Epilogue(self.step.group, out, operands)

    def scratch(self, count: int) -> Pointer:
        """Floats for this thread alone."""
        start = self.scratch_size
        self.scratch_size += ceil_div(count, LINE) * LINE
        return Pointer.to(self.scratch_address, "float32") + start

    def shared_scratch(self, count: Dim) -> Pointer:
        """Floats that all threads see, for passing results from one phase to the next."""
        return self.tensor(View.dense((count,), "float32")).pointer

    def phase(self) -> Iterator[None]:
        """`for _ in kernel.phase():` holds one phase. There is a barrier between phases."""
        self.phases += 1
        return tir.when(tirx.EQ(self.current_phase, tir.index(self.phases - 1)))

    def thread_range(self, jobs: Index, together: Index = None) -> tuple[Index, Index]:
        """The first job of this piece, and the one after its last.

        If runs of `together` jobs have work in common, only the threads' shares cut those, and not their pieces.
        """

        def edge(piece: Index) -> Index:
            even = tir.let(tir.quotient(jobs * piece, self.pieces))
            if together is None:
                return even
            share = tir.quotient(piece * self.threads, self.pieces)
            return tir.let(
                tir.larger(tir.quotient(even, together) * together, tir.quotient(jobs * share, self.threads))
            )

        return edge(self.piece), edge(self.piece + 1)

    def thread_rows(self, rows: Index, columns: Index, whole: bool = True) -> Iterator[tuple[Index, Index, Index]]:
        """This piece of a grid of jobs: each row that it works in, and its range of columns there.

        With `whole`, rows are cut as seldom as equal shares allow, for kernels that pay for each start in a row.
        """
        first, stop = self.thread_range(rows * columns, columns if whole else None)
        stop_row = tir.select(first < stop, tir.ceil_quotient(stop, columns), tir.index(0))
        for row in tir.loop(tir.let(tir.quotient(first, columns)), stop_row):
            begin, end = tir.larger(first - row * columns, 0), tir.smaller(stop - row * columns, columns)
            yield row, tir.let(begin), tir.let(end)

    def thread_grid(self, extents: Sequence[Index]) -> Iterator[list[Index]]:
        """This piece's coordinates, with one division for each run along the last axis."""
        if len(extents) > 1 and isinstance(extents[-1], int) and extents[-1] == 1:
            yield from ([*outer, 0] for outer in self.thread_grid(extents[:-1]))
            return
        for row, begin, end in self.thread_rows(math.prod(extents[:-1]), extents[-1], whole=False):
            outer = tir.unravel(row, extents[:-1])
            yield from ([*outer, last] for last in tir.loop(begin, end))


def prefetch(pointer: Pointer) -> None:
    """Into the second-level cache. Any address will do, since this never faults."""
    read, second_level, data = 0, 2, 1
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", pointer.address, read, second_level, data))
