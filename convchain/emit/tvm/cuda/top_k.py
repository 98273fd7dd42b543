"""TopK. Each value and its index become one integer key, so that no two are equal and larger means better.

The least of a row's first k values is its floor. The winners are the best of the values above the floor, and if those
are too few, the earliest that equal it. A detector's row is mostly equal fillers, so few keys are ever sorted.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Value
from convchain.emit.tvm.cuda.block import MAX_THREADS, BitSet, prefetched, scratch
from convchain.emit.tvm.cuda.instructions import atomic, barrier
from convchain.emit.tvm.cuda.kernel import BLOCK, Context, CudaKernel, Writer, holding, rolled, zeros
from convchain.emit.tvm.cuda.team import Team
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import View
from convchain.ir import ops
from convchain.ir.dims import ceil_div, substitute, volume

FEW = 4  # up to this many are found by a scan for each
_PLACE_BITS, _DIGIT_BITS = 31, 8
_PLACES, _DIGITS = 2**_PLACE_BITS - 1, 2**_DIGIT_BITS
_INFINITY = 0x7F800000  # its bits
_SHORTEST_PART, _MAX_PARTS = 16384, 256  # of a long row
_NARROWING = 8  # a part is at least this many times as long as what it keeps
_LOADS_TOGETHER = 8
_RANKED_BY_COUNTING = 256  # for up to this many keys that is quicker than sorting, with its many barriers

# Emits a loop that visits each of the block's keys in one thread.
type Keys = Callable[[], Iterator[Value]]


def kernels(step: Step, op: ops.TopK, context: Context) -> list[Writer]:
    """A block orders each row's winners. Before that a long row is cut into parts, of which each keeps its best."""
    x, out = step.main_inputs[0].with_last(op.axis), step.out.with_last(op.axis)
    if op.k <= FEW:
        return [partial(_scan, x=x, out=out, k=op.k)]
    length = substitute(x.shape[-1], context.typical_sizes)
    parts = min(ceil_div(length, max(_NARROWING * op.k, _SHORTEST_PART)), _MAX_PARTS)
    if parts == 1:
        return [partial(_whole_rows, x=x, out=out, k=op.k)]
    rows = volume(x.shape[:-1])
    kept, counts = View.dense((rows * parts, op.k), "int64"), View.dense((rows * parts,), "int32")
    common: dict[str, Any] = {"x": x, "k": op.k, "parts": parts, "kept": kept, "counts": counts}
    return [partial(_keep_best_of_parts, **common), partial(_merge_parts, out=out, **common)]


def write_row(kernel: CudaKernel, x: View, out: View, k: int) -> None:
    """For the row with this block's number."""
    row = _Row(kernel, x, kernel.block, k)
    row.write_winners(partial(row.keys_above_floor, 0, row.length), out)


def _whole_rows(kernel: CudaKernel, x: View, out: View, k: int) -> None:
    kernel.blocks = volume(x.shape[:-1])
    if kernel.typical(x.shape[-1]) > BLOCK * _LOADS_TOGETHER:
        kernel.threads, kernel.resident_blocks = MAX_THREADS, 1
    write_row(kernel, x, out, k)


def _keep_best_of_parts(kernel: CudaKernel, x: View, k: int, parts: int, kept: View, counts: View) -> None:
    kernel.blocks, kernel.threads, kernel.resident_blocks = counts.shape[0], MAX_THREADS, 1
    target, count = kernel.tensor(kept).at([kernel.block, 0]), kernel.tensor(counts).at([kernel.block])
    number, part = tir.unravel(kernel.block, [kernel.dim(volume(x.shape[:-1])), parts])
    row = _Row(kernel, x, number, k)
    length = tir.let(tir.ceil_quotient(row.length, parts))
    start = tir.let(part * length)
    found = row.collect(partial(row.keys_above_floor, start, tir.let(tir.smaller(start + length, row.length))), target)
    for _ in tir.when(kernel.thread < 1):
        count.store(found)


def _merge_parts(kernel: CudaKernel, x: View, out: View, k: int, parts: int, kept: View, counts: View) -> None:
    kernel.blocks, kernel.threads, kernel.resident_blocks = volume(x.shape[:-1]), MAX_THREADS, 1
    readers = kernel.threads // parts  # of each part
    part, reader = tir.unravel(kernel.thread, [parts + 1, readers])
    own = tir.let(kernel.block * parts + tir.smaller(part, parts - 1))
    source = kernel.tensor(kept).at([own, 0])
    count = tir.let(tirx.Select(part < parts, kernel.tensor(counts).load([own]), 0))

    def keys() -> Iterator[Value]:
        return (key for _, key in prefetched(reader, count, readers, lambda at: (source + at).load(), _LOADS_TOGETHER))

    _Row(kernel, x, kernel.block, k).write_winners(keys, out)


