"""COCO's annotations: one JSON file for all photos."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from convchain.datasets.labels import OBJECT, BoxLabels
from convchain.datasets.photos import resolve_photos
from convchain.errors import ConvchainError, file_errors
from convchain.importers.data_file import folder_and_parent
from convchain.importers.files import checked_size, portable

MAX_COCO_BYTES = 2 << 30


@dataclass(frozen=True, eq=False, kw_only=True)
class CocoLabels(BoxLabels):
    """With the ids that a list of results must use."""

    image_ids: Sequence[int | str]  # each photo's
    category_ids: Sequence[int | str]  # each class's


def is_coco(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()


def read_coco(path: Path) -> CocoLabels:
    """Classes are numbered in the order of the categories' ids."""
    record = _load(path)
    try:
        return _labels(record, path)
    except KeyError as error:
        raise ConvchainError(f"{path}: one of its entries has no {error}, which COCO's format requires.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ConvchainError(f"{path}: one of its values is not as COCO's format requires ({error}).") from error


def _load(path: Path) -> dict[str, Any]:
    checked_size(path, MAX_COCO_BYTES)
    try:
        with file_errors("read", path):
            record = json.loads(path.read_bytes(), object_hook=_without_masks)
    except (ValueError, RecursionError) as error:
        raise ConvchainError(f"{path} is no valid JSON: {error}.") from error
    if not (isinstance(record, dict) and all(record.get(key) for key in ("images", "annotations", "categories"))):
        raise ConvchainError(f"{path} holds no COCO labels. Those have lists of images, annotations and categories.")
    return record


def _without_masks(entry: dict[str, Any]) -> dict[str, Any]:
    """They take most of the memory."""
    entry.pop("segmentation", None)
    return entry


def _labels(record: dict[str, Any], path: Path) -> CocoLabels:
    images, categories = (sorted(record[key], key=lambda entry: entry["id"]) for key in ("images", "categories"))
    numbers = {"image_id": _numbered(images, "images", path), "category_id": _numbered(categories, "categories", path)}
    objects, first_uses = np.empty(len(record["annotations"]), OBJECT), dict[int, str]()
    for index, annotation in enumerate(record["annotations"]):
        place = f"{path}, annotation {annotation.get('id', index)}"
        for key, known in numbers.items():
            if annotation[key] not in known:
                raise ConvchainError(f"{place}: its {key} {annotation[key]!r} is not in the file. Add or correct it.")
        photo, class_id = (known[annotation[key]] for key, known in numbers.items())
        box = np.array(annotation["bbox"], "f8")
        if box.shape != (4,) or not np.isfinite(box).all() or box[2:].min() < 0:
            raise ConvchainError(f"{place}: its bbox {annotation['bbox']} is no left, top, width and height.")
        objects[index] = photo, class_id, box, int(annotation.get("iscrowd") or 0)
        first_uses.setdefault(class_id, place)
    return CocoLabels(
        image_ids=list(numbers["image_id"]),
        category_ids=list(numbers["category_id"]),
        source=path,
        photos=resolve_photos([portable(image["file_name"]) for image in images], _photo_folders(path), path),
        first_uses=first_uses,
        names=tuple(str(category["name"]) for category in categories),
        objects=objects[objects["photo"].argsort(kind="stable")],
        sizes=np.array([(image.get("width") or 0, image.get("height") or 0) for image in images], int),
    )


def _numbered(entries: list[dict[str, Any]], kind: str, path: Path) -> dict[Any, int]:
    numbers: dict[Any, int] = {}
    for index, entry in enumerate(entries):
        if numbers.setdefault(entry["id"], index) != index:
            raise ConvchainError(f"{path}: two of its {kind} have the id {entry['id']!r}. Give each its own.")
    return numbers


def _photo_folders(path: Path) -> list[Path]:
    """The file does not say. As a rule, the photos of annotations/instances_val2017.json are in val2017/."""
    split = path.stem.rpartition("_")[2]
    below = (split, f"images/{split}", "", "images", "data")
    return [folder / name for name in below for folder in folder_and_parent(path)]
