"""How the raw values of a YOLO head become boxes. It is part of an artifact's metadata: see docs/artifacts.md."""

from dataclasses import dataclass, replace
from typing import Any, Literal

ClassActivation = Literal["sigmoid", "linear", "softmax", "softmax_with_background", "tree"]


@dataclass(frozen=True)
class Decoding:
    """For tool chains that take `--head raw` and decode the boxes themselves."""

    rule: Literal["yolo", "yolor", "gaussian_yolo", "region", "detection"]
    classes: int
    stride: tuple[float, ...]  # input pixels to a cell, across and down; empty if the input is flat
    anchors: tuple[tuple[float, ...], ...]  # the width and height of each in input pixels
    class_activation: ClassActivation = "sigmoid"
    min_objectness: float = 0  # a box with less has no scores

    # As the cfg's keys of these names.
    scale_x_y: float = 1
    new_coords: bool = False
    yolo_point: str = "center"
    sqrt: bool = False

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Decoding:
        stored = cls(**record)
        return replace(stored, stride=tuple(stored.stride), anchors=tuple(map(tuple, stored.anchors)))
