"""The inputs that `--calibrate` stands for: some to calibrate on, and others to measure the result."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, cycle, islice
from pathlib import Path

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.datasets.photos import photo_paths
from convchain.errors import ConvchainError, file_errors
from convchain.ir.images import channels_first
from convchain.ir.signature import Arrays, checked_inputs
from convchain.options import Options
from convchain.runtime.photo_inputs import photo_inputs, photo_pixels
from convchain.system.arrays import ARRAY_SUFFIXES, read_arrays
from convchain.system.progress import Progress

FEWEST_PHOTOS, MOST_PHOTOS = 8, 64
_HELD_OUT_ONE_IN = 4
_LEAST_CONTRAST = 24  # of 255, between the darkest and the brightest of a photo's pixels
_OUTLYING_PIXELS = 0.001  # which do not count there, such as a camera's dead ones


@dataclass(frozen=True)
class Photos:
    """Each entry of `calibrating` and `held_out` is a whole batch of the model."""

    source: Path
    calibrating: Sequence[Arrays]
    held_out: Sequence[Arrays]
    counts: tuple[int, int]  # of the photos in each
    left_out: str  # how many were unsuitable, and why


def read_photos(path: Path, metadata: Metadata, progress: Progress) -> Photos:
    """Of a large set, a seeded choice. Blank, repeated and damaged photos are left out."""
    with file_errors("read", path):
        path.stat()
    are_arrays = path.suffix.lower() in ARRAY_SUFFIXES and not path.is_dir()
    usable: dict[bytes, Arrays] = {}
    faults: Counter[str] = Counter()
    for sample in (_arrays if are_arrays else _photos)(path, metadata):
        progress("Reading the photos", len(usable), 0)
        if isinstance(sample, str):
            faults[sample] += 1
        elif usable.setdefault(_digest(sample), sample) is not sample:
            faults["repeated"] += 1
        if len(usable) == MOST_PHOTOS:
            break
    left_out = ", ".join(f"{count} {fault}" for fault, count in faults.items())
    if len(usable) < FEWEST_PHOTOS:
        kind = "samples" if are_arrays else "photos"
        raise ConvchainError(
            f"Calibration needs at least {FEWEST_PHOTOS} different {kind}, and {path} has {len(usable)}"
            f"{f' besides {left_out}' * bool(faults)}. Give 32 or more, like those that the model will see."
        )
    samples, held = list(usable.values()), len(usable) // _HELD_OUT_ONE_IN
    batches = _batches(samples[held:], metadata), _batches(samples[:held], metadata)
    return Photos(path, *batches, (len(samples) - held, held), left_out)


def _photos(path: Path, metadata: Metadata) -> Iterator[Arrays | str]:
    """Each photo's inputs as a batch of one, or what is wrong with it."""
    if [x.rank for x in metadata.photo_inputs.values()] != [4]:
        raise ConvchainError("The model does not take one image. Give --calibrate an .npz with each input's samples.")
    paths = photo_paths(path, split="train")
    for index in _shuffled(len(paths)):
        try:
            pixels = photo_pixels(metadata, paths[index])
        except ConvchainError:
            if len(paths) == 1:
                raise
            yield "unreadable"
            continue
        darkest, brightest = np.quantile(pixels[::2, ::2], [_OUTLYING_PIXELS, 1 - _OUTLYING_PIXELS], axis=(0, 1))
        if (brightest - darkest)[:3].max() < _LEAST_CONTRAST:
            yield "blank or nearly black"
        else:
            yield {name: x[:1] for name, x in photo_inputs(metadata, pixels, Options())[0].items()}


def _arrays(path: Path, metadata: Metadata) -> Iterator[Arrays | str]:
    arrays, types = read_arrays(path, next(iter(metadata.inputs), "")), metadata.inputs
    if len(arrays) == len(types) == 1:  # so its name does not matter
        arrays = dict(zip(types, arrays.values(), strict=True))
    if set(arrays) != set(types) or len({x.shape[:1] or None for x in arrays.values()} - {None}) != 1:
        found = ", ".join(f"{name} {list(x.shape)}" for name, x in arrays.items()) or "nothing"
        raise ConvchainError(
            f"{path} must hold {list(types)}, with equally many samples along their first axes. It has {found}."
        )
    for name, x in arrays.items():
        _check_values(path, name, x, metadata)
    for index in _shuffled(len(next(iter(arrays.values())))):
        # The first axis is the batch's own, or comes before it.
        sample = {name: x[index] if x.ndim > types[name].rank else x[index : index + 1] for name, x in arrays.items()}
        yield sample if any(x.size and x.min() != x.max() for x in sample.values()) else "blank"


def _check_values(path: Path, name: str, x: np.ndarray, metadata: Metadata) -> None:
    if not x.ndim or x.dtype.kind not in "biuf" or not np.isfinite(x).all():
        raise ConvchainError(f"{path}: {name!r} must hold samples of finite numbers along its first axis.")
    how, declared = metadata.preprocessing, metadata.inputs[name]
    if not (how and x.size and len(metadata.inputs) == 1 and declared.rank == 4):
        return
    channels = channels_first(declared.shape)[1]
    ends = how.normalise(np.tile(np.array([0, 255], "f4"), (channels if isinstance(channels, int) else 3, 1, 1)))
    span, expected = float(x.max()) - float(x.min()), float(np.ptp(ends))
    if span and not 1 / 20 < span / expected < 20:
        raise ConvchainError(
            f"{path}: {name!r} runs from {x.min():.4g} to {x.max():.4g}, but photos give this model "
            f"{ends.min():.4g} to {ends.max():.4g}. Prepare the samples in that way, give the photos themselves, "
            "or correct --mean and --scale."
        )


def _batches(samples: Sequence[Arrays], metadata: Metadata) -> list[Arrays]:
    """A fixed batch is filled with different samples, as far as they last."""
    name, first = next(iter(metadata.inputs.items()))
    wanted = first.shape[0] if first.rank and isinstance(first.shape[0], int) else 1
    size = wanted if samples[0][name].shape[:1] == (1,) else 1
    groups = [list(islice(cycle(group), size)) for group in batched(samples, size, strict=False)]
    joined = [
        {key: np.concatenate([x[key] for x in group]) if size > 1 else group[0][key] for key in metadata.inputs}
        for group in groups
    ]
    try:
        return [checked_inputs(batch, metadata.inputs, metadata.size_rules)[0] for batch in joined]
    except ConvchainError as error:
        raise ConvchainError(f"The samples of --calibrate do not fit the model. {error}") from error


def _shuffled(count: int) -> list[int]:
    """Neighbours in a folder are often alike, as the frames of a video are."""
    return np.random.default_rng(0).permutation(count).tolist()


def _digest(sample: Arrays) -> bytes:
    return hashlib.sha256(b"".join(x.tobytes() for x in sample.values())).digest()
