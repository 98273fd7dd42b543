"""The two layouts of an image input: [N, C, H, W], and Keras's [N, H, W, C]."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convchain.ir.dims import Shape, is_static, static, static_volume

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
# The second input of the R-CNN family: the image's height and width, and by how much the photo was enlarged.
IMAGE_INFO = "im_info"


def is_channels_last(shape: Sequence[object]) -> bool:
    return len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4)


def channels_first(shape: Shape) -> Shape:
    """The extents as [N, C, H, W], whichever layout they have."""
    return tuple(shape[axis] for axis in TO_CHANNELS_FIRST) if is_channels_last(shape) else shape


def is_image_info(name: str, shape: Shape) -> bool:
    return name == IMAGE_INFO and is_static(shape) and 3 <= static_volume(shape) == max(static(shape), default=0)


def image_info(shape: Shape, height: int, width: int, down: float = 1, across: float = 1) -> np.ndarray:
    """`down` and `across` are the photo's enlargement."""
    return np.array([height, width, *info_scales(shape, down, across)], "f4").reshape(static(shape))


def info_scales(shape: Shape, down: Any, across: Any, sqrt: Callable[[Any], Any] = np.sqrt) -> list[Any]:
    """What follows the height and width. py-faster-rcnn takes one number for both axes, and PVANet pairs."""
    count = static_volume(shape) - 2
    return [sqrt(down * across)] if count == 1 else ([down, across] * count)[:count]
