"""From a photo to an artifact's inputs, as its metadata says."""

from typing import TYPE_CHECKING

import numpy as np

from convchain.artifact.fitting import own_size
from convchain.artifact.metadata import Metadata
from convchain.errors import ConvchainError
from convchain.ir import Shape
from convchain.ir.dims import substitute
from convchain.ir.images import IMAGE_INFO, TO_CHANNELS_LAST, channels_first, image_info, is_channels_last
from convchain.ir.signature import Arrays, check_sizes, nearest_allowed
from convchain.options import Options, Size
from convchain.runtime.c_engine import CEngine
from convchain.runtime.photos import Fitting, Photo, Placement, fitting_of, prepare, read_photo

if TYPE_CHECKING:
    from convchain.runtime.runner import Engine


def photo_pixels(metadata: Metadata, photo: Photo) -> np.ndarray:
    """The photo's pixels, with their alpha plane if the model takes four channels."""
    return read_photo(photo, alpha=[channels_first(x.shape)[1:2] for x in metadata.photo_inputs.values()] == [(4,)])


def photo_inputs(metadata: Metadata, pixels: np.ndarray, options: Options) -> tuple[Arrays, Placement]:
    """The inputs for a photo, prepared as `metadata` says. Each sample of a fixed batch gets the photo."""
    fitting = photo_fitting(metadata, pixels.shape[1::-1], options.size, options.letterbox)
    return fitted_inputs(metadata, pixels, fitting, None), fitting.placement


def photo_fitting(
    metadata: Metadata, photo_size: tuple[int, ...], size: Size | None, letterbox: bool | None
) -> Fitting:
    if [x.rank for x in metadata.photo_inputs.values()] != [4]:
        raise ConvchainError("The model does not take one image of [N, C, H, W] or [N, H, W, C]. Give it arrays.")
    if metadata.preprocessing is None:
        raise ConvchainError(
            "The model does not say how to prepare a photo. Convert with --mean, --scale and --channel-order."
        )
    (declared,) = metadata.photo_inputs.values()
    shape = _photo_shape(metadata, channels_first(declared.shape), photo_size, size)
    return fitting_of(photo_size, shape, metadata.preprocessing.with_letterbox(letterbox))


def fitted_inputs(metadata: Metadata, pixels: np.ndarray, fitting: Fitting, engine: Engine | None) -> Arrays:
    (name,), (batch, _, height, width) = metadata.photo_inputs, fitting.shape
    sample = fitted_sample(metadata, pixels, fitting, engine)
    arrays = {name: sample if batch == 1 else np.broadcast_to(sample, (batch, *sample.shape[1:]))}
    if len(metadata.inputs) > 1:
        scales = fitting.placement.height * height / pixels.shape[0], fitting.placement.width * width / pixels.shape[1]
        arrays[IMAGE_INFO] = image_info(metadata.inputs[IMAGE_INFO].shape, height, width, *scales)
    return arrays


def fitted_sample(metadata: Metadata, pixels: np.ndarray, fitting: Fitting, engine: Engine | None) -> np.ndarray:
    """A batch of one, in the input's layout and data type."""
    if isinstance(engine, CEngine) and (sample := engine.prepare(pixels, fitting)) is not None:
        return sample
    ((name, declared),) = metadata.photo_inputs.items()
    batch = prepare(pixels, fitting.shape[1:], fitting.how, engine.resize if engine else None)[0][None]
    if is_channels_last(declared.shape):
        batch = batch.transpose(TO_CHANNELS_LAST)
    if np.dtype(declared.dtype).kind != "f":
        batch = batch.round()
        if not np.array_equal(batch, batch.astype(declared.dtype)):
            raise ConvchainError(f"Input {name!r} is {declared.dtype}, which cannot hold this --mean and --scale.")
    return batch.astype(declared.dtype, copy=False)


def _photo_shape(
    metadata: Metadata, declared: Shape, photo_size: tuple[int, ...], size: Size | None
) -> tuple[int, ...]:
    """Where the artifact leaves the size open: the user's, else the model's own, else the photo's."""
    if size == "dynamic":
        raise ConvchainError("--size must be numbers here, such as 608x352.")
    batch, channels, height, width = map(str, declared)
    sizes = {channels: 3, height: photo_size[1], width: photo_size[0], **metadata.default_sizes, batch: 1}
    if own := metadata.preprocessing and own_size(photo_size, metadata.preprocessing):
        sizes |= zip((width, height), map(int, own), strict=True)
    sizes = {str(dim): sizes[str(dim)] for dim in declared if not isinstance(dim, int)}
    if isinstance(size, tuple):
        sizes |= {name: extent for name, extent in zip((width, height), size, strict=True) if name in sizes}
        check_sizes(sizes, metadata.size_rules)
    elif not metadata.size_rules.allow(sizes):
        sizes = nearest_allowed(sizes, metadata.size_rules) or sizes
    shape = tuple(substitute(dim, sizes) for dim in declared)
    if size not in (None, (shape[3], shape[2])):
        raise ConvchainError(f"The model takes only {width}x{height}. Convert with another --size, or dynamic.")
    return shape
