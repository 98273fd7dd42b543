"""Photos with the right answers, in one form for every kind of label file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convchain.errors import ConvchainError, some_of

# A true object. `box` is left, top, width and height. One that is `ignored`, such as a crowd, need not be found.
OBJECT = np.dtype([("photo", "i4"), ("class_id", "i4"), ("box", "f8", 4), ("ignored", "?")])


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels:
    source: Path
    photos: Sequence[Path]
    # For each class that occurs, the place where it first does.
    first_uses: Mapping[int, str]
    # What the labels call their classes. Without names, their numbers are the model's.
    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if missing := [photo for photo in self.photos if not os.path.isfile(photo)]:  # noqa: PTH113  (long names raise)
            raise ConvchainError(
                f"{len(missing):,} of the {len(self.photos):,} photos of {self.source} cannot be found: "
                f"{some_of(missing)}. Put them there, or remove them from the set."
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class BoxLabels(Labels):
    """For a detector."""

    objects: np.ndarray  # of OBJECT, in the order of the photos
    # If boxes are in pixels, each photo's width and height as the labels state them, or zeros. Else they are fractions.
    sizes: np.ndarray | None = None
    unlabelled: Sequence[Path] = ()  # photos without a label file, which count as showing nothing


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassLabels(Labels):
    """For a classifier."""

    classes: Sequence[int]  # each photo's
