"""The table of options: the keywords of `convchain.load`, from which the command's parameters follow."""

# ruff: noqa: RUF009  (`_option` gives a dataclass field, not a shared default)
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from convchain.artifact.heads import DARKNET_HEADS
from convchain.errors import ConvchainError, did_you_mean

DIALECTS = ("alexeyab", "pjreddie", "hank", "yolor", "ultralytics")
MAX_DETECTIONS = 100_000
DEFAULT_MIN_SNR = 24
MODULE_MIN_SNR = 30  # a module pays less for accuracy, since it can fall back on int16 and on smaller patches

_MEAN_SUFFIXES = (".binaryproto", ".npy")

Dynamic = Literal["dynamic"]
type Size = tuple[int, int] | int | str  # as users give it
StrPath = str | PathLike  # a plain union, for isinstance


@dataclass(frozen=True)
class Values:
    """What an option takes."""

    kind: Any = str  # on the command line
    parse: Callable[[Any], Any] = lambda value: value  # to the one form that `Options` holds
    expected: str = ""  # completes "It must be ...", for when `parse` raises
    metavar: str | None = None
    merge: Callable[[list[str]], Any] | None = None  # the texts of a flag that may be repeated, to one value


@dataclass(frozen=True)
class Option:
    group: str  # its panel in the help
    help: str
    values: Values = Values()
    default: Any = None
    flags: tuple[str, ...] = ()  # by default its name with hyphens
    shapes_graph: bool = False  # so that artifacts record it, and `verify` loads the source with it
    settings: tuple[str, ...] = ()  # the keys of `verification.settings` that it chooses

    def parsed(self, name: str, value: Any) -> Any:
        try:
            return self.default if value is None else self.values.parse(value)
        except (ValueError, TypeError, AttributeError) as error:
            raise ConvchainError(f"{flag(name)} must be {self.values.expected}, not {value!r}.") from error


def _require(condition: bool, value: Any) -> Any:
    if not condition:
        raise ValueError(value)
    return value


def _count(value: Any, most: float = math.inf) -> int:
    number = int(_require(isinstance(value, str | Integral) and not isinstance(value, bool), value))
    return _require(1 <= number <= most, number)


def _extents(value: Any) -> tuple[int, ...]:
    parts = re.split("[xX,]", value) if isinstance(value, str) else [value] if isinstance(value, Real) else value
    return tuple(map(_count, parts))


def _size(value: Any) -> tuple[int, int]:
    extents = _extents(value)
    return _require(len(extents) in (1, 2), (extents[0], extents[-1]) if extents else ())


def _or_dynamic(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, str) and value == "dynamic" else convert(value)


def _fraction(value: Any) -> float:
    return _require(0 <= float(value) <= 1, float(value))


def _decibels(value: Any) -> float:
    return _require(0 <= float(value) <= 100 and not isinstance(value, bool), float(value))


def _numbers(value: Any) -> tuple[float, ...]:
    parts = value.split(",") if isinstance(value, str) else [value] if isinstance(value, Real) else value
    numbers = tuple(map(float, parts))
    return _require(bool(numbers) and all(map(math.isfinite, numbers)), numbers)


def _mean(value: Any) -> tuple[float, ...] | Path:
    is_file = isinstance(value, PathLike) or (isinstance(value, str) and value.lower().endswith(_MEAN_SUFFIXES))
    return Path(value) if is_file else _numbers(value)


def _class_names(value: Any) -> Path | tuple[str, ...]:
    if isinstance(value, StrPath):
        return Path(value)
    is_list = isinstance(value, Sequence) and len(value) > 0 and all(isinstance(name, str) for name in value)
    return tuple(_require(is_list, value))


def _layer_names(value: Any) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
    return tuple(str(name).strip() for name in parts)


def _shapes_by_name(texts: list[str]) -> dict[str, str]:
    shapes = dict(text.rpartition("=")[::2] for text in texts)
    if "" in shapes or len(shapes) < len(texts):
        raise ConvchainError("Give --input-shape once for each input, with its name: data=1x3x224x224.")
    return shapes


def _files_by_layer(texts: list[str]) -> dict[str, str]:
    files = dict(text.partition("=")[::2] for text in texts)
    if not all([*files, *files.values()]) or len(files) < len(texts):
        raise ConvchainError("Give --blob once for each layer, with its name: class8_ab=pts_in_hull.npy.")
    return files


