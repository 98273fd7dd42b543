"""Draws results on a photo."""

import colorsys
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from PIL.ImageFont import FreeTypeFont

from convchain.runtime.fonts import font_for, read_font
from convchain.runtime.results import Detection, Prediction

_GOLDEN_RATIO = 0.618034  # stepping hues by it keeps neighbouring classes apart
_CAPTIONS_KEPT = 512  # setting one takes a tenth of the time of a small network
# In widths of a box's outline.
_FONT_SIZE, _BASELINE, _LINE_HEIGHT = 7, 7, 9


class Annotator:
    """Several threads may use it at once. A label that no font can show is drawn as its class's number."""

    def __init__(self, font: Path | None = None) -> None:
        self._preferred = read_font(font) if font else None
        self._fonts: dict[str, FreeTypeFont | None] = {}  # by label
        self._caption = lru_cache(_CAPTIONS_KEPT)(self._new_caption)

    @property
    def labels_without_font(self) -> list[str]:
        """Of those that were drawn so far."""
        return sorted(label for label, font in self._fonts.items() if font is None)

    def annotated(self, pixels: np.ndarray, results: Sequence[Prediction]) -> Image.Image:
        """A copy of the photo with a labelled box for each detection, or a list of the predictions."""
        picture = Image.fromarray(pixels)
        canvas = ImageDraw.Draw(picture)
        stroke = max(2, min(picture.size) // 250)
        for rank, result in reversed(list(enumerate(results))):
            caption = self._caption(result.label, result.class_id, f"{result.score:.2f}", stroke)
            x, y = 0.0, float(rank * caption.height)
            if isinstance(result, Detection):
                (x, right), (top, bottom) = (
                    sorted(min(extent - 1, max(0, edge)) for edge in result.box[axis::2])
                    for axis, extent in enumerate(picture.size)
                )
                canvas.rectangle((x, top, right, bottom), outline=_colour(result.class_id), width=stroke)
                x, y = max(0, min(x, picture.width - caption.width)), max(0, top - caption.height)
            picture.paste(caption, (int(x), int(y)))
        return picture

    def _new_caption(self, label: str, class_id: int, score: str, stroke: int) -> Image.Image:
        if not (font := self._font(label)):
            return self._new_caption(str(class_id), class_id, score, stroke)
        text, font = f" {' '.join(label.split())} {score} ", font.font_variant(size=_FONT_SIZE * stroke)
        caption = Image.new("RGB", (math.ceil(font.getlength(text)), _LINE_HEIGHT * stroke), _colour(class_id))
        ImageDraw.Draw(caption).text((0, _BASELINE * stroke), text, fill="white", font=font, anchor="ls")
        return caption

    def _font(self, label: str) -> FreeTypeFont | None:
        if label not in self._fonts:
            self._fonts[label] = font_for(f"{label} 0.123456789", self._preferred)
        return self._fonts[label]


def _colour(class_id: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * _GOLDEN_RATIO % 1, 1, 0.55))
