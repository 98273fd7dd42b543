"""Several threads that work out one result together."""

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
    """Launches a team for each place in `shape`. Spare teams repeat the last place, since all must reach barriers."""

    def __init__(self, kernel: CudaKernel, shape: Sequence[Dim], terms: int, terms_adjoin: bool, dtype: str) -> None:
        """Neighbouring threads take neighbouring terms if `terms_adjoin` in memory, and else neighbouring places."""
        count, self.size = volume(shape), 1
        wanted = max(kernel.gpu.threads // kernel.typical(count), WARP if terms_adjoin else 1)
        while 2 * self.size <= min(wanted, terms // _LEAST_SHARE, kernel.threads):
            self.size *= 2
        teams = kernel.threads // self.size
        kernel.blocks = ceil_div(count, teams)
        if terms_adjoin:
            team, self._member = tir.unravel(kernel.thread, [teams, self.size])
        else:
            self._member, team = tir.unravel(kernel.thread, [self.size, teams])
        self._spacing, self._dtype = 1 if terms_adjoin else teams, dtype
        if self.size > 1:
            self._own = kernel.shared(kernel.threads, dtype) + kernel.thread

        number, last = tir.let(kernel.block * teams + team), kernel.dim(count - 1)
        self.place = tir.unravel(tir.let(tir.smaller(number, last)), [kernel.dim(extent) for extent in shape])
        self._leads = tir.both(self._member < 1, number <= last)

    def as_leader(self) -> Iterator[None]:
        """For one thread of each place."""
        return tir.when(self._leads)

    def combined(self, terms: Index, term: Callable[[Index], Value], combine: Callable, neutral: float) -> Value:
        """Every member gets the result."""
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
