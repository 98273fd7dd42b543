"""All the arithmetic of sliding windows, for any number of spatial axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from convchain.ir.dims import Shape, static
from convchain.ir.graph import ShapeError, TensorType

type Pads = tuple[tuple[int, int], ...]  # (before, after) for each axis
# Limits padding, by the cells of a padded 1x1 map. FCN's unusually wide padding of 100 gives 40,401.
MAX_PADDED_CELLS = 1 << 20


def flat_pads(pads: Pads) -> tuple[int, ...]:
    """As ONNX and TVM list them: those before each axis, and then those after."""
    before, after = zip(*pads, strict=True)
    return before + after


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    def __post_init__(self) -> None:
        if not len(self.kernel) == len(self.strides) == len(self.dilations) == len(self.pads) > 0:
            raise ShapeError(f"{self._sizes_text()}, and padding {list(self.pads)}, must each have one entry per axis.")
        if min(*self.kernel, *self.strides, *self.dilations) < 1:
            raise ShapeError(f"{self._sizes_text()} must be at least 1.")
        if min(min(pair) for pair in self.pads) < 0:
            raise ShapeError(f"a padding of {list(self.pads)} must not be negative.")
        if math.prod(1 + sum(pair) for pair in self.pads) > MAX_PADDED_CELLS:
            raise ShapeError(f"a padding of {list(self.pads)} exceeds the limit of {MAX_PADDED_CELLS:,} cells.")
        # Canonical form: dilation has no effect on a kernel of size 1.
        spacing = tuple(d if k > 1 else 1 for k, d in zip(self.kernel, self.dilations, strict=True))
        object.__setattr__(self, "dilations", spacing)

    def _sizes_text(self) -> str:
        return f"kernel size {list(self.kernel)}, stride {list(self.strides)} and dilation {list(self.dilations)}"

    @classmethod
    def square(cls, size: int, stride: int = 1, pad: int = 0, rank: int = 2) -> Window:
        return cls((size,) * rank, (stride,) * rank, (1,) * rank, ((pad, pad),) * rank)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def spans(self) -> tuple[int, ...]:
        """How many cells the dilated kernel covers on each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def is_padded(self) -> bool:
        return any(any(pair) for pair in self.pads)

    @property
    def unpadded(self) -> Window:
        return replace(self, pads=((0, 0),) * self.rank)

    def spatial_shape(self, x: TensorType) -> Shape:
        if x.rank != self.rank + 2:
            raise ShapeError(f"a {self.rank}-D window needs batch, channels and {self.rank} axes, not {x}.")
        return x.shape[2:]

    def output_size(self, size: Shape) -> Shape:
        """How many whole windows fit on each axis."""
        return tuple(
            (extent + sum(pads) - span) // stride + 1
            for extent, pads, span, stride in zip(size, self.pads, self.spans, self.strides, strict=True)
        )

    def transposed_size(self, size: Shape) -> Shape:
        """The extents that `size` windows cover, less the padding."""
        return tuple(
            (extent - 1) * stride + span - sum(pads)
            for extent, pads, span, stride in zip(size, self.pads, self.spans, self.strides, strict=True)
        )

    def tap_slices(self, count: Shape) -> Iterator[tuple[slice, ...]]:
        """For each kernel position, row-major, the padded cells that it meets in `count` windows."""
        for tap in np.ndindex(self.kernel):
            yield tuple(
                slice(k * d, k * d + (n - 1) * s + 1, s)
                for k, d, n, s in zip(tap, self.dilations, static(count), self.strides, strict=True)
            )

    def tap_views(self, x: np.ndarray, fill: float) -> list[np.ndarray]:
        """For each kernel position, what it sees of `x` in every window."""
        count = self.output_size(x.shape[-self.rank :])
        leading = (slice(None),) * (x.ndim - self.rank)
        if self.is_padded:
            x = np.pad(x, ((0, 0),) * len(leading) + self.pads, constant_values=fill)
        return [x[*leading, *cells] for cells in self.tap_slices(count)]
