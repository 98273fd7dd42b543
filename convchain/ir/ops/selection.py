"""Ops that choose among candidates."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convchain.ir.dims import Dim
from convchain.ir.graph import Op, ShapeError, TensorType
from convchain.ir.ops.checks import check_axis, check_float

Binary = Callable[[Any, Any], Any]

_NMS_BLOCK = 48


@dataclass(frozen=True)
class TopK(Op):
    """The indices of the `k` largest values along `axis`, best first. Of equals the earliest wins."""

    axis: int
    k: int

    discontinuous = True

    def infer(self, x: TensorType) -> TensorType:
        check_float(x)
        check_axis(self.axis, x)
        if isinstance(extent := x.shape[self.axis], int) and extent < self.k:
            raise ShapeError(f"axis {self.axis} of {x} has fewer than {self.k} values.")
        return TensorType(x.with_extent(self.axis, self.k).shape, "int64")

    def positives(self, x: TensorType) -> Iterable[Dim]:
        return [x.shape[self.axis] - self.k + 1]

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.argsort(-x, self.axis, kind="stable").take(range(self.k), self.axis)


@dataclass(frozen=True)
class Nms(Op):
    """Greedy non-maximum suppression within each class; gives which candidates survive, as [N, K].

    The inputs are `boxes` [N, K, 4] as left, top, right, bottom, best first, and `labels` [N, K]: whole
    numbers below `classes`, or -1 for an unused slot. K is fixed, and is the cap on candidates.

    A survivor removes each later box of its class whose overlap with it is above `threshold`. The overlap
    is the IoU, less `r ** distance_power` if that is given, where `r` is the squared distance between
    the centres over the squared diagonal of the rectangle around both boxes.
    """

    classes: int
    threshold: float
    distance_power: float | None = None

    discontinuous = True

    def infer(self, boxes: TensorType, labels: TensorType) -> TensorType:
        fits = boxes.rank == 3 and boxes.shape == (*labels.shape, 4) and isinstance(boxes.shape[1], int)
        if not fits or not boxes.dtype == labels.dtype == "float32":
            raise ShapeError(f"NMS takes float32 of [N, K, 4] and [N, K], not {boxes} and {labels}.")
        return TensorType(labels.shape, "bool")

    def evaluate(self, boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.stack([self._survivors(rows.T, row_labels) for rows, row_labels in zip(boxes, labels, strict=True)])

    def _survivors(self, edges: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A block of candidates at a time: NumPy calls for each survivor would cost more than a small network."""
        survives = np.zeros(labels.shape, bool)
        waiting = np.argsort(labels, kind="stable")
        waiting = waiting[labels[waiting] >= 0]
        while len(waiting):
            block = waiting[:_NMS_BLOCK]
            rivals = waiting[: np.searchsorted(labels[waiting], labels[block[-1]], "right")]
            with np.errstate(all="ignore"):
                overlaps = self.overlap(edges[:, block, None], edges[:, rivals], np.maximum, np.minimum, np.power)
            removes = (overlaps > np.float32(self.threshold)) & (labels[block, None] == labels[rivals])
            alive = _standing(removes, len(waiting))
            survives[block] = alive[: len(block)]
            waiting = waiting[len(block) :][alive[len(block) :]]
        return survives

    def overlap(self, a: Any, b: Any, maximum: Binary, minimum: Binary, power: Binary) -> Any:
        """The overlap of two boxes, each given as its four edges, in any kind of value that has arithmetic.

        It is NaN, which suppresses nothing, where both boxes are empty.
        """
        width, height = (maximum(minimum(a[i + 2], b[i + 2]) - maximum(a[i], b[i]), 0.0) for i in (0, 1))
        shared = width * height
        iou = shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)
        if self.distance_power is None:
            return iou
        dx, dy = ((a[i] + a[i + 2] - b[i] - b[i + 2]) * 0.5 for i in (0, 1))
        across, down = (maximum(a[i + 2], b[i + 2]) - minimum(a[i], b[i]) for i in (0, 1))
        return iou - power((dx * dx + dy * dy) / (across * across + down * down), self.distance_power)


def _standing(removes: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` boxes are left, if each that still stands removes the later ones that its row marks."""
    gone = 0  # a bit for each box, since integers are far quicker than small arrays
    for index, row in enumerate(np.packbits(removes, axis=1, bitorder="little")):
        if not gone & (1 << index):
            later = -1 << (index + 1)
            gone |= int.from_bytes(row.tobytes(), "little") & later
    return np.unpackbits(np.frombuffer(gone.to_bytes(count, "little"), np.uint8), count=count, bitorder="little") == 0
