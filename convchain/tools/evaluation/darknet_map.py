"""Average precision as `darknet detector map` computes it, in `validate_detector_map` of AlexeyAB's fork."""

import numpy as np

# The curve takes in every score above this.
LOWEST_SCORE = 0.005
MATCHING_IOU = 0.5
CURVE_RECALLS = np.linspace(0, 1, 201)


def judge(found: np.ndarray, objects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For one photo's detections, best first: which are hits, and which count at all.

    Each claims the object of its class that it overlaps most. Unlike in COCO's rule, a detection whose object a better
    one has taken gets no second choice.
    """
    hits, counted = np.zeros(len(found), bool), np.ones(len(found), bool)
    rows, columns = np.nonzero(found["class_id"][:, None] == objects["class_id"])
    overlaps = _iou(found["box"][rows], objects["box"][columns])
    matches = np.flatnonzero(overlaps > MATCHING_IOU)
    is_ignored = objects["ignored"][columns[matches]]
    counted[rows[matches[is_ignored]]] = False

    matches = matches[~is_ignored]
    matches = matches[np.argsort(-overlaps[matches], kind="stable")]
    claimants, closest = np.unique(rows[matches], return_index=True)
    _, first_claims = np.unique(columns[matches[closest]], return_index=True)
    hits[claimants[first_claims]] = counted[claimants] = True
    return hits, counted


def average_precision(hits: np.ndarray, objects: int) -> tuple[float, np.ndarray]:
    """For one class's detections, best first: the area under its curve, and the precision at `CURVE_RECALLS`.

    The precision at a recall is the best at that or any higher recall.
    """
    ranks = np.flatnonzero(hits) + 1
    found_so_far = np.arange(1, len(ranks) + 1)
    precisions = np.maximum.accumulate((found_so_far / ranks)[::-1])[::-1]
    curve = np.append(precisions, 0)[np.searchsorted(found_so_far, CURVE_RECALLS * objects)]
    return float(precisions.sum()) / max(objects, 1), curve


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Row by row, of left, top, width and height."""
    low, high = np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, :2] + a[:, 2:], b[:, :2] + b[:, 2:])
    with np.errstate(all="ignore"):  # empty or endless boxes give NaN, which matches nothing
        shared = (high - low).clip(0).prod(1)
        return shared / (a[:, 2:].prod(1) + b[:, 2:].prod(1) - shared)
