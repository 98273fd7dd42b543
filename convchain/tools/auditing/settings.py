"""Compares what an artifact says of classes, photos and NMS with what its source says."""

from collections.abc import Collection

from convchain.artifact.metadata import Metadata
from convchain.options import OPTIONS
from convchain.verification.settings import differences, settings_of


def compare_settings(
    made: Metadata, model: Metadata, given: Collection[str], is_edited: bool
) -> tuple[list[str], list[str]]:
    """The differences that are faults, and the others, each as a clause.

    Unless the source `is_edited` since the conversion, a difference comes from an option of that conversion. It is
    then a fault only against an option that is `given` now. Other names always are, as no digest covers their file.
    """
    theirs, ours = dict(settings_of(made)), dict(settings_of(model))
    del ours["default_sizes"]
    if made.head != model.head:
        del ours["nms"], ours["class_parents"]
    faults, others = list[str](), list[str]()
    for key, clause in differences(theirs, {name: value for name, value in ours.items() if value}).items():
        is_asked_for = any(key in OPTIONS[name].settings for name in given)
        is_stated = bool(theirs[key.partition(".")[0]])
        is_fault = is_asked_for or (is_stated and (is_edited or key == "names"))
        (faults if is_fault else others).append(f"its {clause}")
    return faults, others
