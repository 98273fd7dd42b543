"""Generates what reads a CPU module's outputs as detections or classes. runtime/results.py does the same in NumPy."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from convchain.artifact.heads import Column
from convchain.artifact.metadata import Metadata
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.cpu.calling import Parameters, Scratch
from convchain.emit.tvm.cpu.selection import sift_down, suppressed, when_any
from convchain.emit.tvm.planning.views import Buffer
from convchain.emit.tvm.program import Storage
from convchain.ir import ops
from convchain.ir.detection import NmsRule
from convchain.ir.dims import substitute
from convchain.ir.images import channels_first

_LANES = 8
_LAST_NUMBER = 2**32 - 1
_EDGES_AND_LABEL = 5


def why_no_detections(storage: Storage, metadata: Metadata) -> str | None:
    if not (metadata.nms and metadata.layout.outputs):
        return "its outputs are not boxes with scores. For a Darknet detector, convert with --head nms"
    return _why_unreadable(storage)


def why_no_classes(storage: Storage, metadata: Metadata) -> str | None:
    if metadata.head or metadata.class_count is None:
        return "it does not give one score for each class"
    return _why_unreadable(storage)


def _why_unreadable(storage: Storage) -> str | None:
    return None if {y.dtype for y in storage.plan.outputs.values()} == {"float32"} else "its outputs are not float32"


class _Ranking:
    """A heap of numbers, by their scores. Of equals the lowest number comes first, and a NaN comes last."""

    def __init__(self, keys: Tensor) -> None:
        self._keys, self._count = keys, Pointer.filled(0, dtype="int64")

    @property
    def count(self) -> Index:
        return self._count.load()

    def add(self, number: Index, score: Value) -> None:
        bits = tirx.Cast("int64", tirx.reinterpret("int32", score))
        magnitude = tir.let(bits & 0x7FFFFFFF)
        rank = tirx.Select(tirx.any(bits < 0, tirx.isnan(score)), 0 - magnitude, magnitude)
        count = self.count
        self._keys.store([count], rank * tir.index(_LAST_NUMBER + 1) + (tir.index(_LAST_NUMBER) - number))
        self._count.store(count + 1)

    @contextmanager
    def best_first(self, is_wanted: Value) -> Iterator[Index]:
        """A loop over the numbers, for as long as more are wanted. Only those are sorted."""
        count = self.count
        half = tir.let(tir.quotient(count, 2))
        for done in tir.loop(half):
            sift_down(self._keys, half - 1 - done, count, tirx.GT)
        with tir.repeat_while(tirx.all(self._count.live > 0, is_wanted)):
            best, last = self._keys.load([0]), tir.let(self.count - 1)
            self._keys.store([0], self._keys.load([last]))
            self._count.store(last)
            sift_down(self._keys, 0, last, tirx.GT)
            yield tir.let(tir.index(_LAST_NUMBER) - (best & tir.index(_LAST_NUMBER)))


class _Results:
    """The caller's array of records, which hold floats and then a class. Its count is at first its capacity."""

    def __init__(self, count: Pointer, records: Pointer) -> None:
        self._count, self._records, self._capacity = count, records, count.load()
        count.store(0)

    @property
    def has_room(self) -> Value:
        return self._count.live < self._capacity

    def add(self, floats: Sequence[Value], label: Value) -> None:
        count, words = self._count.load(), [*(tirx.reinterpret("int32", x) for x in floats), label]
        for place, word in enumerate(words):
            (self._records + tir.cast(count, "int64") * len(words) + place).store(word)
        self._count.store(count + 1)


