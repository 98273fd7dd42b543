"""From a photo to a network's input, and from the network's coordinates back to the photo's."""

import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided
from PIL import ExifTags, Image, UnidentifiedImageError

from convchain.artifact.fitting import Axis, fitted_size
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
    """How photos of one size become an input. A CPU module works out the taps itself, so they wait until asked for."""

    photo_size: tuple[int, ...]  # width and height
    shape: tuple[int, ...]  # the input's, which ends in its height and width
    how: Preprocessing

    @cached_property
    def _axes(self) -> list[Axis]:
        """Across and down."""
        room, sampling = self.shape[:-3:-1], self.how.sampling
        new = [*map(int, fitted_size(self.photo_size, room, self.how))]
        old = new if sampling == "antialias" else self.photo_size
        return [Axis(old[n], new[n], room[n], sampling, is_vertical=n == 1) for n in (0, 1)]

    @property
    def antialiased_size(self) -> tuple[int, int] | None:
        """Taps cannot antialias. For that Pillow first resizes the photo to this size, and they only place it."""
        return (self._axes[0].new, self._axes[1].new) if self.how.sampling == "antialias" else None

    @cached_property
    def columns(self) -> Taps:
        return _taps(self._axes[0])

    @cached_property
    def rows(self) -> Taps:
        return _taps(self._axes[1])

    @cached_property
    def placement(self) -> Placement:
        (left, width), (top, height) = (map(float, axis.placement) for axis in self._axes)
        return Placement(left, top, width, height)


fitting_of = lru_cache(maxsize=16)(Fitting)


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


@lru_cache(maxsize=256)  # the photos of a data set have many sizes, but share their widths and heights
def _taps(axis: Axis) -> Taps:
    first, start, count = map(int, axis.shown)
    return Taps(slice(start, start + count), *map(np.stack, axis.taps(first + np.arange(count))))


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
