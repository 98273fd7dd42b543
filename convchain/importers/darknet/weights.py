"""The weights file: a header, then bare float32 arrays. Every byte must be accounted for."""

import math
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.files import MAX_WEIGHT_BYTES
from convchain.ir import Origin, ShapeError

_VERSION = struct.Struct("<3i")
_TRANSPOSED_ABOVE = 1000


class Weights(Protocol):
    def take(self, role: str, *shape: int) -> np.ndarray:
        """The next array. `role` is kernel, bias, scale, mean or variance."""


@dataclass(frozen=True)
class Header:
    major: int = 0
    minor: int = 2
    revision: int = 0

    @classmethod
    def read(cls, file: BinaryIO, path: Path) -> "Header":
        start = file.read(_VERSION.size)
        if len(start) < _VERSION.size:
            raise ConvchainError(f"{path} has {len(start)} bytes, too few for a header. Download it again.")
        if b"\0" not in start:
            raise ConvchainError(f"{path} does not begin like Darknet weights. Is it a text file, such as the cfg?")
        return cls(*_VERSION.unpack(start))

    @property
    def is_modern(self) -> bool:
        """Whether it has the version that only AlexeyAB and hank write."""
        return self == Header(0, 2, 5)

    @property
    def transposed(self) -> bool:
        """Whether connected layers store [inputs, outputs]."""
        return max(self.major, self.minor) > _TRANSPOSED_ABOVE

    def size(self, dialect: str | None) -> int:
        """In bytes. It ends with the number of images seen, in 32 or 64 bits."""
        is_short = dialect == "pjreddie" and max(self.major, self.minor) >= _TRANSPOSED_ABOVE
        return 16 if is_short or self.major * 10 + self.minor < 2 else 20


@dataclass
class Tally:
    """Counts what a network would read, and hands out placeholders that take no memory."""

    size: int = 0
    ends: list[tuple[int, Origin]] = field(default_factory=list)  # after how many bytes each layer ends

    def take(self, role: str, *shape: int) -> np.ndarray:
        self.size += 4 * math.prod(shape)
        if self.size > MAX_WEIGHT_BYTES:
            raise ShapeError(
                f"with its {shape[0]} filters the network would need {self.size:,} bytes of weights; "
                f"the limit is {MAX_WEIGHT_BYTES:,}."
            )
        return np.broadcast_to(np.float32(1), shape)


@dataclass
class WeightsFile:
    file: BinaryIO
    path: Path

    def take(self, role: str, *shape: int) -> np.ndarray:
        values = np.fromfile(self.file, "<f4", math.prod(shape)).reshape(shape)
        lowest = values.min()
        if not np.isfinite([lowest, values.max()]).all():
            raise ShapeError(
                f"its {role} in {self.path} holds NaN or infinity. Training diverged; use an earlier checkpoint."
            )
        if role == "variance" and lowest < 0:
            raise ShapeError(
                f"a batch-norm variance in {self.path} is {lowest:g}. The file is damaged, or is for another cfg."
            )
        return values


def wrong_length(path: Path, stored: int, tally: Tally, classes: int, per_class: int) -> ConvchainError:
    """Explain why `stored` bytes after the header do not fit. Each class costs `per_class` bytes."""
    surplus = stored - tally.size
    message = f"{path} holds {max(stored, 0):,} bytes of weights, but the cfg needs {tally.size:,}"
    if surplus < 0:
        origin = next((origin for end, origin in tally.ends if end > stored), "the header")
        message += f": the file ends in {origin}."
    else:
        message += f": {surplus:,} are left over."
    if per_class and surplus % per_class == 0 and (fitting := classes + surplus // per_class) > 0:
        message += f" It would fit {fitting} classes, where the cfg has {classes}. Use the cfg that trained it."
    elif surplus < 0:
        message += " The download is incomplete, or the file is a backbone only or is for another cfg."
    else:
        message += " Use the cfg that trained it."
    if surplus > 0:
        message += " If the cfg is meant to be only the first layers, pass --allow-extra-weights."
    return ConvchainError(message)
