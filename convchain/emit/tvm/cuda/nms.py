"""Non-maximum suppression. A block takes some classes of one picture, and settles its candidates 32 at a time."""

from collections.abc import Iterator, Sequence

from tvm import tirx

from convchain.emit.tvm import selection, tir
from convchain.emit.tvm.cuda.instructions import atomic, barrier
from convchain.emit.tvm.cuda.kernel import CudaKernel, rolled, unrolled, zeros
from convchain.emit.tvm.tir import Condition, Index, Pointer, Value
from convchain.ir import ops

_BATCH = 32  # the bits in a mask
_MAX_SHARES = 16  # of the classes


def write(kernel: CudaKernel, op: ops.Nms) -> None:
    block = _Block(kernel, op)
    end = block.mark_used()
    for number in rolled(tir.let(tir.ceil_quotient(end, _BATCH))):
        first = tir.let(number * _BATCH)
        block.stage(first, end)
        barrier()
        block.compare_staged()
        barrier()
        block.suppress(block.staged_survivors(), first, end)
        barrier()


class _Block:
    """Until a candidate's batch comes, `survives` says that nothing has suppressed it yet."""

    def __init__(self, kernel: CudaKernel, op: ops.Nms) -> None:
        self.op, self.shares = op, min(op.classes, _MAX_SHARES)
        self.boxes, self.labels, self.survives = map(kernel.tensor, (*kernel.step.main_inputs, kernel.step.out))
        kernel.blocks, kernel.threads = kernel.step.out.shape[0] * self.shares, 512
        self.thread, self.threads = kernel.thread, kernel.threads
        self.picture, self.share = tir.unravel(kernel.block, [self.labels.shape[0], self.shares])
        self.staged_boxes, self.staged_labels = kernel.shared(4 * _BATCH, "float32"), kernel.shared(_BATCH, "float32")
        self.overlapped, self.end = kernel.shared(_BATCH, "int32"), kernel.shared(1, "int32")

    def mark_used(self) -> Value:
        """Gives the end of this block's used slots."""
        for _ in tir.when(self.thread < 1):
            self.end.store(0)
        barrier()
        end = zeros(1, "int32")
        for place in tir.loop(self.thread, self.labels.shape[1], self.threads):
            for label in self._if_own(place):
                self.survives.store([self.picture, place], label >= 0.0)
                end.store(tirx.Select(label >= 0.0, place + 1, end.load()))
        for _ in tir.when(end.load() > 0):
            atomic("Max", self.end, end.load())
        barrier()
        return self.end.load()

    def stage(self, first: Index, end: Index) -> None:
        for _ in tir.when(self.thread < _BATCH):
            (self.overlapped + self.thread).store(0)
            (self.staged_labels + self.thread).store(-1)
            for _ in tir.when(first + self.thread < end):
                for label in self._if_standing(first + self.thread):
                    (self.staged_labels + self.thread).store(label)
                    for edge, value in enumerate(self._box(first + self.thread)):
                        (self.staged_boxes + edge * _BATCH + self.thread).store(value)

    def compare_staged(self) -> None:
        for pair in tir.loop(self.thread, _BATCH * _BATCH, self.threads):
            better, worse = tir.unravel(pair, [_BATCH, _BATCH])
            label = (self.staged_labels + worse).load()
            for _ in tir.when(tir.both(better < worse, label >= 0.0)):
                for _ in self._if_overlapped(better, label, self._staged_box(worse)):
                    atomic("Or", self.overlapped + better, _bit(worse))

    def staged_survivors(self) -> Value:
        """As a mask. Every thread works it out, which is quicker than passing it on."""
        standing, suppressed = zeros(1, "int32"), zeros(1, "int32")
        for member in unrolled(_BATCH):
            for _ in tir.when(tir.both((self.staged_labels + member).load() >= 0.0, _lacks(suppressed.load(), member))):
                standing.store(standing.load() | _bit(member))
                suppressed.store(suppressed.load() | (self.overlapped + member).load())
        return standing.load()

    def suppress(self, survivors: Value, first: Index, end: Index) -> None:
        for place in tir.loop(first + self.thread, end, self.threads):
            for label in self._if_standing(place):
                stands = Pointer.filled(True, dtype="bool")
                for _ in tir.when(place < first + _BATCH):
                    stands.store(tirx.Not(_lacks(survivors, place - first)))
                for _ in tir.when(place >= first + _BATCH):
                    box = self._box(place)
                    for member in rolled(_BATCH):
                        for _ in tir.when(tirx.Not(_lacks(survivors, member))):
                            for _ in self._if_overlapped(member, label, box):
                                stands.store(False)
                self.survives.store([self.picture, place], stands.load())

    def _if_own(self, place: Index) -> Iterator[Value]:
        """Gives the label. Unused slots go with class 0."""
        label = self.labels.load([self.picture, place])
        whole = tir.cast(tirx.Select(label >= 0.0, label, tir.splat(0.0, 1)), "int32")
        return (label for _ in tir.when(tirx.EQ(tirx.truncmod(whole, self.shares), tir.index(self.share))))

    def _if_standing(self, place: Index) -> Iterator[Value]:
        for label in self._if_own(place):
            yield from (label for _ in tir.when(self.survives.load([self.picture, place])))

    def _if_overlapped(self, member: Index, label: Value, box: Sequence[Value]) -> Iterator[None]:
        for _ in tir.when(tirx.EQ((self.staged_labels + member).load(), label)):
            yield from tir.when(selection.suppresses(self.op, self._staged_box(member), box))

    def _box(self, place: Index) -> list[Value]:
        return [self.boxes.load([self.picture, place, edge]) for edge in range(4)]

    def _staged_box(self, member: Index) -> list[Value]:
        return [(self.staged_boxes + edge * _BATCH + member).load() for edge in range(4)]


def _bit(number: Index) -> Value:
    return tir.index(1) << number


def _lacks(mask: Value, number: Index) -> Condition:
    return tirx.EQ(mask & _bit(number), 0)
