"""TopK and NMS for one row, in scalar code. Rows are independent, so targets spread them over threads."""

from collections.abc import Callable, Sequence

from tvm import tirx

from convchain.emit.tvm import tir
from convchain.emit.tvm.tir import Index, Pointer, Tensor, Value
from convchain.ir import ops


def top_k(x: Tensor, best: Tensor, k: int) -> None:
    """`best` is first a heap with the worst of the k best so far on top, and is then sorted in place."""

    def value_at(place: Index) -> Value:
        value = x.load([place])
        return tir.let(tirx.Select(tirx.isnan(value), tir.splat(float("-inf"), 1), value))

    def worse(a: Index, b: Index) -> Value:
        first, second = value_at(a), value_at(b)
        return tir.let(tirx.any(first < second, tirx.all(first == second, a > b)))

    for place in tir.loop(k):
        best.store([place], tir.index(place))
    for turn in tir.loop(k // 2):
        _sift_down(best, k // 2 - 1 - turn, k, worse)

    bar = Pointer.local(1)
    bar.store(value_at(best.load([0])))
    for place in tir.loop(k, x.shape[0]):
        for _ in tir.when(x.load([place]) > bar.load()):
            best.store([0], tir.index(place))
            _sift_down(best, 0, k, worse)
            bar.store(value_at(best.load([0])))

    for turn in tir.loop(k - 1):
        last = k - 1 - turn
        _swap(best, 0, last)
        _sift_down(best, 0, last, worse)


def _sift_down(heap: Tensor, start: Index, size: Index, worse: Callable[[Index, Index], Value]) -> None:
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


def suppresses(op: ops.Nms, better: Sequence[Value], worse: Sequence[Value]) -> Value:
    """For the edges of two boxes of one class."""

    def on_floats(function: Callable) -> Callable:
        return lambda a, b: function(a, tir.splat(b, 1))

    return op.overlap(better, worse, *map(on_floats, (tirx.Max, tirx.Min, tirx.power))) > op.threshold


def nms(op: ops.Nms, boxes: Tensor, labels: Tensor, survives: Tensor) -> None:
    def edges(place: Index) -> list[Value]:
        return [boxes.load([place, edge]) for edge in range(4)]

    (count,) = labels.shape
    used = Pointer.filled(0, dtype="int64")  # unused slots mostly come last, and need no visit
    for place in tir.loop(count):
        valid = tir.let(labels.load([place]) >= 0.0)
        survives.store([place], valid)
        used.store(tirx.Select(valid, tir.index(place + 1), used.load()))

    end = used.load()
    for place in tir.loop(end):
        for _ in tir.when(survives.load([place])):
            label, box = labels.load([place]), edges(place)
            for later in tir.loop(place + 1, end):
                for _ in tir.when(labels.load([later]) == label):
                    for _ in tir.when(suppresses(op, box, edges(later))):
                        survives.store([later], tirx.const(False))
