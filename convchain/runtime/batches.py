"""Many photos: what each one gave, and how they share a batch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.errors import ConvchainError
from convchain.ir.signature import Arrays
from convchain.runtime.photos import Photo
from convchain.runtime.results import Prediction


@dataclass(frozen=True, eq=False)
class PhotoResult[Found: Prediction]:
    """What one of many photos gave. If it could not be read, `error` says why, and `found` raises that."""

    photo: Photo  # as it was given
    size: tuple[int, int] = (0, 0)  # width and height, upright
    unlisted: Iterable[Found] = field(default=(), repr=False)  # what `found` is made from, when it is first read
    pixels: np.ndarray | None = field(default=None, repr=False)  # with `keep_pixels`
    error: ConvchainError | None = None

    @cached_property
    def found(self) -> list[Found]:
        """Best first. A damaged photo must not pass for an empty one."""
        if self.error:
            raise self.error
        return list(self.unlisted)


def photos_in_a_batch(metadata: Metadata) -> int:
    """The artifact's fixed batch, if its outputs keep the samples apart. Otherwise 1."""
    match [x.shape for x in metadata.inputs.values()]:
        case [(int(batch), _, _, _)]:
            by_sample = (y.shape[:1] == (batch,) or _numbers_samples(metadata, n) for n, y in metadata.outputs.items())
            return batch if all(by_sample) else 1
    return 1


def sample_of(outputs: Arrays, metadata: Metadata, index: int) -> Arrays:
    """The outputs with that sample as their first."""
    sample = {}
    for name, y in outputs.items():
        if _numbers_samples(metadata, name):
            sample[name] = y.copy()
            metadata.layout.split(name, sample[name])["image"] -= index
        else:
            sample[name] = y[index : index + 1]
    return sample


def _numbers_samples(metadata: Metadata, output: str) -> bool:
    """An SSD lists all samples' rows together, each with the number of its sample."""
    return "image" in metadata.layout.columns(output)
