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

EPSILON = 1e-5  # of batch norm

_VERSION = struct.Struct("<3i")
_TRANSPOSED_ABOVE = 1000
_SHORT_HEADER, _LONG_HEADER = 16, 20
_SMALLEST_NORMAL_FLOAT = 1 << 23  # its bits


class Weights(Protocol):
    def take(self, role: str, *shape: int) -> np.ndarray:
        """The next array. `role` is kernel, bias, scale, mean or variance."""


@dataclass(frozen=True)
class Header:
    major: int = 0
    minor: int = 2
    revision: int = 0
    # The size that the bytes suggest, whatever the version says. Some PyTorch trainers write the wrong version.
    apparent_size: int = field(default=_LONG_HEADER, compare=False)

    @classmethod
    def read(cls, file: BinaryIO, path: Path) -> Header:
        start = file.read(_VERSION.size)
        if len(start) < _VERSION.size:
            raise ConvchainError(f"{path} has {len(start)} bytes, too few for a header. Download it again.")
        if b"\0" not in start:
            raise ConvchainError(f"{path} does not begin like Darknet weights. Is it a text file, such as the cfg?")
        # The fifth word is the high half of a 64-bit image count, which is tiny, or else the first weight.
        fifth_word = file.read(8)[4:]
        is_long = len(fifth_word) == 4 and int.from_bytes(fifth_word, "little") < _SMALLEST_NORMAL_FLOAT
        major, minor, revision = _VERSION.unpack(start)
        return cls(major, minor, revision, _LONG_HEADER if is_long else _SHORT_HEADER)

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
        return _SHORT_HEADER if is_short or self.major * 10 + self.minor < 2 else _LONG_HEADER


@dataclass
class ByteCounter:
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
        if role == "variance" and lowest <= -EPSILON:
            raise ShapeError(
                f"a batch-norm variance in {self.path} is {lowest:g}. The file is damaged, or is for another cfg."
            )
        return values