class _Row:
    """One row, as all threads of a block work on it."""

    def __init__(self, kernel: CudaKernel, x: View, number: Index, k: int) -> None:
        self._kernel, self._k, self._values = kernel, k, kernel.tensor(x)
        *rows, self.length = self._values.shape
        self._typical_length = kernel.typical(x.shape[-1])
        self._row: Sequence[Index] = tir.unravel(number, rows)
        self._taken = kernel.shared(1, "int32")
        for _ in tir.when(kernel.thread < 1):
            self._taken.store(0)
        self._floor = self._least_of_first()

    def keys_above_floor(self, start: Index, stop: Index) -> Iterator[Value]:
        floor_bits = tir.let(tirx.Select(self._floor < 0, -self._floor | tir.index(-(2**31)), self._floor))
        for place, bits in self._load_range(start, stop, self._typical_length):
            for _ in tir.when(tirx.NE(bits, floor_bits)):  # a filler costs only this test
                ordinal = _ordinal(bits)
                yield from (_key(ordinal, place) for _ in tir.when(ordinal > self._floor))

    def collect(self, keys: Keys, target: Pointer) -> Value:
        """Stores the k largest keys, or all if they are fewer, in no order. Returns their number."""
        for key in keys():
            slot = atomic("Add", self._taken, 1)
            for _ in tir.when(slot < self._k):
                (target + slot).store(key)
        barrier()
        count = self._taken.load()
        for _ in tir.when(count > self._k):
            cutoff = _radix_select(self._kernel, keys, self._k)
            for key in keys():
                for _ in tir.when(key >= cutoff):
                    (target + (atomic("Add", self._taken, 1) - count)).store(key)
            barrier()
        return tir.let(tir.smaller(count, self._k))

    def write_winners(self, keys: Keys, out: View) -> None:
        kernel, k = self._kernel, self._k
        places, best, early = kernel.tensor(out), scratch(kernel, k, "int64"), BitSet(kernel, k)
        count = self.collect(keys, best)
        for rank, key in _ranked(kernel, best, count):
            place = tir.let(tir.cast(_place(key), "int32"))
            places.store([*self._row, rank], place)
            for _ in tir.when(place < k):
                early.add(place)

        early.close()
        for place in tir.loop(kernel.thread, k, kernel.threads):
            rank = tir.let(count + place - early.members_before(place))
            for _ in tir.when(tir.both(tirx.Not(early.has(place)), rank < k)):
                places.store([*self._row, rank], place)

    def _least_of_first(self) -> Value:
        kernel, negated = self._kernel, self._kernel.shared(1, "int32")
        first = _ordinal(self._load_bits(0))
        least = holding(first)
        for _, bits in self._load_range(0, self._k, self._k):
            least.store(tirx.Min(least.load(), _ordinal(bits)))
        for _ in tir.when(kernel.thread < 1):
            negated.store(-first)
        barrier()
        for _ in tir.when(least.load() < first):
            atomic("Max", negated, -least.load())
        barrier()
        return tir.let(-negated.load())

    def _load_range(self, start: Index, stop: Index, typical_count: int) -> Iterator[tuple[Index, Value]]:
        thread, threads = self._kernel.thread, self._kernel.threads
        together = min(ceil_div(typical_count, threads), _LOADS_TOGETHER)
        return prefetched(start + thread, stop, threads, self._load_bits, together)

    def _load_bits(self, place: Index) -> Value:
        return _bits(self._values.load([*self._row, place]))