class ClassWriter:
    def __init__(self, storage: Storage, metadata: Metadata) -> None:
        self._storage, self._parents, self._classes = storage, metadata.class_parents, metadata.class_count or 0

    def memory(self, _: Mapping[str, Index], scratch: Scratch) -> list[Tensor]:
        return [scratch.tensor([self._classes], dtype) for dtype in ("float32", "int64")]

    def write(self, takes: Parameters) -> None:
        (address,) = takes.buffers(self._storage.plan.outputs.values()).values()
        constant, (scores, keys) = takes.constants(self._storage), self.memory({}, takes.scratch())
        results, output = _Results(takes.array("int32"), takes.array("int32")), _floats_at(address)
        for label in tir.loop(self._classes):
            scores.store([label], (output + label).load())
        if self._parents:
            parents = constant(np.array(self._parents, np.int64))
            for label in tir.loop(len(self._parents)):
                for _ in tir.when((parent := (parents + label).load()) >= 0):
                    scores.store([label], scores.load([label]) * scores.load([parent]))
        ranking = _Ranking(keys)
        for label in tir.loop(self._classes):
            ranking.add(label, scores.load([label]))
        with ranking.best_first(results.has_room) as label:
            results.add([scores.load([label])], label)


class DetectionWriter:
    """A candidate is a row of the head with one of its scores. They are numbered row by row."""

    def __init__(self, storage: Storage, metadata: Metadata) -> None:
        self._storage, self._head, self._rule = storage, metadata.layout, metadata.nms or NmsRule()

    def memory(self, sizes: Mapping[str, Index], scratch: Scratch) -> list[Tensor]:
        rows, scores = self._scores(self._columns(sizes, {})).shape
        return [
            scratch.tensor([2, scores], "int64"),
            scratch.tensor([rows * scores], "int64"),
            scratch.tensor([(rows + _LANES) * scores * _EDGES_AND_LABEL], "float32"),
        ]

    def write(self, takes: Parameters) -> None:
        sizes = takes.sizes(self._storage)
        columns = self._columns(sizes, takes.buffers(self._storage.plan.outputs.values()))
        placement, conf, iou = takes.array("float32"), takes.number("float32"), takes.number("float32")
        bounds, keys, table = self.memory(sizes, takes.scratch())
        results, ranking = _Results(takes.array("int32"), takes.array("int32")), _Ranking(keys)
        scores, (left, top, width, height, *photo) = self._scores(columns), [(placement + n).load() for n in range(6)]
        per_row = scores.shape[1]

        survivors = _Survivors(bounds, table.pointer)
        for row, place in _above(scores, conf):
            for _ in tir.when("image" not in columns or tirx.EQ(columns["image"].load([row, 0]), 0.0)):
                ranking.add(row * per_row + place, scores.load([row, place]))
                survivors.make_room(place)
        survivors.lay_out()

        nms = ops.Nms(per_row, iou, self._rule.distance_power)
        x, *_ = self._storage.plan.inputs.values()
        unit = [tir.cast(tir.index(substitute(dim, sizes)), "float32") for dim in channels_first(x.shape)[:1:-1]]
        with ranking.best_first(results.has_room) as number:
            row, place = tir.unravel(number, [scores.shape[0], per_row]) if per_row > 1 else (number, 0)
            label = tir.cast(columns["class"].load([row, 0]) if "class" in columns else tir.index(place), "int32")
            box = [columns["box"].load([row, n]) for n in range(4)]
            box = [tir.let(edge / unit[n % 2]) for n, edge in enumerate(box)] if self._head.in_pixels else box
            box = (
                box
                if self._head.corners
                else [tir.let(box[n] + half * box[n + 2]) for half in (-0.5, 0.5) for n in (0, 1)]
            )
            box = [tir.let((edge - (left, top)[n % 2]) / (width, height)[n % 2]) for n, edge in enumerate(box)]
            for _ in (
                [None] if self._head.has_nms else survivors.if_admitted(nms, place, self._for_nms(box, photo), label)
            ):
                results.add([*(edge * photo[n % 2] for n, edge in enumerate(box)), scores.load([row, place])], label)

    def _for_nms(self, box: Sequence[Value], photo: Sequence[Value]) -> Sequence[Value]:
        return [*box[:2], *(tir.let(box[2 + n] + 1 / photo[n]) for n in (0, 1))] if self._head.inclusive else box

    def _columns(self, sizes: Mapping[str, Index], addresses: Mapping[Buffer, Value]) -> dict[Column, Tensor]:
        """The first sample's, each as [rows, its width]."""
        columns = {}
        for name, y in self._storage.plan.outputs.items():
            if not self._head.columns(name):
                continue
            rows, width = (substitute(dim, sizes) for dim in y.shape[-2:][:: -1 if self._head.transposed else 1])
            strides, start = (1, rows) if self._head.transposed else (width, 1), _floats_at(addresses.get(y.buffer, 0))
            for column, span in self._head.spans(name, width).items():
                columns[column] = Tensor(start + span.start * strides[1], [rows, span.stop - span.start], strides)
        return columns

    @staticmethod
    def _scores(columns: Mapping[Column, Tensor]) -> Tensor:
        return columns.get("scores") or columns["score"]


