"""Shares memory among buffers that are never in use together."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import BinaryIO

import numpy as np

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.planning.views import Buffer
from convchain.ir.dims import substitute

ALIGNMENT = 256  # bytes; enough for any vector load, on a CPU or a GPU


class Arena:
    """Places buffers in one allocation. Sizes may be symbolic, so it has slots, each as large as its largest buffer."""

    def __init__(self, uses: Sequence[Collection[Buffer]], typical_sizes: Mapping[str, int]) -> None:
        """`uses` holds the buffers that each step touches."""
        last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
        self._slots: list[list[Buffer]] = []
        capacities: list[int] = []
        slot_of: dict[Buffer, int] = {}
        free: list[int] = []  # the most recently used first, since they are likeliest to be in cache
        for step, buffers in enumerate(uses):
            for buffer in (buffer for buffer in buffers if buffer not in slot_of):
                size = _bytes(buffer, typical_sizes)
                if not free:
                    free.append(len(capacities))
                    capacities.append(0)
                    self._slots.append([])
                slot = slot_of[buffer] = min(free, key=lambda slot: max(size - capacities[slot], 0))
                free.remove(slot)
                capacities[slot] = max(capacities[slot], size)
                self._slots[slot].append(buffer)
            free[:0] = dict.fromkeys(slot_of[buffer] for buffer in buffers if last_use[buffer] == step)

    def offsets(self, sizes: Mapping[str, tir.Index]) -> tuple[dict[Buffer, tir.Index], tir.Index]:
        """Each buffer's offset in bytes, and the size of the whole."""
        offsets: dict[Buffer, tir.Index] = {}
        end: tir.Index = 0
        for buffers in self._slots:
            capacity: tir.Index = 0
            for buffer in {(buffer.dtype, buffer.size): buffer for buffer in buffers}.values():
                capacity = tir.let(tir.larger(capacity, _bytes(buffer, sizes)))
            # Centred, so that a thread's part of each buffer overlaps the part that it already has in cache.
            for buffer in buffers:
                offsets[buffer] = end + tir.quotient(capacity - _bytes(buffer, sizes), 2 * ALIGNMENT) * ALIGNMENT
            end = tir.let(end + aligned(capacity))
        return offsets, end


class Constants:
    """All of a module's weights, one after another."""

    def __init__(self) -> None:
        self.size = ALIGNMENT  # never empty
        self._parts = deque[np.ndarray]()
        self._offsets: dict[Buffer, int] = {}
        self._is_written = False

    def offset(self, buffer: Buffer) -> int:
        """In bytes. The first call for a buffer adds it."""
        if self._is_written:
            raise RuntimeError("the weights are written, and their offsets forgotten")
        if buffer not in self._offsets and buffer.value is not None:
            self._offsets[buffer] = self.size
            self._parts.append(buffer.value)
            self.size += aligned(buffer.value.nbytes)
        return self._offsets[buffer]

    def write(self, file: BinaryIO) -> None:
        """Each part is released once it is written, so that the weights are not held twice."""
        self._offsets.clear()
        self._is_written = True
        file.write(bytes(ALIGNMENT))
        while self._parts:
            value = np.ascontiguousarray(self._parts.popleft())
            file.write(value.data)
            file.write(bytes(-value.nbytes % ALIGNMENT))


def aligned(size: tir.Index) -> tir.Index:
    return tir.ceil_quotient(size, ALIGNMENT) * ALIGNMENT


def _bytes(buffer: Buffer, sizes: Mapping[str, tir.Index]) -> tir.Index:
    return substitute(buffer.size, sizes) * buffer.item_size
