"""Picks the reader for a set of labelled photos."""

from pathlib import Path

from convchain.datasets.classes import read_classes
from convchain.datasets.coco import is_coco, read_coco
from convchain.datasets.labels import BoxLabels, ClassLabels
from convchain.datasets.photos import LIST_SUFFIXES
from convchain.datasets.yolo import read_yolo
from convchain.errors import ConvchainError, file_errors
from convchain.system.progress import Progress, silent


def check_is_a_set(path: Path) -> None:
    with file_errors("read", path):
        path.stat()
    if not (path.is_dir() or path.suffix.lower() in (*LIST_SUFFIXES, ".json")):
        raise ConvchainError(
            f"{path} is no set of labelled photos. "
            "Give --data a folder of photos, a list of them, Darknet's .data file or COCO's .json file."
        )


def read_box_labels(path: Path, progress: Progress = silent) -> BoxLabels:
    """From a `.data` file, a list file, a folder with YOLO labels, or COCO JSON."""
    check_is_a_set(path)
    return read_coco(path) if is_coco(path) else read_yolo(path, progress)


def read_class_labels(path: Path) -> ClassLabels:
    """From a `.data` file, a list file, or a folder with a folder for each class."""
    check_is_a_set(path)
    if is_coco(path):
        raise ConvchainError(f"A classifier cannot be judged by the boxes in {path}. Give a folder for each class.")
    return read_classes(path)
