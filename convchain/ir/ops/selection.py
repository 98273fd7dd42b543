"""Ops that choose among candidates."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convchain.ir.dims import Dim
from convchain.ir.dtypes import FLOAT32
from convchain.ir.graph import Op, ShapeError, TensorType
from convchain.ir.ops.checks import check_axis

Binary = Callable[[Any, Any], Any]

_NMS_PAIRS = 4096  # of boxes, compared at once


@dataclass(frozen=True)
class TopK(Op):
    """The indices of the `k` largest values along `axis`, best first. Of equals the earliest wins."""

    axis: int
    k: int

    discontinuous = True

    def infer(self, x: TensorType) -> TensorType:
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

    input_dtypes = (FLOAT32,)
    discontinuous = True

    def infer(self, boxes: TensorType, labels: TensorType) -> TensorType:
        if boxes.rank != 3 or boxes.shape != (*labels.shape, 4) or not isinstance(boxes.shape[1], int):
            raise ShapeError(f"NMS takes [N, K, 4] and [N, K], not {boxes} and {labels}.")
        if self.threshold < 0:
            raise ShapeError(f"the overlap threshold of NMS is {self.threshold}, which is below 0.")
        return TensorType(labels.shape, "bool")

    def evaluate(self, boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.stack([self._survivors(rows.T, classes) for rows, classes in zip(boxes, labels, strict=True)])

    def _survivors(self, edges: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Many candidates at a time: NumPy calls for each survivor would cost more than a small network."""
        alive = labels >= 0
        order, starts, counts = self._neighbours(edges, labels)
        done = 0
        while done < len(labels):
            ahead = done + np.flatnonzero(alive[done : done + _NMS_PAIRS])
            block = ahead[: np.searchsorted(np.cumsum(counts[ahead]), _NMS_PAIRS) + 1]
            done = done + _NMS_PAIRS if len(block) == len(ahead) else ahead[len(block)]

            better, worse = np.repeat(block, counts[block]), order[_ranges(starts[block], counts[block])]
            is_open = (worse > better) & alive[worse]
            better, worse = better[is_open], worse[is_open]
            overlaps = self.overlap(edges[:, better], edges[:, worse], np.maximum, np.minimum, np.power)
            is_close = overlaps > np.float32(self.threshold)
            better, worse = better[is_close], worse[is_close]

            # A box that one of its own block removes cannot remove others, so those pairs are settled in order.
            removed, in_block = set(), worse < done
            for first, second in zip(better[in_block].tolist(), worse[in_block].tolist(), strict=True):
                if first not in removed:
                    removed.add(second)
            alive[list(removed)] = False
            alive[worse[alive[better]]] = False
        return alive

    def _neighbours(self, edges: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The boxes sorted by class and left edge, and for each the start and length of the run that it may remove.

        An IoU above `t` needs a shared width above `t` times each box's own, which bounds how far apart they start.
        """
        left, width = np.nan_to_num([edges[0], edges[2] - edges[0]], posinf=0, neginf=0).astype("f8")
        t = 0.999 * min(self.threshold, 1)  # leaves room for rounding
        widest = np.fmin(width / t, width.max(initial=0))
        keys = labels + 1j * left  # NumPy orders complex numbers by their real parts first
        order = np.argsort(keys)
        starts = np.searchsorted(keys[order], keys - 1j * (1 - t) * widest.clip(0))
        stops = np.searchsorted(keys[order], keys + 1j * (1 - t) * width.clip(0), "right")
        return order, starts, stops - starts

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


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
