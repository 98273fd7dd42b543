"""The keys that Ultralytics keeps in an ONNX file's `metadata_props`. Their values are Python literals."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from convchain.artifact.metadata import DAMAGED_RECORD, Metadata
from convchain.artifact.preprocessing import Preprocessing
from convchain.ir.detection import NmsRule
from convchain.ir.dims import Shape, is_static, substitute
from convchain.options import MAX_DETECTIONS

_SCALE = 1 / 255  # of RGB pixels, from which it subtracts nothing
LETTERBOX = Preprocessing("letterbox", scale=(_SCALE,), letterbox_grey=114.0)
_PREPROCESSING = {
    "classify": Preprocessing("crop", "antialias", scale=(_SCALE,)),
    **dict.fromkeys(("detect", "segment", "pose", "obb"), LETTERBOX),
}
_READ_HEADS = ("packed", "nms", "end2end")
_USUAL_STRIDE = 32


def keys_for(metadata: Metadata) -> dict[str, str]:
    """A model that Ultralytics would feed or read wrongly gets no keys, which would only help it to wrong results."""
    task, shapes = _task(metadata), [x.shape for x in metadata.inputs.values()]
    if not (task and len(shapes) == 1 and _is_image(shapes[0]) and _takes_its_pixels(metadata.preprocessing)):
        return {}
    batch, channels, height, width = (substitute(dim, metadata.default_sizes) for dim in shapes[0])
    classes = metadata.decoding[0].classes if metadata.decoding else metadata.class_count or 0
    keys = {
        "task": task,
        "names": dict(enumerate(metadata.names or map(str, range(classes)))),
        "imgsz": [height, width],
        "stride": _stride(metadata, shapes[0], height, width),
        "batch": batch,
        "channels": channels,
        "end2end": metadata.layout.has_nms,
    }
    return {key: str(value) for key, value in keys.items() if value != {}}


@dataclass(frozen=True)
class Export:
    """What Ultralytics says of a file that it wrote."""

    task: str
    names: tuple[str, ...]
    size: tuple[int, int]  # height and width
    conf: float  # of the NMS in its graph, or 0

    @classmethod
    def of(cls, keys: Mapping[str, str]) -> Export | None:
        """None if the keys are another program's, or RT-DETR's, whose outputs look like a YOLO's but are not."""
        is_detr = "detr" in f"{keys.get('head')} {keys.get('description')}".lower()
        if keys.get("task") not in _PREPROCESSING or is_detr:
            return None
        try:
            names, size, arguments = map(ast.literal_eval, (keys["names"], keys["imgsz"], keys.get("args", "{}")))
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            by_number = {int(number): str(name) for number, name in pairs}
            height, width = map(int, size)
            conf = float(arguments.get("conf") or NmsRule.conf) if arguments.get("nms") else 0.0
            return cls(keys["task"], tuple(by_number[number] for number in range(len(names))), (height, width), conf)
        except (*DAMAGED_RECORD, MemoryError):  # which Python's parser raises on deep nesting
            return None

    def default_sizes(self, shapes: list[Shape]) -> dict[str, int]:
        """For the symbols of a dynamic input's height and width."""
        sides = zip(shapes[0][2:], self.size, strict=True) if len(shapes) == 1 and _is_image(shapes[0]) else ()
        return {str(dim): extent for dim, extent in sides if not isinstance(dim, int) and extent > 0}

    def added_to(self, metadata: Metadata) -> Metadata:
        """The outputs are believed over the keys, which tools that cut a graph copy unchanged."""
        shapes = [x.shape for x in metadata.inputs.values()]
        if len(shapes) != 1 or not _is_image(shapes[0]):
            return metadata
        how, sizes = _PREPROCESSING[self.task], self.default_sizes(shapes)
        metadata = replace(metadata, preprocessing=how, default_sizes={**sizes, **metadata.default_sizes})
        match self.task, [x.shape[1:] for x in metadata.outputs.values()]:
            case "detect", [(rows, 6)]:
                limits = NmsRule(self.conf, iou=1, max_det=rows if isinstance(rows, int) else MAX_DETECTIONS)
                rule = NmsRule(max(NmsRule.conf, limits.conf), limits.iou, min(NmsRule.max_det, limits.max_det))
                return replace(metadata, names=self.names, head="end2end", nms=rule, graph_nms=limits)
            case "detect", [(width, _)] if width == 4 + len(self.names):
                return replace(metadata, names=self.names, head="packed", nms=NmsRule())
            case "classify", [(classes,)] if classes == len(self.names):
                return replace(metadata, names=self.names)
        return metadata


def _task(metadata: Metadata) -> str | None:
    if metadata.head in _READ_HEADS and metadata.nms:
        return "detect"
    is_flat = [x.rank for x in metadata.outputs.values()] == [2]
    return "classify" if is_flat and metadata.names and not (metadata.head or metadata.class_parents) else None


def _is_image(shape: Shape) -> bool:
    return len(shape) == 4 and shape[1] in (1, 3)


def _takes_its_pixels(how: Preprocessing | None) -> bool:
    if not how or how.channel_order != "rgb" or how.mean_image or any(how.mean):
        return False
    return all(math.isclose(scale, _SCALE, rel_tol=1e-3) for scale in how.scale)


def _stride(metadata: Metadata, shape: Shape, height: int, width: int) -> int:
    """Ultralytics rounds the size up to a multiple of this. If any extent is dynamic, it pads a photo no further."""
    whole = math.gcd(height, width)
    if is_static(shape[2:]) and not is_static(shape):
        return whole
    coarsest = round(max((side for head in metadata.decoding for side in head.stride), default=_USUAL_STRIDE))
    if is_static(shape):
        return math.gcd(coarsest, whole)

    def fits(stride: int) -> bool:
        sides = {str(dim): extent + stride for dim, extent in zip(shape[2:], (height, width), strict=True)}
        return metadata.size_rules.allow({**metadata.default_sizes, **sides})

    # The backbone may go below the coarsest head, and then needs a multiple of its own stride.
    return next(filter(fits, range(coarsest, whole, coarsest)), whole)
