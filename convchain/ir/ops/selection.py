"""Ops that choose among candidates."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convchain.ir.dims import Dim
from convchain.ir.dtypes import FLOAT32
from convchain.ir.graph import Op, ShapeError, TensorType
from convchain.ir.ops.checks import check_axis

type Binary = Callable[[Any, Any], Any]

_NMS_PAIRS = 4096  # of boxes, compared at once
_FAR = 1e6  # beyond any photo, in pixels. Boxes further out are only slower to compare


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
        """Many candidates at a time: NumPy calls for each survivor would cost more than a small network.

        `take` stands for indexing, which is several times slower.
        """
        edges, alive = np.ascontiguousarray(edges), labels >= 0
        order, starts, counts = self._neighbours(edges, labels)
        tops, bottoms = self._middle_bands(edges)
        done = 0
        while done < len(labels):
            ahead = done + alive[done : done + _NMS_PAIRS].nonzero()[0]
            block = ahead[: counts.take(ahead).cumsum().searchsorted(_NMS_PAIRS) + 1]
            done = done + _NMS_PAIRS if len(block) == len(ahead) else ahead[len(block)]

            runs = counts.take(block)
            better, worse = block.repeat(runs), order.take(_ranges(starts.take(block), runs))
            is_level = (tops.take(worse) <= bottoms.take(better)) & (tops.take(better) <= bottoms.take(worse))
            better, worse = _chosen(is_level & (worse > better) & alive.take(worse), better, worse)
            overlaps = self.overlap(edges.take(better, 1), edges.take(worse, 1), np.maximum, np.minimum, np.power)
            better, worse = _chosen(overlaps > np.float32(self.threshold), better, worse)

            # A box that one of its own block removes cannot remove others, so the pairs are settled in order.
            removed = set()
            for first, second in zip(better.tolist(), worse.tolist(), strict=True):
                if first not in removed:
                    removed.add(second)
            alive[list(removed)] = False
        return alive

    def _neighbours(self, edges: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The boxes sorted by class and left edge, and for each the start and length of the run that it may remove.

        An IoU above `t` needs a shared width above `t` times each box's own, which bounds how far apart they start.
        """
        left, width, t = edges[0].astype("f8"), np.fmax(edges[2] - edges[0], 0), self._safe_threshold
        widest = np.fmin(width / t, width.max(initial=0))
        reach = np.array([left - (1 - t) * widest, left, left + (1 - t) * width])
        # One number orders by both, since each class gets a stretch of its own.
        lowest, keys, highest = np.fmax(np.minimum(reach, _FAR), -_FAR) + labels * np.float64(4 * _FAR)
        order = keys.argsort()
        keys = keys.take(order)
        starts = keys.searchsorted(lowest)
        return order, starts, np.maximum(keys.searchsorted(highest, "right") - starts, 0)

    def _middle_bands(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An IoU above `t` needs a shared height above `t / (1 + t)` times the sum of both, so these must meet."""
        t = self._safe_threshold
        margin = (edges[3] - edges[1]) * (t / (1 + t))
        return edges[1] + margin, edges[3] - margin

    @property
    def _safe_threshold(self) -> float:
        """It leaves room for rounding."""
        return 0.999 * min(self.threshold, 1)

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


def _chosen(mask: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (places,) = mask.nonzero()
    return a.take(places), b.take(places)


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    return np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
