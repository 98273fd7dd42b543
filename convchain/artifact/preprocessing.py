"""How a photo becomes a network's input. It is part of an artifact's metadata."""

import base64
import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

MID_GREY = 127.5
# For the fit `short_side`, as in py-faster-rcnn: the pixels of a photo's shorter side, and the most for the other.
SHORT_SIDE, LONG_SIDE = 600, 1000


@dataclass(frozen=True)
class MeanImage:
    """A mean for each pixel, as Caffe's `mean_file` holds it. Unlike an array, it compares by value."""

    shape: tuple[int, ...]  # [C, H, W]
    float32: bytes = field(repr=False)  # little-endian

    @classmethod
    def of(cls, array: np.ndarray) -> MeanImage:
        return cls(array.shape, array.astype("<f4").tobytes())

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.float32, "<f4").reshape(self.shape)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.float32).hexdigest()[:12]

    def at_size(self, height: int, width: int) -> np.ndarray:
        """At another size than its own, each channel's average stands in, as in Caffe's classification example."""
        return self.array if self.shape[1:] == (height, width) else self.array.mean(axis=(1, 2), keepdims=True)


@dataclass(frozen=True)
class Preprocessing:
    """A photo is fitted to the input's size, and then becomes `(pixel - mean) * scale` on values to 255.

    `mean` and `scale` hold one value, or one for each channel in the model's channel order.
    """

    # `short_side` stretches too, but where the input's size is open, it follows the photo's proportions.
    fit: Literal["stretch", "letterbox", "crop", "short_side"] = "stretch"
    sampling: Literal["darknet", "half_pixel", "antialias"] = "half_pixel"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    mean_image: MeanImage | None = None  # in place of `mean`
    # The shares of the fitted photo's width and height that the input shows: 227/256 for AlexNet.
    crop_fraction: tuple[float, float] = (1.0, 1.0)
    letterbox_grey: float = MID_GREY

    def with_letterbox(self, letterbox: bool | None) -> Preprocessing:
        if letterbox:
            return replace(self, fit="letterbox", crop_fraction=(1.0, 1.0))
        return self if letterbox is None or self.fit == "short_side" else replace(self, fit="stretch")

    def with_mean_image(self, mean: np.ndarray, height: int, width: int) -> Preprocessing:
        """As Caffe's data layer: photos have the size of `mean`, and the centre of both is cut to the given size."""
        _, full_height, full_width = mean.shape
        top, left = (full_height - height) // 2, (full_width - width) // 2
        centre = MeanImage.of(mean[:, top : top + height, left : left + width])
        fractions = width / full_width, height / full_height
        return replace(self, fit="stretch", mean=(0.0,), mean_image=centre, crop_fraction=fractions)

    def normalise(self, planes: np.ndarray) -> np.ndarray:
        """Turns pixels of [..., C, H, W] into the input, in place."""
        if self.mean_image:
            planes -= self.mean_image.at_size(*planes.shape[-2:])
        elif any(self.mean):
            planes -= np.array(self.mean, "f4")[:, None, None]
        planes *= np.array(self.scale, "f4")[:, None, None]
        return planes

    def describe(self) -> str:
        def numbers(values: tuple[float, ...]) -> str:
            return ", ".join(f"{value:.6g}" for value in values)

        fit = self.fit + {"darknet": " as Darknet resizes", "antialias": " with antialiasing"}.get(self.sampling, "")
        if self.fit == "letterbox" and self.letterbox_grey != MID_GREY:
            fit += f" between bars of {self.letterbox_grey:g}"
        if self.fit == "short_side":
            fit = f"stretch, or at a dynamic size scale to a short side of {SHORT_SIDE} within {LONG_SIDE}"
        if self.crop_fraction != (1, 1):
            fit += ", then the central {:.6g} x {:.6g}".format(*self.crop_fraction)
        mean = f"the mean image {self.mean_image.digest}" if self.mean_image else numbers(self.mean)
        return f"{fit}, {self.channel_order.upper()}, minus {mean}, times {numbers(self.scale)}"

    def to_record(self) -> dict[str, Any]:
        image = self.mean_image
        stored = image and {"shape": image.shape, "float32": base64.b64encode(image.float32).decode()}
        return {**vars(self), "mean_image": stored}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Preprocessing:
        values: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in record.items()}
        if stored := values["mean_image"]:
            channels, height, width = stored["shape"]
            pixels = np.frombuffer(base64.b64decode(stored["float32"]), "<f4")
            values["mean_image"] = MeanImage.of(pixels.reshape(channels, height, width))
        return cls(**values)
