"""Non-maximum suppression. A block takes some classes of one picture, and decides their candidates tile by tile."""

from collections.abc import Iterator, Sequence

from tvm import tirx

from convchain.emit.tvm.codegen import selection, tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Value
from convchain.emit.tvm.cuda.block import MAX_THREADS, WORD, BitSet, bit, prefetched, scratch
from convchain.emit.tvm.cuda.instructions import atomic, barrier
from convchain.emit.tvm.cuda.kernel import BLOCK, CudaKernel, unrolled, zeros
from convchain.ir import ops
from convchain.ir.dims import ceil_div, static

_TILE = BLOCK  # candidates, with a thread for each
_WORDS = _TILE // WORD
_MIN_PARTS, _MAX_PARTS = 8, 32  # into which the classes are divided, with a block for each
_LOADS_TOGETHER = 4


def write(kernel: CudaKernel, op: ops.Nms) -> None:
    block = _Block(kernel, op)
    total = block.list_candidates()
    for first in tir.loop(0, total, _TILE):
        count = tir.let(tir.smaller(total - first, _TILE))
        block.stage(first, count)
        barrier()
        block.compare_staged(count)
        barrier()
        block.decide_staged(first, count)
        block.suppress_later(first, total)
        barrier()


class _Block:
    """A candidate that is suppressed has the place -1 in the list, or once it is staged the label -1."""

    def __init__(self, kernel: CudaKernel, op: ops.Nms) -> None:
        pictures, (self.slots,) = kernel.step.out.shape[0], static(kernel.step.out.shape[1:])
        multiprocessors = kernel.gpu.multiprocessors // kernel.typical(pictures)
        self.op, self.parts = op, min(max(multiprocessors, _MIN_PARTS), _MAX_PARTS, op.classes)
        kernel.blocks = pictures * self.parts
        if self.slots > _TILE or self.parts <= multiprocessors:
            kernel.threads, kernel.resident_blocks = MAX_THREADS, 1
        self.kernel, self.thread, self.threads = kernel, kernel.thread, kernel.threads
        self.boxes, self.labels, self.survives = map(kernel.tensor, (*kernel.step.main_inputs, kernel.step.out))
        self.picture, self.part = tir.unravel(kernel.block, [self.labels.shape[0], self.parts])
        self.places = scratch(kernel, self.slots, "int32")
        self.staged_boxes, self.staged_labels = kernel.shared(4 * _TILE, "float32"), kernel.shared(_TILE, "float32")
        # Sets of staged candidates, as bits. A candidate's rivals are the better ones that overlap it.
        self.rivals = kernel.shared(_WORDS * _TILE, "int32")
        self.kept, self.removed = kernel.shared(_WORDS, "int32"), kernel.shared(_WORDS, "int32")
        self.decided = kernel.shared(1, "int32")

    def list_candidates(self) -> Value:
        """Those of this block's classes, best first. Returns their number."""
        own = BitSet(self.kernel, self.slots)
        barrier()
        together = min(ceil_div(self.slots, self.threads), _LOADS_TOGETHER)
        for place, label in prefetched(self.thread, self.slots, self.threads, self._label, together):
            for _ in tir.when(label >= 0.0):
                for _ in tir.when(tirx.EQ(tirx.truncmod(tir.cast(label, "int32"), self.parts), tir.index(self.part))):
                    own.add(place)
            for _ in tir.when(tir.both(self.part < 1, tirx.Not(label >= 0.0))):
                self.survives.store([self.picture, place], False)
        total = own.close()
        for place in tir.loop(self.thread, self.slots, self.threads):
            for _ in tir.when(own.has(place)):
                (self.places + own.members_before(place)).store(place)
        barrier()
        return total

    def stage(self, first: Index, count: Index) -> None:
        for _ in tir.when(self.thread < _WORDS):
            (self.kept + self.thread).store(0)
            (self.removed + self.thread).store(0)
        for _ in tir.when(self.thread < 1):
            self.decided.store(0)
        for _ in tir.when(self.thread < count):
            for word in unrolled(_WORDS):
                (self.rivals + word * _TILE + self.thread).store(0)
            (self.staged_labels + self.thread).store(-1)
            for place in self._if_alive(first + self.thread):
                label, box = self._label(place), self._box(place)
                (self.staged_labels + self.thread).store(label)
                for edge, value in enumerate(box):
                    (self.staged_boxes + edge * _TILE + self.thread).store(value)

    def compare_staged(self, count: Index) -> None:
        warp, lane = tir.unravel(self.thread, [self.threads // WORD, WORD])
        for worse in tir.loop(warp, count, self.threads // WORD):
            label = (self.staged_labels + worse).load()
            for _ in tir.when(label >= 0.0):
                box = self._staged_box(worse)
                for better in tir.loop(lane, worse, WORD):
                    for _ in self._if_overlapped(better, label, box):
                        atomic("Or", self.rivals + tir.quotient(better, WORD) * _TILE + worse, bit(lane))

    def decide_staged(self, first: Index, count: Index) -> None:
        """In each round a candidate is removed if a rival is kept, and kept if all rivals are removed."""
        is_undecided = Pointer.local(1, "bool")
        is_undecided.store(self.thread < count)
        with tir.repeat_while(self.decided.live < count):
            kept_rivals, remaining_rivals = zeros(1, "int32"), zeros(1, "int32")
            for _ in tir.when(is_undecided.load()):
                for word in unrolled(_WORDS):
                    rivals = (self.rivals + word * _TILE + self.thread).load()
                    kept_rivals.store(kept_rivals.load() | (rivals & (self.kept + word).load()))
                    remaining_rivals.store(remaining_rivals.load() | (rivals & ~(self.removed + word).load()))
            barrier()
            for condition, survives in (
                (tirx.NE(kept_rivals.load(), 0), False),
                (tirx.EQ(remaining_rivals.load(), 0), True),
            ):
                for _ in tir.when(tir.both(is_undecided.load(), condition)):
                    self._decide(first, survives)
                    is_undecided.store(False)
            barrier()

    def suppress_later(self, first: Index, total: Index) -> None:
        for later in tir.loop(first + _TILE + self.thread, total, self.threads):
            for place in self._if_alive(later):
                label, box, is_alive = self._label(place), self._box(place), Pointer.filled(True, dtype="bool")
                for member in tir.loop(_TILE):
                    for _ in self._if_overlapped(member, label, box):
                        is_alive.store(False)
                for _ in tir.when(tirx.Not(is_alive.load())):
                    (self.places + later).store(-1)
                    self.survives.store([self.picture, place], False)

    def _decide(self, first: Index, survives: bool) -> None:
        atomic("Or", (self.kept if survives else self.removed) + tir.quotient(self.thread, WORD), bit(self.thread))
        atomic("Add", self.decided, 1)
        if not survives:
            (self.staged_labels + self.thread).store(-1)
        for place in self._if_alive(first + self.thread):
            self.survives.store([self.picture, place], survives)

    def _if_alive(self, number: Index) -> Iterator[Value]:
        """An `if` for a listed candidate that is not yet suppressed. Yields its place in the input."""
        place = (self.places + number).load()
        return (place for _ in tir.when(place >= 0))

    def _if_overlapped(self, member: Index, label: Value, box: Sequence[Value]) -> Iterator[None]:
        """Most boxes do not even touch, which is seen without a division."""
        for _ in tir.when(tirx.EQ((self.staged_labels + member).load(), label)):
            other = self._staged_box(member)
            for _ in tir.when(tir.both(*(a[i] <= b[i + 2] for a, b in ((box, other), (other, box)) for i in (0, 1)))):
                yield from tir.when(selection.suppresses(self.op, other, box))

    def _label(self, place: Index) -> Value:
        return self.labels.load([self.picture, place])

    def _box(self, place: Index) -> list[Value]:
        return [self.boxes.load([self.picture, place, edge]) for edge in range(4)]

    def _staged_box(self, member: Index) -> list[Value]:
        return [(self.staged_boxes + edge * _TILE + member).load() for edge in range(4)]
