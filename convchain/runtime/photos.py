"""From a photo to a network's input, and from the network's coordinates back to the photo's."""

import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided
from PIL import ExifTags, Image, UnidentifiedImageError

from convchain.artifact.preprocessing import Preprocessing
from convchain.errors import ConvchainError, file_errors
from convchain.options import StrPath

type Photo = StrPath | Image.Image | np.ndarray

# Named, because Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
PHOTO_SUFFIXES = (*_JPEG_SUFFIXES, ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pnm", ".tif", ".tiff", ".webp")

# What Pillow's parsers raise on a damaged file, besides OSError.
_DAMAGE = (Image.DecompressionBombError, EOFError, LookupError, SyntaxError, TypeError, ValueError, struct.error)

# Pillow decodes an image when it is first used, which two threads must not do to one image at once.
_IMAGE_LOCKS = [threading.Lock() for _ in range(61)]

# What sets a photo upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Rows are resized in bands of about this many values. Temporaries then stay in the cache, which is 5 times faster.
_BAND_VALUES = 60_000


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


@dataclass(frozen=True)
class Taps:
    """Linear resizing along one axis, without antialiasing: each cell in `place` blends two of the photo's."""

    place: slice
    sources: np.ndarray  # [2, cells]
    weights: np.ndarray  # [2, cells]


@dataclass(frozen=True, eq=False)
class Fitting:
    """How photos of one size become an input."""

    shape: tuple[int, ...]  # the input's, with channels first
    how: Preprocessing
    rows: Taps
    columns: Taps
    placement: Placement
    # Taps cannot antialias. For that Pillow first resizes the photo to this size, and they only place it.
    antialiased_size: tuple[int, int] | None = None


# Takes a photo's lines of bytes, the bytes from one pixel to the next, and the taps of the rows and of the columns.
# It fills planes of [C, H, W].
type Resize = Callable[[np.ndarray, int, Taps, Taps, np.ndarray], None]


def read_photo(photo: Photo, alpha: bool = False) -> np.ndarray:
    """The photo upright, as uint8 of [H, W, 3] in RGB order. An array may also be grey, RGBA or uint16.

    With `alpha` it must have a fourth plane, which is kept.
    """
    name = photo if isinstance(photo, StrPath) else "this photo"
    if isinstance(photo, Image.Image):
        with _IMAGE_LOCKS[id(photo) % len(_IMAGE_LOCKS)], _refusing_damage("that was given"):
            photo = _upright(photo, name)
    elif not isinstance(photo, np.ndarray):
        with opened_photo(photo) as image:
            photo = _upright(image, name)
    if photo.dtype == np.uint16:
        photo = (photo >> 8).astype(np.uint8)
    if photo.dtype != np.uint8 or photo.ndim < 2 or photo.shape[2:] not in ((), (1,), (3,), (4,)) or not photo.size:
        raise ConvchainError(f"A photo must be uint8 of [H, W, 3], not {photo.dtype} of {list(photo.shape)}.")
    if alpha:
        if photo.shape[2:] != (4,):
            raise ConvchainError(f"The model takes 4 channels, and {name} has no alpha plane. Give it RGBA photos.")
        return photo
    return np.broadcast_to(np.atleast_3d(photo)[..., :3], (*photo.shape[:2], 3))


@contextmanager
def opened_photo(path: StrPath) -> Iterator[Image.Image]:
    """The file with only its header read. A fault in it, now or in the block, becomes a refusal."""
    if not isinstance(path, StrPath):
        raise ConvchainError(f"A photo is a path, a Pillow image or an array, not {type(path).__name__}.")
    with _refusing_damage(path), Image.open(Path(path), formats=_FORMATS) as image:
        yield image


@contextmanager
def _refusing_damage(name: StrPath) -> Iterator[None]:
    with file_errors("read the photo", Path(name)):
        try:
            yield
        except UnidentifiedImageError as error:
            raise ConvchainError(f"{name} is not a photo in any of these formats: {', '.join(_FORMATS)}.") from error
        except _DAMAGE as error:
            raise ConvchainError(f"Cannot read the photo {name}: {error}") from error


@lru_cache(maxsize=16)
def fitting_of(photo_size: tuple[int, ...], shape: tuple[int, ...], how: Preprocessing) -> Fitting:
    """For a photo of that width and height, and an input whose `shape` ends in its height and width."""
    height, width = shape[-2:]
    uncropped = round(width / how.crop_fraction[0]), round(height / how.crop_fraction[1])
    new_width, new_height = _fitted_size(photo_size, uncropped, how)
    antialiased_size = (new_width, new_height) if how.sampling == "antialias" else None
    old_width, old_height = antialiased_size or photo_size
    rows = _taps(old_height, new_height, height, how.sampling, are_rows=True)
    columns = _taps(old_width, new_width, width, how.sampling, are_rows=False)
    across, down = new_width / width, new_height / height
    if how.sampling == "darknet":  # it maps boxes back as if an odd margin were split evenly
        left, top = (1 - across) / 2, (1 - down) / 2
    else:
        left, top = _start(new_width, width, how.sampling) / width, _start(new_height, height, how.sampling) / height
    return Fitting(shape, how, rows, columns, Placement(left, top, across, down), antialiased_size)


def prepare(
    pixels: np.ndarray, shape: tuple[int, ...], how: Preprocessing, resize: Resize | None = None
) -> tuple[np.ndarray, Placement]:
    """The input of `shape`, [C, H, W], for what `read_photo` gave. A compiled module brings a faster `resize`."""
    channels = shape[0]
    if channels not in (1, pixels.shape[2]):
        raise ConvchainError(f"The model takes {channels} channels, which no photo has. Give it arrays.")
    fitting = fitting_of(pixels.shape[1::-1], shape, how)
    if fitting.antialiased_size:
        pixels = _antialiased(pixels, fitting.antialiased_size)
    colours, alpha = min(channels, 3), pixels[..., 3:]
    pixels = pixels[..., :3]
    reverse, is_grey = how.channel_order == "bgr", pixels.strides[2] == 0
    if channels == 1 and not is_grey:
        pixels = np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    elif pixels.strides[2] < 0:  # OpenCV's frame[..., ::-1], which would be slow to copy
        pixels, reverse = pixels[..., ::-1], not reverse
    rows, columns = fitting.rows, fitting.columns

    planes = np.empty(shape, "f4")
    covered = planes[:colours][:: -1 if reverse else 1, rows.place, columns.place]
    if covered.shape[1:] != planes.shape[1:]:
        planes.fill(how.letterbox_grey)
    distinct, resize = 1 if is_grey else colours, resize or _resize
    resize(*lines_of(pixels[..., :distinct]), rows, columns, covered[:distinct])
    covered[distinct:] = covered[0]
    if channels == 4:
        resize(*lines_of(alpha), rows, columns, planes[3:, rows.place, columns.place])
    return how.normalise(planes), fitting.placement


def _upright(image: Image.Image, name: StrPath) -> np.ndarray:
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):  # those two stop at 16 bits
        raise ConvchainError(
            f"Cannot read {name}: it holds 32-bit values of no known range. Save it with 8 or 16 bits."
        )
    image.load()
    # Pillow's `exif_transpose` also writes the record anew, and so fails on a flaw in any other tag.
    if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def _antialiased(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Plane by plane, since Pillow would weigh colours by their alpha."""
    planes = map(Image.fromarray, pixels.transpose(2, 0, 1))
    return np.dstack([np.asarray(plane.resize(size, Image.Resampling.BILINEAR)) for plane in planes])


def _fitted_size(photo: tuple[int, ...], target: tuple[int, int], how: Preprocessing) -> tuple[int, int]:
    (photo_width, photo_height), (width, height) = photo, target
    if how.fit in ("stretch", "short_side"):
        return target
    is_wider = width * photo_height < height * photo_width
    # Darknet and torchvision's crop round down, and the letterboxes built on OpenCV to the nearest.
    whole = round if (how.fit, how.sampling) == ("letterbox", "half_pixel") else int
    if is_wider == (how.fit == "letterbox"):
        return width, max(1, whole(photo_height * width / photo_width))
    return max(1, whole(photo_width * height / photo_height)), height


def _start(new: int, room: int, sampling: str) -> int:
    """Where `new` cells begin when they are centred in `room`. It is negative if they are cropped."""
    margin = (room - new) / 2
    return round(margin) if sampling == "antialias" else int(margin)  # the first is torchvision's


@lru_cache(maxsize=256)  # the photos of a data set have many sizes, but share their widths and heights
def _taps(old: int, new: int, room: int, sampling: str, are_rows: bool) -> Taps:
    """For `old` cells resized to `new`, and centred in `room`."""
    offset = _start(new, room, sampling)
    cells, start = np.arange(min(new, room)) + max(0, -offset), max(0, offset)
    if sampling == "darknet":
        position = cells.astype("f4") * (np.float32(old - 1) / np.float32(max(new - 1, 1)))
    else:
        position = ((cells + 0.5) * old / new - 0.5).clip(0, old - 1).astype("f4")
    below = position.astype(np.int64).clip(0, old - 1)
    beyond = position - below.astype("f4")
    weights = np.stack([1 - beyond, beyond])
    if sampling == "darknet" and are_rows:  # its last row omits the second term, even where that is most of it
        weights[1, cells == new - 1] = 0
    return Taps(slice(start, start + len(cells)), np.stack([below, np.minimum(below + 1, old - 1)]), weights)


def lines_of(pixels: np.ndarray) -> tuple[np.ndarray, int]:
    """Its rows as bytes, and the step between pixels. A crop, or colours without their alpha, needs no copy."""
    (height, width, channels), (pitch, step, channel_step) = pixels.shape, pixels.strides
    if not channels <= step <= 4 or (channels > 1 and channel_step != 1):
        return pixels.copy().reshape(height, -1), channels
    return as_strided(pixels, (height, (width - 1) * step + channels), (pitch, 1)), step


def _resize(lines: np.ndarray, step: int, rows: Taps, columns: Taps, planes: np.ndarray) -> None:
    """Gathering the columns also separates the channels into planes."""
    picks = columns.sources[:, None] * step + np.arange(len(planes))[:, None]
    weights = np.broadcast_to(columns.weights[:, None], picks.shape).copy()
    row_weights = rows.weights.T[:, None].copy()
    band_height = max(1, _BAND_VALUES // lines.shape[1])
    for start in range(0, planes.shape[1], band_height):
        band = slice(start, start + band_height)
        mixed = row_weights[band] @ lines[rows.sources.T[band]].astype("f4")
        picked = mixed[:, 0].take(picks, axis=1, mode="wrap")  # the mode that checks bounds most cheaply
        picked *= weights
        np.add(picked[:, 0], picked[:, 1], out=planes[:, band].transpose(1, 0, 2))
