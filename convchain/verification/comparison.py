"""How far an output is from what it should be, on the scale that suits it."""

from collections.abc import Iterator

import numpy as np

from convchain.ir.images import TO_CHANNELS_FIRST
from convchain.ir.signature import Arrays

# Runtimes approximate sigmoid and tanh to about 1e-7, so no output is judged on a finer scale than this.
_SMALLEST_SCALE = 1e-3
# Where exp overflows, some runtimes give infinity and some the largest float. Beyond this, they count as equal.
_OVERFLOW = 1e30
_NAN = 1e300  # stands in for NaN where rows are sorted: equal to itself, and far from any number
_REACH = 0.05  # above every limit of verification
_LEAF_ROWS = 32


def output_errors(name: str, got: np.ndarray, want: np.ndarray, head: str | None, inputs: Arrays) -> np.ndarray:
    """An error for each value, or for each row of detections. Infinite for a NaN or another shape."""
    got, want = got.astype("f8"), want.astype("f8")
    if holds_ssd_rows(want, head) and holds_ssd_rows(got, head):
        return _rows(_with_one_filler(got), _with_one_filler(want), filler=-1)
    if got.shape != want.shape:
        return np.array([np.inf])
    side = max((extent for x in inputs.values() for extent in x.shape[2:]), default=1)
    match head, name:
        case "nms", "detections":
            units = np.array([side] * 4 + [1, 1])
            out_of_order = np.nan_to_num(np.diff(got[..., 4])).clip(0).ravel()
            return np.concatenate([*map(_rows, got / units, want / units), out_of_order[out_of_order > 0]])
        case "packed", "output":
            boxes = own_scale_errors(got[:, :4] / side, want[:, :4] / side)
            return np.concatenate([boxes, overall_errors(got[:, 4:], want[:, 4:])], axis=1)
        case "boxes", "boxes":
            return own_scale_errors(got, want)
    return overall_errors(got, want)


def overall_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """As a share of the largest value."""
    magnitudes = np.abs(want)
    return _difference(got, want, magnitudes.max(where=magnitudes < _OVERFLOW, initial=_SMALLEST_SCALE))


def own_scale_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """For boxes, where one huge value must not hide errors in the others."""
    return _difference(got, want, 1 + np.abs(want).clip(0, _OVERFLOW))


def holds_ssd_rows(y: np.ndarray, head: str | None) -> bool:
    return head == "ssd" and y.ndim == 4 and (*y.shape[:2], y.shape[3]) == (1, 1, 7)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(extent for extent in shape if extent != 1)


def views_like(x: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """The ways in which `x` has `shape`: but for axes of length 1, and with its channels first or last."""
    for view in (x, x.transpose(TO_CHANNELS_FIRST)) if x.ndim == 4 else (x,):
        if squeezed(view.shape) == squeezed(shape):
            yield view.reshape(shape)


def _difference(got: np.ndarray, want: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        error = np.abs(got.clip(-_OVERFLOW, _OVERFLOW) - want.clip(-_OVERFLOW, _OVERFLOW)) / scale
    return np.where(np.isnan(error), np.where(np.isnan(got) & np.isnan(want), 0, np.inf), error)


def _with_one_filler(y: np.ndarray) -> np.ndarray:
    """SSD's detections, and one filler row for all, since Caffe's own result has no fixed length."""
    rows = y[0, 0]
    return np.vstack([rows[~(rows[:, 1] < 0)], np.full(7, -1)])


def _rows(got: np.ndarray, want: np.ndarray, filler: float = 0) -> np.ndarray:
    """For detections, where near ties may come in any order: each row's error against its closest match.

    Unused rows get none, since their agreement shows nothing.
    """

    def unmatched(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        used = rows[(rows != filler).any(axis=1)]
        return _closest_errors(*(np.unique(_without_nan(x), axis=0) for x in (used, others)))

    return np.concatenate([unmatched(want, got), unmatched(got, want)])


def _without_nan(rows: np.ndarray) -> np.ndarray:
    return np.nan_to_num(rows.clip(-_OVERFLOW, _OVERFLOW), nan=_NAN)


def _closest_errors(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each row's error against the closest of the `others`, found in a k-d tree to take n log n steps.

    An error above `_REACH` is that against some row nearby, since the search gives up there.
    """
    best, scales = np.full(len(rows), np.inf), 1 + np.abs(rows).clip(0, _OVERFLOW)

    def search(waiting: np.ndarray, part: np.ndarray, own_side_only: bool) -> None:
        if not own_side_only:
            gaps = np.abs(rows[waiting].clip(part.min(axis=0), part.max(axis=0)) - rows[waiting]) / scales[waiting]
            waiting = waiting[gaps.max(axis=1) < best[waiting].clip(0, _REACH)]
        if not len(waiting):
            return
        if len(part) <= _LEAF_ROWS:
            errors = (np.abs(part[:, None] - rows[waiting]) / scales[waiting]).max(axis=2)
            best[waiting] = np.minimum(best[waiting], errors.min(axis=0))
            return
        column = np.ptp(np.arcsinh(part), axis=0).argmax()
        low, high = np.array_split(part[part[:, column].argsort()], 2)
        is_low = rows[waiting, column] < high[0, column]
        search(waiting[is_low] if own_side_only else waiting, low, own_side_only)
        search(waiting[~is_low] if own_side_only else waiting, high, own_side_only)

    for own_side_only in (True, False):  # a first guess rules out most of the tree
        search(np.arange(len(rows)), others, own_side_only)
    return np.where(best > _OVERFLOW**2, np.inf, best)
