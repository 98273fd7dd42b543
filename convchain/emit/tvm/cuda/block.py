"""What the threads of one block do together: loop over a range, share memory, and keep a set of indices."""

from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Condition, Index, Pointer, Value
from convchain.emit.tvm.cuda.instructions import atomic, barrier
from convchain.emit.tvm.cuda.kernel import CudaKernel, zeros
from convchain.emit.tvm.planning.views import View
from convchain.ir.dims import ceil_div

MAX_THREADS = 1024
WORD = 32  # bits
_MAX_SHARED_PLACES = 4096  # so that a block's lists fit the 48 KiB that every GPU grants


def prefetched(
    start: Index, stop: Index, step: int, load: Callable[[Index], Any], together: int
) -> Iterator[tuple[Index, Any]]:
    """A loop over (index, what `load` returns for it). It issues `together` loads before using any, to hide latency."""
    for first in tir.loop(start, stop, together * step):
        places = [tir.let(first + number * step) for number in range(together)]
        loaded = [load(tir.let(tir.smaller(place, stop - 1))) for place in places]
        for place, value in zip(places, loaded, strict=True):
            yield from ((place, value) for _ in tir.when(place < stop))


def scratch(kernel: CudaKernel, places: int, dtype: str, per_element: int = 1) -> Pointer:
    """The block's own memory for so many entries. It is shared memory, unless they are too many for that."""
    count = ceil_div(places, per_element)
    if places <= _MAX_SHARED_PLACES:
        return kernel.shared(count, dtype)
    return kernel.tensor(View.dense((kernel.blocks, count), dtype)).at([kernel.block, 0])


class BitSet:
    """A set of indices below `size`. A barrier must come between making the set and adding to it."""

    def __init__(self, kernel: CudaKernel, size: int) -> None:
        self._kernel, self._count = kernel, ceil_div(size, WORD)
        self._words, self._earlier = (scratch(kernel, size, "int32", WORD) for _ in range(2))
        for word in tir.loop(kernel.thread, self._count, kernel.threads):
            (self._words + word).store(0)

    def add(self, place: Index) -> None:
        atomic("Or", self._words + tir.quotient(place, WORD), bit(place))

    def close(self) -> Value:
        """All threads call this after the last `add`, and before any query. Returns the number of members."""
        barrier()
        for word in tir.loop(self._kernel.thread, self._count, self._kernel.threads):
            total = zeros(1, "int32")
            for earlier in tir.loop(word):
                total.store(total.load() + _popcount((self._words + earlier).load()))
            (self._earlier + word).store(total.load())
        barrier()
        return tir.let((self._earlier + (self._count - 1)).load() + _popcount((self._words + (self._count - 1)).load()))

    def has(self, place: Index) -> Condition:
        return tirx.NE((self._words + tir.quotient(place, WORD)).load() & bit(place), 0)

    def members_before(self, place: Index) -> Value:
        word = tir.let(tir.quotient(place, WORD))
        below = tir.index(2**31 - 1) >> (WORD - 1 - (place & (WORD - 1)))
        return tir.let((self._earlier + word).load() + _popcount((self._words + word).load() & below))


def bit(place: Index) -> Value:
    """The mask of an index within its word."""
    return tir.index(1) << (place & (WORD - 1))


def _popcount(word: Value) -> Value:
    return tirx.call_pure_extern("int32", "__popc", word)
