"""Draws results on a photo."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from convchain.runtime.results import Detection, Prediction

_GOLDEN_RATIO = 0.618034  # stepping hues by it keeps neighbouring classes apart


def annotated(pixels: np.ndarray, results: Sequence[Prediction]) -> Image.Image:
    """A copy of the photo with a labelled box for each detection, or a list of the predictions."""
    picture = Image.fromarray(pixels)
    canvas = ImageDraw.Draw(picture)
    stroke = max(2, min(picture.size) // 250)
    font = ImageFont.load_default(size=7 * stroke)
    line_height = 9 * stroke
    for rank, result in reversed(list(enumerate(results))):
        red, green, blue = (
            round(255 * part) for part in colorsys.hsv_to_rgb(result.class_id * _GOLDEN_RATIO % 1, 1, 0.55)
        )
        text = f" {result.label} {result.score:.2f} "
        width = canvas.textlength(text, font)
        x, y = 0.0, float(rank * line_height)
        if isinstance(result, Detection):
            (x, right), (top, bottom) = (
                sorted(min(extent - 1, max(0, edge)) for edge in result.box[axis::2])
                for axis, extent in enumerate(picture.size)
            )
            canvas.rectangle((x, top, right, bottom), outline=(red, green, blue), width=stroke)
            x, y = max(0, min(x, picture.width - width)), max(0, top - line_height)
        canvas.rectangle((x, y, x + width, y + line_height), fill=(red, green, blue))
        canvas.text((x, y), text, fill="white", font=font)
    return picture
