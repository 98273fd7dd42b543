"""The table of heads: how a detector's outputs hold its boxes. Composing, reading and comparing them follow from it.

An output is [N, rows, width], and each row is one box. Its columns, in order, are some of these:

| Column | Width | Holds |
|---|---|---|
| box | 4 | Centre x, centre y, width and height; or with `corners`, left, top, right and bottom |
| scores | classes | A score for each class |
| score, class | 1 each | One score, and the class that it is for |
| image | 1 | The sample that the row belongs to. All samples then share one list, [1, 1, rows, width] |
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from numpy import ndarray

Column = Literal["box", "scores", "score", "class", "image"]

_WIDTHS = {"box": 4, "score": 1, "class": 1, "image": 1}


@dataclass(frozen=True)
class Head:
    outputs: Mapping[str, tuple[Column, ...]]  # empty if they are not decoded to boxes
    corners: bool = False
    in_pixels: bool = False  # of the input; otherwise boxes are in fractions of it
    transposed: bool = False  # [N, width, rows]
    has_nms: bool = False
    filler: float = 0  # in every column of the rows that the NMS leaves unused
    has_background: bool = False  # one of the classes stands for "nothing"
    inclusive: bool = False  # NMS counts the photo's pixel at a box's right and bottom edge as inside it

    def columns(self, output: str) -> tuple[Column, ...]:
        """A head's only output may have any name, as in a model that another program composed."""
        return next(iter(self.outputs.values())) if len(self.outputs) == 1 else self.outputs.get(output, ())

    def width_of(self, column: Column, output: str, row_width: int) -> int:
        return _WIDTHS.get(column) or row_width - sum(_WIDTHS.get(other, 0) for other in self.columns(output))

    def spans(self, output: str, row_width: int) -> dict[Column, slice]:
        """Where each of the output's columns lies in a row."""
        edges = accumulate((self.width_of(column, output, row_width) for column in self.columns(output)), initial=0)
        return dict(zip(self.columns(output), starmap(slice, pairwise(edges)), strict=True))

    def split(self, output: str, y: ndarray) -> dict[Column, ndarray]:
        """A view of [N, rows, width] for each of the output's columns."""
        rows = y[0] if "image" in self.columns(output) else y.swapaxes(1, 2) if self.transposed else y
        return {column: rows[..., span] for column, span in self.spans(output, rows.shape[-1]).items()}


# Those that `--head` chooses from.
DARKNET_HEADS = {
    "raw": Head({}),
    "boxes": Head({"boxes": ("box",), "scores": ("scores",)}),
    "packed": Head({"output": ("box", "scores")}, in_pixels=True, transposed=True),
    "rows": Head({"output": ("box", "score", "class")}, corners=True, in_pixels=True),
    "nms": Head({"detections": ("box", "score", "class")}, corners=True, in_pixels=True, has_nms=True),
}
# Those that come with a model.
_OTHER_HEADS = {
    "ssd": Head(
        {"detection_out": ("image", "class", "score", "box")},
        corners=True,
        has_nms=True,
        filler=-1,
        has_background=True,
    ),
    # Faster R-CNN and R-FCN. The net's own outputs come first, and have a row for each of the `rois`.
    "rcnn": Head(
        {"rois": (), "candidates": ("box", "score", "class")},
        corners=True,
        in_pixels=True,
        has_background=True,
        inclusive=True,
    ),
    # Ultralytics' detectors that need no NMS, such as YOLOv10 and YOLO26, and those that it exported with one.
    "end2end": Head({"output0": ("box", "score", "class")}, corners=True, in_pixels=True, has_nms=True),
}
HEADS = ChainMap(DARKNET_HEADS, _OTHER_HEADS)


def head_named(name: str | None) -> Head:
    """A model without a head gives plain tensors, as the raw head does."""
    return HEADS[name or "raw"]
