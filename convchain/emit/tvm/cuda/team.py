"""Several threads that compute one reduction together."""

from collections.abc import Callable, Iterator, Sequence

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Value
from convchain.emit.tvm.cuda.gpu import WARP
from convchain.emit.tvm.cuda.instructions import barrier
from convchain.emit.tvm.cuda.kernel import CudaKernel
from convchain.ir import Dim
from convchain.ir.dims import ceil_div, volume

_LEAST_SHARE = 4  # terms for each member


class Team:
    """Launches a team for each result in `shape`. Spare teams repeat the last one, since all must reach barriers."""

    def __init__(self, kernel: CudaKernel, shape: Sequence[Dim], terms: int, is_contiguous: bool, dtype: str) -> None:
        """Neighbouring threads take neighbouring terms if the reduction `is_contiguous`, else neighbouring results."""
        count, self.size = volume(shape), 1
        wanted = max(kernel.gpu.threads // kernel.typical(count), WARP if is_contiguous else 1)
        while 2 * self.size <= min(wanted, terms // _LEAST_SHARE, kernel.threads):
            self.size *= 2
        teams = kernel.threads // self.size
        kernel.blocks = ceil_div(count, teams)
        if is_contiguous:
            team, self._member = tir.unravel(kernel.thread, [teams, self.size])
        else:
            self._member, team = tir.unravel(kernel.thread, [self.size, teams])
        self._spacing, self._dtype = 1 if is_contiguous else teams, dtype
        if self.size > 1:
            self._own = kernel.shared(kernel.threads, dtype) + kernel.thread

        number, last = tir.let(kernel.block * teams + team), kernel.dim(count - 1)
        self.place = tir.unravel(tir.let(tir.smaller(number, last)), [kernel.dim(extent) for extent in shape])
        self._leads = tir.both(self._member < 1, number <= last)

    def as_leader(self) -> Iterator[None]:
        """An `if` that one thread of each team enters, except in the spare teams."""
        return tir.when(self._leads)

    def combined(self, terms: Index, term: Callable[[Index], Value], combine: Callable, neutral: float) -> Value:
        """A tree reduction in shared memory. Every member gets the result."""
        total = Pointer.filled(neutral, dtype=self._dtype)
        for number in tir.loop(self._member, terms, self.size):
            total.store(combine(total.load(), term(number)))
        if self.size == 1:
            return total.load()

        self._own.store(total.load())
        barrier()
        half = self.size
        while half := half // 2:
            for _ in tir.when(self._member < half):
                self._own.store(combine(self._own.load(), (self._own + half * self._spacing).load()))
            barrier()
        result = (self._own + self._member * -self._spacing).load()
        barrier()  # before the next use of the memory
        return result
