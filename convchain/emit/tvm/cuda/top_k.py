"""TopK. Each value and its place become one integer key, so that no two are equal and larger means better."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tvm import tirx

from convchain.emit.tvm import tir
from convchain.emit.tvm.cuda.instructions import atomic, barrier
from convchain.emit.tvm.cuda.kernel import Context, CudaKernel, Writer, holding, rolled, zeros
from convchain.emit.tvm.cuda.team import Team
from convchain.emit.tvm.plan import Step
from convchain.emit.tvm.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.views import View
from convchain.ir import ops
from convchain.ir.dims import substitute, volume

_PLACE_BITS, _DIGIT_BITS = 31, 8
_PLACES, _DIGITS = 2**_PLACE_BITS - 1, 2**_DIGIT_BITS
_INFINITY = 0x7F800000  # its bits
_FEW = 4  # up to this many are found by a scan for each
_LONG = 4096  # a part of a row that is worth a large block
_NARROWING = 8  # the most by which one kernel cuts the candidates
_LOADS_TOGETHER = 4


def kernels(step: Step, op: ops.TopK, context: Context) -> list[Writer]:
    """Rounds in which each block keeps the best of its part of a row, and then a kernel that orders the winners."""
    x, out = step.main_inputs[0].with_last(op.axis), step.out.with_last(op.axis)
    if op.k <= _FEW:
        return [partial(_scan, x=x, out=out, k=op.k)]
    excess = max(substitute(x.shape[-1], context.typical_sizes) / max(op.k, _LONG), 1)
    rounds = max(math.ceil(math.log(excess, _NARROWING)), 1)
    writers: list[Writer] = []
    for later_rounds in reversed(range(rounds)):
        parts = int(excess ** (1 / rounds)) ** later_rounds
        kept = View.dense((*x.shape[:-1], parts * op.k), "int64")
        writers.append(partial(_select, x=x, kept=kept, parts=parts, k=op.k))
        x = kept
    return [*writers, partial(_order, keys=x, out=out, k=op.k)]


def _scan(kernel: CudaKernel, x: View, out: View, k: int) -> None:
    values, places = kernel.tensor(x), kernel.tensor(out)
    team = Team(kernel, [1, *x.shape[:-1]], kernel.typical(x.shape[-1]), x.strides[-1] == 1, "int64")
    row, bound = team.place[1:], Pointer.filled(2**63 - 1, dtype="int64")

    def key_below_bound(place: Index) -> Value:
        key = _key(values, row, place)
        return tirx.Select(key < bound.load(), key, _wide(0))

    for rank in tir.loop(k):
        bound.store(team.combined(values.shape[-1], key_below_bound, tirx.Max, 0))
        for _ in team.as_leader():
            places.store([*row, rank], _place(bound.load()))


def _select(kernel: CudaKernel, x: View, kept: View, parts: int, k: int) -> None:
    """The k largest keys of each part of a row, in no order."""
    source, target = kernel.tensor(x), kernel.tensor(kept)
    kernel.blocks = volume(x.shape[:-1]) * parts
    if kernel.typical(x.shape[-1]) > parts * _LONG:
        kernel.threads, kernel.resident_blocks = 1024, 1
    *row, part = tir.unravel(kernel.block, [*source.shape[:-1], parts])
    length = tir.let(tir.larger(tir.ceil_quotient(source.shape[-1], parts), k))

    def keys() -> Iterator[Value]:
        for first in tir.loop(kernel.thread, length, _LOADS_TOGETHER * kernel.threads):
            places = [tir.let(first + turn * kernel.threads) for turn in range(_LOADS_TOGETHER)]
            loaded = [_key(source, row, part * length + place) for place in places]
            for place, key in zip(places, loaded, strict=True):
                yield from (key for _ in tir.when(place < length))

    taken = kernel.shared(1, "int32")
    for _ in tir.when(kernel.thread < 1):
        taken.store(0)
    bar = _bar(kernel, keys, k)
    for key in keys():
        for _ in tir.when(key >= bar):
            target.store([*row, part * k + atomic("Add", taken, 1)], key)


def _bar(kernel: CudaKernel, keys: Callable[[], Iterator[Value]], k: int) -> Value:
    """A number that exactly k of the block's keys reach, found digit by digit from the top."""
    counts, choice = kernel.shared(_DIGITS, "int32"), kernel.shared(2, "int32")
    bar, missing = zeros(1, "int64"), Pointer.filled(k, dtype="int32")
    for turn in rolled(64 // _DIGIT_BITS):
        shift = tir.let(_wide(64 - _DIGIT_BITS - turn * _DIGIT_BITS))
        for _ in tir.when(missing.load() > 0):
            for _ in tir.when(kernel.thread < _DIGITS):
                (counts + kernel.thread).store(0)
            barrier()
            _count_digits(counts, (tir.let((key - bar.load()) >> shift) for key in keys()))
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
            bar.store(bar.load() + (_wide(choice.load()) << shift))
            missing.store((choice + 1).load())
    return bar.load()


def _count_digits(counts: Pointer, digits: Iterator[Value]) -> None:
    """Most keys are equal fillers, so a thread adds a whole run of one digit at once."""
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


def _order(kernel: CudaKernel, keys: View, out: View, k: int) -> None:
    """A key's rank is the number of larger ones."""
    source, places = kernel.tensor(keys), kernel.tensor(out)
    team = Team(kernel, keys.shape, k, True, "int32")
    row, key = team.place[:-1], source.load(team.place)
    rank = team.combined(k, lambda other: tir.cast(source.load([*row, other]) > key, "int32"), tirx.Add, 0)
    for _ in team.as_leader():
        places.store([*row, rank], _place(key))


def _key(x: Tensor, row: Sequence[Index], place: Index) -> Value:
    """NaN counts as minus infinity, and places past the end as less still."""
    place = tir.let(tir.index(place))
    value = x.load([*row, tir.smaller(place, x.shape[-1] - 1)])
    if x.pointer.dtype == "int64":
        return value
    bits = tir.let(tirx.reinterpret("int32", value))
    magnitude = tir.let(bits & (2**31 - 1))
    signed = tirx.Select(magnitude > _INFINITY, -_INFINITY, tirx.Select(bits < 0, -magnitude, magnitude))
    worth = tirx.Select(place < x.shape[-1], _wide(signed) + _wide(2**31), _wide(0))
    return tir.let((worth << _wide(_PLACE_BITS)) + _wide(_PLACES - place))


def _place(key: Value) -> Value:
    return _PLACES - (key & _wide(_PLACES))


def _wide(number: Index) -> Value:
    return tirx.const(number, "int64") if isinstance(number, int) else tir.cast(number, "int64")
