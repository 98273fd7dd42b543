"""The two layouts of an image input: [N, C, H, W], and Keras's [N, H, W, C]."""

from collections.abc import Sequence

from convchain.ir.dims import Shape

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def is_channels_last(shape: Sequence[object]) -> bool:
    return len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4)


def channels_first(shape: Shape) -> Shape:
    """The extents as [N, C, H, W], whichever layout they have."""
    return tuple(shape[axis] for axis in TO_CHANNELS_FIRST) if is_channels_last(shape) else shape
