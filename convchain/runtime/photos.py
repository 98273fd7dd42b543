"""From a photo to a network's input, and from the network's coordinates back to the photo's."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from convchain.errors import ConvchainError, file_errors
from convchain.metadata import Preprocessing

Photo = str | PathLike | Image.Image | np.ndarray

_LETTERBOX_GREY = 127.5


@dataclass(frozen=True)
class Placement:
    """Where the photo lies on the input, as fractions of the input."""

    left: float
    top: float
    width: float
    height: float

    def onto_photo(self, corners: np.ndarray) -> np.ndarray:
        """Boxes as fractions of the input, to fractions of the photo."""
        origin, size = (np.array(pair * 2, "f4") for pair in ((self.left, self.top), (self.width, self.height)))
        return (corners - origin) / size


def open_photo(photo: Photo) -> Image.Image:
    """The photo upright, in 8-bit RGB. An array must be uint8: [H, W], or [H, W, 3] in RGB order."""
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.ndim < 2 or photo.shape[2:] not in ((), (3,), (4,)) or not photo.size:
            raise ConvchainError(f"A photo must be uint8 of [H, W, 3], not {photo.dtype} of {list(photo.shape)}.")
        return _upright_rgb(Image.fromarray(photo))
    if isinstance(photo, Image.Image):
        return _upright_rgb(photo)
    try:
        with file_errors("read the photo", Path(photo)), Image.open(photo) as image:
            image.load()
            return _upright_rgb(image)
    except (Image.DecompressionBombError, SyntaxError, ValueError) as error:
        raise ConvchainError(f"Cannot read the photo {photo}: {error}") from error


def prepare(image: Image.Image, shape: tuple[int, ...], how: Preprocessing) -> tuple[np.ndarray, Placement]:
    """The input of `shape`, [C, H, W], for `image`."""
    channels, height, width = shape
    if channels not in (1, 3):
        raise ConvchainError(f"The model takes {channels} channels, which no photo has. Give it arrays.")
    pixels = np.asarray(image.convert("L"))[..., None] if channels == 1 else np.asarray(image)
    new_width, new_height = _fitted_size(image.size, (width, height), how.fit)
    top, rows = _visible(new_height, height)
    left, columns = _visible(new_width, width)

    planes = _resample(pixels, 0, new_height, rows, how.sampling).transpose(2, 0, 1)
    planes = _resample(planes[::-1] if how.channel_order == "bgr" else planes, 2, new_width, columns, how.sampling)
    if planes.shape != shape:
        canvas = np.full(shape, _LETTERBOX_GREY, "f4")
        canvas[:, top : top + len(rows), left : left + len(columns)] = planes
        planes = canvas
    planes -= np.array(how.mean, "f4")[:, None, None]
    planes *= np.array(how.scale, "f4")[:, None, None]
    across, down = new_width / width, new_height / height
    return planes, Placement((1 - across) / 2, (1 - down) / 2, across, down)


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _fitted_size(photo: tuple[int, int], target: tuple[int, int], fit: str) -> tuple[int, int]:
    (photo_width, photo_height), (width, height) = photo, target
    if fit == "stretch":
        return target
    is_wider = width * photo_height < height * photo_width
    if is_wider == (fit == "letterbox"):
        return width, max(1, photo_height * width // photo_width)
    return max(1, photo_width * height // photo_height), height


def _visible(extent: int, room: int) -> tuple[int, np.ndarray]:
    """Centre `extent` cells in `room`: where they start, and which of them fit."""
    return max(0, (room - extent) // 2), np.arange(min(extent, room)) + max(0, (extent - room) // 2)


def _resample(values: np.ndarray, axis: int, extent: int, cells: np.ndarray, sampling: str) -> np.ndarray:
    """Those `cells` of `values` resized linearly to `extent` along `axis`, without antialiasing."""
    last = values.shape[axis] - 1
    if sampling == "darknet":
        position = cells.astype("f4") * (np.float32(last) / np.float32(max(extent - 1, 1)))
    else:
        position = ((cells + 0.5) * (last + 1) / extent - 0.5).clip(0, last).astype("f4")
    below = position.astype(int).clip(0, last)
    upper_share = position - below.astype("f4")
    lower_share = 1 - upper_share
    if sampling == "darknet" and axis == 0:  # its last row omits the second term, even where that is most of it
        upper_share[cells == extent - 1] = 0
    along = (-1, *[1] * (values.ndim - axis - 1))
    result = values.take(below, axis) * lower_share.reshape(along)
    result += values.take(np.minimum(below + 1, last), axis) * upper_share.reshape(along)
    return result
