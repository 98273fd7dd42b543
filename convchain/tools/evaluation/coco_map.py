"""COCO's average precision, from hotcoco. That gives pycocotools' figures, and needs no Python object for each box."""

from typing import cast

import numpy as np
from hotcoco import COCO, COCOeval

_CATEGORY = 1


def coco_average_precision(found: np.ndarray, objects: np.ndarray) -> float | None:
    """Of one class, over IoU 0.5 to 0.95, for objects of every size and up to 100 detections in a photo."""
    if objects["ignored"].all():
        return None
    if not len(found):
        return 0.0
    images = [{"id": photo} for photo in np.union1d(found["photo"], objects["photo"]).tolist()]
    categories, labels = [{"id": _CATEGORY, "name": "object"}], np.full(len(objects), _CATEGORY)
    truth = COCO.from_arrays(images, categories, objects["photo"], labels, objects["box"], iscrowd=objects["ignored"])
    rows = np.column_stack([found["photo"], found["box"], found["score"], np.full(len(found), _CATEGORY)])
    evaluation = COCOeval(truth, truth.load_res(np.nan_to_num(rows)), "bbox")
    settings = evaluation.params  # its other sizes and limits serve other figures
    settings.area_rng, settings.max_dets = settings.area_rng[:1], settings.max_dets[-1:]
    evaluation.evaluate()
    evaluation.accumulate()
    return float(cast(dict, evaluation.eval)["precision"].mean())
