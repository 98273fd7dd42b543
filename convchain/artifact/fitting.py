"""The geometry of fitting a photo to an input.

`Runner` computes it in NumPy, and a CPU module in generated code. So each function takes its arithmetic as `xp`:
NumPy itself, or something with the same `asarray`, `where`, `minimum`, `maximum` and `rint`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from convchain.artifact.preprocessing import LONG_SIDE, SHORT_SIDE, Preprocessing

type Number = Any


@dataclass(frozen=True)
class Axis:
    """The photo's `old` cells are resized to `new` ones, which are centred in the input's `room`."""

    old: Number
    new: Number
    room: Number
    sampling: str
    is_vertical: bool
    xp: Any = np

    @property
    def offset(self) -> Number:
        """Where the new cells begin in the input. It is negative if they are cropped."""
        margin = self.xp.asarray(self.room - self.new, "float64") / 2
        return self.xp.asarray(self.xp.rint(margin) if self.sampling == "antialias" else margin, "int64")  # torchvision

    @property
    def shown(self) -> tuple[Number, Number, Number]:
        """The first new cell that the input shows, its place there, and the count of those cells."""
        offset = self.offset
        return self.xp.maximum(0 - offset, 0), self.xp.maximum(offset, 0), self.xp.minimum(self.new, self.room)

    @property
    def placement(self) -> tuple[Number, Number]:
        """Where the photo begins and how long it is, as fractions of the input."""
        new, room, offset = (self.xp.asarray(x, "float64") for x in (self.new, self.room, self.offset))
        # Darknet maps boxes back as if an odd margin were split evenly.
        return (1 - new / room) / 2 if self.sampling == "darknet" else offset / room, new / room

    def taps(self, cell: Number) -> tuple[tuple[Number, Number], tuple[Number, Number]]:
        """The two old cells that a new one blends, and their weights."""
        xp, last = self.xp, self.old - 1
        if self.sampling == "darknet":
            step = xp.asarray(last, "float32") / xp.asarray(xp.maximum(self.new - 1, 1), "float32")
            position = xp.asarray(cell, "float32") * step
        else:
            place, old, new = (xp.asarray(x, "float64") for x in (cell, self.old, self.new))
            position = xp.asarray(xp.minimum(xp.maximum((place + 0.5) * old / new - 0.5, 0), old - 1), "float32")
        below = xp.minimum(xp.asarray(position, "int64"), last)
        beyond = second = position - xp.asarray(below, "float32")
        if self.sampling == "darknet" and self.is_vertical:  # its last row omits that term, even where it is most of it
            second = xp.where(cell < self.new - 1, beyond, xp.asarray(0, "float32"))
        return (below, xp.minimum(below + 1, last)), (1 - beyond, second)


def own_size(photo: tuple[Number, ...], how: Preprocessing, xp: Any = np) -> list[Number] | None:
    """The width and height of the input that the fit chooses for a photo, if it chooses any."""
    if how.fit != "short_side":
        return None
    sides = [xp.asarray(side, "float64") for side in photo]
    scale = xp.minimum(SHORT_SIDE / xp.minimum(*sides), LONG_SIDE / xp.maximum(*sides))
    return [xp.maximum(xp.asarray(xp.rint(side * scale), "int64"), 1) for side in sides]


def fitted_size(photo: tuple[Number, ...], room: tuple[Number, ...], how: Preprocessing, xp: Any = np) -> list[Number]:
    """The width and height that a photo of that width and height is resized to, before any bars or cropping."""
    uncropped = (xp.asarray(side, "float64") / share for side, share in zip(room, how.crop_fraction, strict=True))
    width, height = (xp.asarray(xp.rint(side), "int64") for side in uncropped)
    if how.fit not in ("letterbox", "crop"):
        return [width, height]

    def scaled(side: Number, new: Number, old: Number) -> Number:
        """Darknet and torchvision's crop round down, and the letterboxes built on OpenCV to the nearest."""
        exact = xp.asarray(side * new, "float64") / xp.asarray(old, "float64")
        is_rounded = (how.fit, how.sampling) == ("letterbox", "half_pixel")
        return xp.maximum(xp.asarray(xp.rint(exact) if is_rounded else exact, "int64"), 1)

    photo_width, photo_height = photo
    is_wider = width * photo_height < height * photo_width
    by_width = width, scaled(photo_height, width, photo_width)
    by_height = scaled(photo_width, height, photo_height), height
    if_wider, otherwise = (by_width, by_height) if how.fit == "letterbox" else (by_height, by_width)
    return [xp.where(is_wider, *sides) for sides in zip(if_wider, otherwise, strict=True)]