def _blob(value: Any) -> Any:
    import numpy as np

    return Path(value) if isinstance(value, StrPath) else np.asarray(value)


def _one_of(choices: Collection[str]) -> Values:
    expected, metavar = "one of " * (len(choices) > 1) + ", ".join(choices), "|".join(choices)
    return Values(str, lambda value: _require(value.lower() in choices, value.lower()), expected, metavar)


_SWITCH = Values(bool, lambda value: bool(_require(value in (True, False), value)), "True or False")
_FRACTION = Values(float, _fraction, "a number from 0 to 1")


def _option(*described: Any, **more: Any) -> Any:
    """A field of `Options`. The arguments are those of `Option`."""
    option = Option(*described, **more)
    if option.default == {}:  # which instances must not share
        return field(default_factory=dict, metadata={"option": option})
    return field(default=option.default, metadata={"option": option})


@dataclass(frozen=True)
class Options:
    """None means that the user left the choice to the model."""

    weights: Path | None = _option(
        "Arguments", "By default, the file beside the model with its stem.", Values(Path, Path, "a path")
    )
    size: tuple[int, int] | Dynamic | None = _option(
        "Network",
        "608x352 (width first), 608, or dynamic.",
        Values(str, _or_dynamic(_size), "a width and height such as 608x352, one number for both, or dynamic", "WxH"),
        shapes_graph=True,
    )
    batch: int | Dynamic | None = _option(
        "Network",
        "A number, or dynamic.",
        Values(str, _or_dynamic(_count), "a positive whole number or dynamic"),
        shapes_graph=True,
    )
    input_shapes: Mapping[str, tuple[int, ...]] = _option(
        "Network",
        "data=1x3x224x224. Repeat it for other inputs.",
        Values(
            list[str],
            lambda shapes: {name: _extents(shape) for name, shape in shapes.items()},
            "an input's name with its shape, such as data=1x3x224x224",
            "NAME=SHAPE",
            merge=_shapes_by_name,
        ),
        default={},
        flags=("--input-shape",),
        shapes_graph=True,
    )
    outputs: tuple[str, ...] = _option(
        "Network",
        "Cut the network at these layers, such as conv_9,conv_12.",
        Values(list[str], _layer_names, "a list of layer names", "LAYERS", merge=",".join),
        default=(),
        shapes_graph=True,
    )
    blobs: Mapping[str, Any] = _option(
        "Network",
        "A layer's weights that no caffemodel holds. Repeat it for other layers.",
        Values(
            list[str],
            lambda blobs: {name: _blob(value) for name, value in blobs.items()},
            "a layer's name with a file or an array, such as class8_ab=pts_in_hull.npy",
            "LAYER=FILE.npy",
            merge=_files_by_layer,
        ),
        default={},
        flags=("--blob",),
    )
    random_weights: bool = _option(
        "Network", "Use seeded weights instead of a file.", _SWITCH, default=False, shapes_graph=True
    )
    allow_extra_weights: bool = _option(
        "Network", "The cfg is only the first layers.", _SWITCH, default=False, shapes_graph=True
    )
    dialect: str | None = _option(
        "Network", "The Darknet fork or PyTorch trainer.", _one_of(DIALECTS), shapes_graph=True
    )

    head: str | None = _option("Detection", "By default boxes.", _one_of(DARKNET_HEADS), shapes_graph=True)
    conf: float | None = _option(
        "Detection", "Scores must exceed this. By default 0.25.", _FRACTION, shapes_graph=True, settings=("nms.conf",)
    )
    iou: float | None = _option(
        "Detection",
        "NMS removes boxes that overlap more. By default 0.45.",
        _FRACTION,
        shapes_graph=True,
        settings=("nms.iou",),
    )
    max_det: int | None = _option(
        "Detection",
        "The most detections in a photo. By default 300.",
        Values(int, lambda value: _count(value, MAX_DETECTIONS), f"a whole number from 1 to {MAX_DETECTIONS}"),
        shapes_graph=True,
        settings=("nms.max_det",),
    )
    nms: str | None = _option(
        "Detection",
        "Measure overlap as plain IoU, whatever the cfg's nms_kind.",
        _one_of(("iou",)),
        shapes_graph=True,
        settings=("nms.distance_power",),
    )

    names: Path | tuple[str, ...] | None = _option(
        "Photos",
        "A list of class names, a .data file or a label map. By default the .names beside the model.",
        Values(Path, _class_names, "a path, or a list of strings"),
        settings=("names",),
    )
    data: Path | None = _option(
        "Photos",
        "Darknet's .data file. It gives the class names, unless --names does.",
        Values(Path, Path, "a path"),
        settings=("names",),
    )
    mean: tuple[float, ...] | Path | None = _option(
        "Photos",
        "Subtracted from pixels of 0 to 255, such as 104,117,123, or a .binaryproto or .npy.",
        Values(str, _mean, "a number, one for each channel such as 104,117,123, or a .binaryproto or .npy file"),
        settings=("preprocessing", "preprocessing.mean", "preprocessing.mean_image", "preprocessing.crop_fraction"),
    )
    scale: tuple[float, ...] | None = _option(
        "Photos",
        "Multiplies the pixels after that.",
        Values(str, _numbers, "a number, or one for each channel, such as 0.0171,0.0175,0.0174"),
        settings=("preprocessing", "preprocessing.scale"),
    )
    channel_order: str | None = _option(
        "Photos",
        "The order that the model takes.",
        _one_of(("rgb", "bgr")),
        settings=("preprocessing", "preprocessing.channel_order"),
    )
    letterbox: bool | None = _option(
        "Photos", "Keep a photo's proportions, with grey bars.", _SWITCH, settings=("preprocessing.fit",)
    )

    @classmethod
    def parse(cls, **given: Any) -> Options:
        parsed = {}
        for name, value in given.items():
            if name not in OPTIONS:
                raise ConvchainError(f"There is no option {name!r}.{did_you_mean(name, OPTIONS)}")
            if value is not None:
                parsed[name] = OPTIONS[name].parsed(name, value)
        return cls(**parsed)

    def applied_to(self, record: Any, *names: str) -> Any:
        """The dataclass `record`, with those of the named options that the user gave."""
        return replace(record, **{name: value for name in names if (value := getattr(self, name)) is not None})

    def given(self) -> dict[str, Any]:
        """The options that the user chose, as keywords."""
        return {name: value for name, value in vars(self).items() if value != OPTIONS[name].default}

    def shaping(self) -> dict[str, Any]:
        """Of those, the ones that change the graph. JSON can hold them."""
        return {name: value for name, value in self.given().items() if OPTIONS[name].shapes_graph}

    def refuse(self, *names: str, because: str) -> None:
        """For options that the model at hand has no use for."""
        for name in names:
            if name in self.given():
                raise ConvchainError(f"{flag(name)} does not apply: {because}.")


