"""Which of a model's classes each class of the labels is."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from convchain.artifact.metadata import Metadata
from convchain.datasets.labels import ClassLabels, Labels
from convchain.datasets.photos import data_file_at
from convchain.errors import ConvchainError, some_of


@dataclass(frozen=True)
class Pair:
    in_labels: int
    in_model: int
    name: str


def pair_classes(labels: Labels, metadata: Metadata, model: str) -> list[Pair]:
    """In order if nothing speaks against that, or else by name if the model has all the names that occur."""
    class_ids = range(metadata.layout.has_background, _class_count(metadata, labels, model))
    own = {class_id: name for class_id, name in enumerate(metadata.names) if class_id in class_ids}
    if not labels.names:
        _check_range(labels, len(class_ids), model)
        return _in_order(class_ids, [own.get(class_id, str(class_id)) for class_id in class_ids])

    _check_range(labels, len(labels.names), str(labels.source))
    by_name, are_folders = _by_name(labels.names, own), isinstance(labels, ClassLabels)
    # Spellings may differ, as `motorbike` and `motorcycle` do. Folders have no order: frameworks disagree on one.
    agree = len(labels.names) == len(class_ids) and all(class_ids[p.in_labels] == p.in_model for p in by_name)
    if agree and not are_folders:
        return _in_order(class_ids, labels.names)
    unknown = sorted(labels.first_uses.keys() - {pair.in_labels for pair in by_name})
    if not unknown:
        return by_name
    if are_folders and all(name.isdecimal() and int(name) in class_ids for name in labels.names):
        return [Pair(index, int(name), own.get(int(name), name)) for index, name in enumerate(labels.names)]
    raise ConvchainError(
        f"The {len(labels.names)} classes of {labels.source} cannot be paired with the {len(class_ids)} of "
        f"{model}, which has no single class named {some_of([labels.names[index] for index in unknown])}. "
        "If these labels are for this model, give --names its classes, in its order and spelt as in the labels."
    )


def _class_count(metadata: Metadata, labels: Labels, model: str) -> int:
    """A `.data` file's names are those that the model was trained with."""
    if metadata.known_class_count:
        return metadata.known_class_count
    if labels.names and data_file_at(labels.source) and not metadata.layout.has_background:
        return len(labels.names)
    raise ConvchainError(f"{model} does not say how many classes it has. Give their names with --names.")


def _keys(names: Iterable[str]) -> list[str]:
    return [re.sub(r"[\s_]+", " ", name).strip().casefold() for name in names]


def _in_order(class_ids: range, names: Sequence[str]) -> list[Pair]:
    return list(map(Pair, range(len(names)), class_ids, names, strict=True))


def _by_name(names: Sequence[str], own: Mapping[int, str]) -> list[Pair]:
    """A name that either side repeats identifies nothing."""
    keys, own_keys = _keys(names), _keys(own.values())
    counts, own_counts = Counter(keys), Counter(own_keys)
    class_ids = dict(zip(own_keys, own, strict=True))
    return [
        Pair(index, class_ids[key], names[index])
        for index, key in enumerate(keys)
        if counts[key] == own_counts[key] == 1
    ]


def _check_range(labels: Labels, count: int, owner: str) -> None:
    for class_id, place in labels.first_uses.items():
        if class_id >= count:
            raise ConvchainError(
                f"{place}: class {class_id} is out of range, since {owner} has {count} classes, numbered from 0. "
                "Correct the line, or give the labels that belong to this model."
            )
