"""TopK and NMS. Each row goes to one thread, which skips whole vectors that hold no candidate."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.selection import suppresses
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.ir import ops

_SUPPRESSED = -1.0  # as a label


def write(kernel: CpuKernel, op: ops.TopK | ops.Nms) -> None:
    views = [*kernel.step.main_inputs, kernel.step.out]
    if isinstance(op, ops.TopK):
        views = [view.with_last(op.axis) for view in views]
    tensors = [kernel.tensor(view) for view in views]
    rank = len(views[-1].shape) - 1
    for _, *place in kernel.thread_grid([1, *tensors[-1].shape[:rank]]):
        rows = [Tensor(x.pointer + tir.dot(place, x.strides[:rank]), x.shape[rank:], x.strides[rank:]) for x in tensors]
        if isinstance(op, ops.TopK):
            _top_k(rows[0], rows[1], op.k, kernel.machine.lanes)
        else:
            _nms(kernel, op, *rows)
    kernel.cycles = kernel.typical(math.prod(views[0].shape)) * 4 if math.prod(views[-1].shape[:rank]) != 1 else 0


def _top_k(x: Tensor, best: Tensor, k: int, lanes: int) -> None:
    """`best` is first a min-heap of indices, and is then sorted in place.

    In a detector nearly all scores are one filler value. So the row's minimum bypasses the heap, and fills up the end.
    """

    def values(place: Index, width: int = 1) -> Value:
        value = x.load([place], width)
        return tir.select(tirx.isnan(value), tir.splat(-math.inf, width), value)

    def worse(a: Index, b: Index) -> Value:
        first, second = values(a), values(b)
        return tir.let(tirx.any(first < second, tirx.all(first == second, a > b)))

    def make_heap(size: Index) -> None:
        half = tir.let(tir.quotient(size, 2))
        for done in tir.loop(half):
            sift_down(best, half - 1 - done, size, worse)

    def insert(place: Index) -> None:
        count = held.load()
        for _ in tir.when(count < k):
            best.store([count], tir.index(place))
            held.store(count + 1)
        for _ in tir.when(count == k - 1):
            make_heap(k)
        for _ in tir.when(count == k):
            best.store([0], tir.index(place))
            sift_down(best, 0, k, worse)
        for _ in tir.when(count >= k - 1):
            cutoff.store(values(best.load([0])))

    (length,), lows = x.shape, Pointer.filled(math.inf, lanes)
    for start, width in tir.spans(length, lanes):
        lows.store(tirx.Min(lows.load(width), values(start, width)))
    lowest = tir.let(-tir.largest([-(lows + lane).load() for lane in range(lanes)]))

    cutoff, held = Pointer.local(1), Pointer.filled(0, dtype="int64")
    cutoff.store(lowest)
    for start, width in tir.spans(length, lanes):
        for _ in when_any(x.load([start], width) > cutoff.load(width, stride=0)):
            for place in tir.loop(start, start + width):
                for _ in tir.when(x.load([place]) > cutoff.load()):
                    insert(place)

    size = held.load()
    for _ in tir.when(size < k):
        make_heap(size)
    for done in tir.loop(size - 1):
        last = tir.let(size - 1 - done)
        _swap(best, 0, last)
        sift_down(best, 0, last, worse)

    cursor = Pointer.filled(0, dtype="int64")
    with tir.repeat_while(held.live < k):
        place, count = cursor.load(), held.load()
        for _ in tir.when(values(place) <= lowest):
            best.store([count], place)
            held.store(count + 1)
        cursor.store(place + 1)


def sift_down(heap: Tensor, start: Index, size: Index, worse: Callable[[Index, Index], Value]) -> None:
    cursor = Pointer.local(1, "int64")
    cursor.store(tir.index(start))
    with tir.repeat_while(cursor.live * 2 + 1 < size):
        parent = cursor.load()
        left, right = tir.let(parent * 2 + 1), tir.let(tir.smaller(parent * 2 + 2, size - 1))
        child = tir.let(tirx.Select(worse(heap.load([right]), heap.load([left])), right, left))
        sinks = worse(heap.load([child]), heap.load([parent]))
        for _ in tir.when(sinks):
            _swap(heap, parent, child)
        cursor.store(tirx.Select(sinks, child, tir.index(size)))


def _swap(heap: Tensor, a: Index, b: Index) -> None:
    first, second = heap.load([a]), heap.load([b])
    heap.store([a], second)
    heap.store([b], first)


def _nms(kernel: CpuKernel, op: ops.Nms, boxes: Tensor, labels: Tensor, survives: Tensor) -> None:
    """Works on a transposed copy, with a row for each box edge and one of labels, which also marks suppression."""
    (count,), lanes = labels.shape, kernel.machine.lanes
    table = Tensor(kernel.scratch(5 * (count + lanes)), [5, count + lanes], [count + lanes, 1])
    used = Pointer.filled(0, dtype="int64")  # unused slots mostly come last, and need no visit
    for place in tir.loop(count):
        label = labels.load([place])
        for row, value in enumerate([*(boxes.load([place, edge]) for edge in range(4)), label]):
            table.store([row, place], value)
        used.store(tir.select(label >= 0.0, tir.index(place + 1), used.load()))
    for row in range(5):
        table.store([row, count], tir.splat(_SUPPRESSED, lanes))

    end = used.load()
    for place in tir.loop(end):
        for _ in tir.when(table.load([4, place]) >= 0.0):
            *box, label = (table.at([row, place]).load(lanes, stride=0) for row in range(5))
            for later in tir.loop(place + 1, end, lanes):
                others = table.load([4, later], lanes)
                for _ in when_any(tirx.EQ(others, label)):
                    rivals = [table.load([edge, later], lanes) for edge in range(4)]
                    for removed in suppressed(op, box, rivals, others == label):
                        table.store([4, later], tir.select(removed, tir.splat(_SUPPRESSED, lanes), others))
    for place in tir.loop(count):
        survives.store([place], table.load([4, place]) >= 0.0)


def suppressed(op: ops.Nms, better: Sequence[Value], worse: Sequence[Value], same_class: Value) -> Iterator[Value]:
    """Which of a vector of pairs lose their worse box, in a block that is skipped if none can.

    DIoU is at most the IoU and takes far longer, so plain IoU filters first.
    """
    close = tirx.all(same_class, suppresses(replace(op, distance_power=None), better, worse))
    for _ in when_any(close):
        yield tirx.all(close, suppresses(op, better, worse))


def when_any(conditions: Value) -> Iterator[None]:
    if tir.lanes_of(conditions) == 1:
        return tir.when(conditions)
    return tir.when(tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", conditions))
