"""How far an output is from what it should be, on the scale that suits it."""

from collections.abc import Iterator

import numpy as np

from convchain.artifact.heads import Column, Head, head_named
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
    layout = head_named(head)
    if "image" in layout.columns(name) and _differ_only_in_rows(got, want):
        return _rows(_with_one_filler(name, got, layout), _with_one_filler(name, want, layout), layout.filler)
    if got.shape != want.shape:
        return np.array([np.inf])
    if not layout.columns(name):
        return overall_errors(got, want)

    side = max((extent for x in inputs.values() for extent in x.shape[2:]), default=1)
    got_columns, want_columns = (
        _in_fractions(layout.split(name, y), side if layout.in_pixels else 1) for y in (got, want)
    )
    if not layout.has_nms:
        return np.concatenate([_MEASURES[key](x, want_columns[key]) for key, x in got_columns.items()], axis=2)
    got, want = (np.concatenate(list(columns.values()), axis=2) for columns in (got_columns, want_columns))
    out_of_order = np.nan_to_num(np.diff(got_columns["score"], axis=1)).clip(0).ravel()
    errors = [_rows(rows, others, layout.filler) for rows, others in zip(got, want, strict=True)]
    return np.concatenate([*errors, out_of_order[out_of_order > 0]])


def overall_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """As a share of the largest value."""
    magnitudes = np.abs(want)
    return _difference(got, want, magnitudes.max(where=magnitudes < _OVERFLOW, initial=_SMALLEST_SCALE))


def unordered_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """The same for rows in any order, of which the unused ones are zeros."""
    scale = np.abs(want).max(where=np.abs(want) < _OVERFLOW, initial=_SMALLEST_SCALE)
    got, want = (y.reshape(len(y), -1).astype("f8") / scale for y in (got, want))
    return _rows(got, want, 0)


def own_scale_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """For boxes, where one huge value must not hide errors in the others."""
    return _difference(got, want, 1 + np.abs(want).clip(0, _OVERFLOW))


def _absolute_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    return _difference(got, want, 1)


_MEASURES = {"box": own_scale_errors, "scores": overall_errors, "score": overall_errors, "class": _absolute_errors}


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


def _differ_only_in_rows(a: np.ndarray, b: np.ndarray) -> bool:
    return a.ndim == b.ndim == 4 and all(a.shape[axis] == b.shape[axis] for axis in (0, 1, 3))


def _in_fractions(columns: dict[Column, np.ndarray], side: int) -> dict[Column, np.ndarray]:
    return {column: x / side if column == "box" else x for column, x in columns.items()}


def _with_one_filler(name: str, y: np.ndarray, layout: Head) -> np.ndarray:
    """A whole batch's detections, and one filler row for all, since Caffe's own result has no fixed length."""
    is_filler = layout.split(name, y)["class"].ravel() < 0
    return np.vstack([y[0, 0, ~is_filler], np.full(y.shape[3], layout.filler)])


def _rows(got: np.ndarray, want: np.ndarray, filler: float) -> np.ndarray:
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