class _Survivors:
    """The boxes that NMS has kept. Each place in a row of scores has a stretch of the table, to search by vectors."""

    def __init__(self, bounds: Tensor, table: Pointer) -> None:
        self._bounds, self._table, self._length = bounds, table, Pointer.filled(0, dtype="int64")
        for place in tir.loop(bounds.shape[1]):
            bounds.store([1, place], _LANES)

    def make_room(self, place: Index) -> None:
        self._bounds.store([1, place], self._bounds.load([1, place]) + 1)

    def lay_out(self) -> None:
        """From here on, the bounds are where each stretch begins and where its boxes end."""
        for place in tir.loop(self._bounds.shape[1]):
            start = self._length.load()
            self._length.store(start + self._bounds.load([1, place]))
            for edge in (0, 1):
                self._bounds.store([edge, place], start)

    def if_admitted(self, nms: ops.Nms, place: Index, box: Sequence[Value], label: Value) -> Iterator[None]:
        """A block that runs if no earlier survivor removes the box, which is then one of them."""
        table = Tensor(self._table, (), [self._length.load(), 1])
        *edges, labels = own = [tir.splat(x, _LANES) for x in (*box, tir.cast(label, "float32"))]
        cursor, end = Pointer.local(1, "int64"), self._bounds.load([1, place])
        cursor.store(self._bounds.load([0, place]))
        removed = end + _LANES  # no search ends there by itself
        with tir.repeat_while(cursor.live < end):
            at = cursor.load()
            cursor.store(at + _LANES)
            *rivals, others = (table.load([row, at], _LANES) for row in range(_EDGES_AND_LABEL))
            for losses in suppressed(nms, rivals, edges, others == labels):
                for _ in when_any(losses):
                    cursor.store(removed)
        for _ in tir.when(cursor.load() < removed):
            for row, vector in enumerate(own):  # a whole vector, so that the search meets only boxes
                table.store([row, end], vector)
            self._bounds.store([1, place], end + 1)
            yield


def _above(scores: Tensor, conf: Value) -> Iterator[Sequence[Index]]:
    """The coordinates of the scores above `conf`. Few are, so whole vectors are tested first."""
    along = int(scores.shape[1] > 1 and isinstance(scores.strides[1], int) and scores.strides[1] == 1)
    step = scores.strides[along]
    for line in tir.loop(scores.shape[1 - along]):
        start = scores.pointer + line * scores.strides[1 - along]
        for first, width in tir.spans(scores.shape[along], _LANES):
            for _ in when_any((start + first * step).load(width, step) > tir.splat(conf, width)):
                for at in tir.loop(first, first + width):
                    for _ in tir.when((start + at * step).load() > conf):
                        yield (line, at) if along else (at, line)


def _floats_at(address: Index) -> Pointer:
    return Pointer.to(tir.argument_address(tir.let(tir.index(address)), 0, "float32"), "float32")