def _ranked(kernel: CudaKernel, keys: Pointer, count: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over the keys, each with the number of larger ones."""
    is_sorted = count > _RANKED_BY_COUNTING
    for _ in tir.when(is_sorted):
        _sort(kernel, keys, count)
    for slot in tir.loop(kernel.thread, count, kernel.threads):
        key, rank = (keys + slot).load(), holding(tirx.Select(is_sorted, slot, 0))
        for other in tir.loop(tirx.Select(is_sorted, 0, count)):
            rank.store(rank.load() + tir.cast((keys + other).load() > key, "int32"))
        yield rank.load(), key


def _sort(kernel: CudaKernel, keys: Pointer, count: Value) -> None:
    """Largest first. In this form of bitonic sort every exchange has the same direction, so any count will do."""
    run = Pointer.filled(1, dtype="int32")  # the length of the sorted runs
    with tir.repeat_while(run.live < count):
        gap = holding(run.load())
        with tir.repeat_while(gap.live > 0):
            step = gap.load()
            flip = tir.let(tirx.Select(step < run.load(), step, 2 * step - 1))
            for pair in tir.loop(kernel.thread, tir.quotient(count + step, 2), kernel.threads):
                low = tir.let(2 * pair - (pair & (step - 1)))
                high = tir.let(low ^ flip)
                for _ in tir.when(high < count):
                    a, b = (keys + low).load(), (keys + high).load()
                    for _ in tir.when(a < b):
                        (keys + low).store(b)
                        (keys + high).store(a)
            barrier()
            gap.store(step >> 1)
        run.store(2 * run.load())


def _radix_select(kernel: CudaKernel, keys: Keys, k: int) -> Value:
    """A cutoff that exactly k of the block's keys reach, found digit by digit from the top."""
    counts, choice = kernel.shared(_DIGITS, "int32"), kernel.shared(2, "int32")
    cutoff, missing = zeros(1, "int64"), Pointer.filled(k, dtype="int32")
    for position in rolled(64 // _DIGIT_BITS):
        shift = tir.let(_wide(64 - _DIGIT_BITS - position * _DIGIT_BITS))
        for _ in tir.when(missing.load() > 0):
            for _ in tir.when(kernel.thread < _DIGITS):
                (counts + kernel.thread).store(0)
            barrier()
            _count_digits(counts, (tir.let((key - cutoff.load()) >> shift) for key in keys()))
            barrier()
            for _ in tir.when(kernel.thread < _DIGITS):
                left = holding(missing.load())
                for digit in tir.loop(_DIGITS):
                    left.store(left.load() - tirx.Select(digit > kernel.thread, (counts + digit).load(), 0))
                wanted, there = left.load(), (counts + kernel.thread).load()
                for _ in tir.when(tir.both(wanted > 0, wanted <= there)):
                    choice.store(kernel.thread)
                    (choice + 1).store(tirx.Select(wanted < there, wanted, 0))
            barrier()
            cutoff.store(cutoff.load() + (_wide(choice.load()) << shift))
            missing.store((choice + 1).load())
    return cutoff.load()


def _count_digits(counts: Pointer, digits: Iterator[Value]) -> None:
    """Most keys share their first digits, so a thread adds a whole run of one digit at once."""
    current, run = zeros(1, "int32"), zeros(1, "int32")
    for wide in digits:
        for _ in tir.when(tir.within(wide, _DIGITS)):
            digit = tir.let(tir.cast(wide, "int32"))
            for _ in tir.when(tirx.NE(digit, current.load())):
                atomic("Add", counts + current.load(), run.load())
                current.store(digit)
                run.store(0)
            run.store(run.load() + 1)
    for _ in tir.when(run.load() > 0):
        atomic("Add", counts + current.load(), run.load())


def _scan(kernel: CudaKernel, x: View, out: View, k: int) -> None:
    values, places = kernel.tensor(x), kernel.tensor(out)
    team = Team(kernel, [1, *x.shape[:-1]], kernel.typical(x.shape[-1]), x.strides[-1] == 1, "int64")
    row, bound = team.place[1:], Pointer.filled(2**63 - 1, dtype="int64")

    def key_below_bound(place: Index) -> Value:
        key = _key(_ordinal(_bits(values.load([*row, place]))), place)
        return tirx.Select(key < bound.load(), key, _wide(0))

    for rank in tir.loop(k):
        bound.store(team.combined(values.shape[-1], key_below_bound, tirx.Max, 0))
        for _ in team.as_leader():
            places.store([*row, rank], _place(bound.load()))


def _bits(value: Value) -> Value:
    return tir.let(tirx.reinterpret("int32", value))


def _ordinal(bits: Value) -> Value:
    """An integer that is ordered as the float is. NaN counts as minus infinity."""
    magnitude = tir.let(bits & (2**31 - 1))
    return tir.let(tirx.Select(magnitude > _INFINITY, -_INFINITY, tirx.Select(bits < 0, -magnitude, magnitude)))


def _key(ordinal: Value, place: Index) -> Value:
    return tir.let(((_wide(ordinal) + _wide(2**31)) << _wide(_PLACE_BITS)) + _wide(_PLACES - place))


def _place(key: Value) -> Value:
    return _PLACES - (key & _wide(_PLACES))


def _wide(number: Index) -> Value:
    return tirx.const(number, "int64") if isinstance(number, int) else tir.cast(number, "int64")
