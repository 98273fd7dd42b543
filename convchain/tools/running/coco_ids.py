"""The ids of photos and classes in COCO's list of results. COCO's tools need them to be the annotations' own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from convchain.artifact.metadata import Metadata
from convchain.datasets.coco import CocoLabels
from convchain.importers.imported import Note
from convchain.tools.running.sources import Source

# COCO's 80 classes keep their numbers from a longer list, of which these were never labelled.
_COCO_CATEGORIES = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
# Three that every list of them spells alike.
_COCO_NAMES = {0: "person", 16: "dog", 79: "toothbrush"}
_NUMBERED = re.compile(r"(?:COCO_[a-z0-9-]+_)?([0-9]{1,15})")


@dataclass(frozen=True)
class CocoIds:
    images: Mapping[Path, int | str]  # by photo or video
    categories: Mapping[int, int | str] | None = None  # by class. None: the classes' own numbers

    def category(self, class_id: int) -> int | str | None:
        return class_id if self.categories is None else self.categories.get(class_id)


def ids_of_annotations(labels: CocoLabels, metadata: Metadata, model: Path) -> CocoIds:
    """Classes are paired as `eval` pairs them. Those that the annotations lack are left out."""
    from convchain.tools.evaluation.pairing import pair_classes  # its package brings in all that conversions need

    pairs = pair_classes(labels, metadata, str(model))
    categories = {pair.in_model: labels.category_ids[pair.in_labels] for pair in pairs}
    return CocoIds(dict(zip(labels.photos, labels.image_ids, strict=True)), categories)


def ids_by_convention(sources: Sequence[Source], metadata: Metadata, notes: list[Note]) -> CocoIds:
    """Those of the COCO data set, as far as they can be told without its annotations."""
    first = int(metadata.layout.has_background)
    names = [name.lower() for name in metadata.names[first:]]
    if len(names) != len(_COCO_CATEGORIES) or any(names[index] != name for index, name in _COCO_NAMES.items()):
        return CocoIds(_image_ids(sources))
    notes.append(Note("--format coco", "the classes are COCO's", "category_id is as in its annotations, from 1 to 90"))
    return CocoIds(_image_ids(sources), dict(enumerate(_COCO_CATEGORIES, start=first)))


def _image_ids(sources: Sequence[Source]) -> dict[Path, int | str]:
    """The first of these that tells all apart: the numbers that the photos are named by, their stems, their names."""
    matches = [None if source.is_video else _NUMBERED.fullmatch(source.path.stem) for source in sources]
    choices: list[Sequence[int | str]] = [
        [int(match[1]) for match in matches if match],
        [source.path.stem for source in sources],
        [source.name for source in sources],
    ]
    ids = next(ids for ids in choices if len(set(ids)) == len(sources))
    return dict(zip((source.path for source in sources), ids, strict=True))