OPTIONS: dict[str, Option] = {item.name: item.metadata["option"] for item in fields(Options)}
PREPROCESSING_OPTIONS = ("letterbox", "mean", "scale", "channel_order")
PHOTO_OPTIONS = ("names", "data", *PREPROCESSING_OPTIONS)  # which may override an artifact's own
NMS_OPTIONS = ("conf", "iou", "max_det")  # which `run` takes too
DETECTION_OPTIONS = (*NMS_OPTIONS, "nms")  # all that apply only where the outputs give detections
EVALUATION_OPTIONS = ("size", "dialect", "conf", "iou", "names", *PREPROCESSING_OPTIONS)
# Those of `Model.save` for a precision that is calibrated.
CALIBRATION_OPTIONS = {
    "calibrate": Option(
        "Output", "For int8: photos in a folder, a list or a .data file, or an .npz.", Values(Path, Path, "a path")
    ),
    "min_snr": Option(
        "Output",
        "For int8: the signal-to-noise ratio to keep. More leaves fewer layers in int8. "
        f"By default {DEFAULT_MIN_SNR} in ONNX and {MODULE_MIN_SNR} in a module.",
        Values(float, _decibels, "a number of dB from 0 to 100", "DB"),
        default=DEFAULT_MIN_SNR,
    ),
    "symmetric": Option(
        "Output", "For int8 ONNX: scales that TensorRT takes. By default unless that costs much.", _SWITCH
    ),
}


def flag(name: str) -> str:
    flags = OPTIONS[name].flags if name in OPTIONS else ()
    return flags[-1] if flags else "--" + name.replace("_", "-")


def checked_choice(option: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ConvchainError(
            f"{flag(option)} must be one of {', '.join(choices)}, not {value!r}.{did_you_mean(str(value), choices)}"
        )
    return value
