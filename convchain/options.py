"""The keywords of `convchain.load`, checked and brought to one form."""

from __future__ import annotations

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

DIALECTS = ("alexeyab", "pjreddie", "hank")
# The files of each output format. The first is the one that the user names.
SUFFIXES = {
    "onnx": (".onnx", ".onnx.data"),
    "caffe": (".prototxt", ".caffemodel"),
    "tvm": (".so",),
    "relay": (".relay", ".params.npz"),
}
MAX_DETECTIONS = 100_000

_MEAN_SUFFIXES = (".binaryproto", ".npy")
_SHAPING = (
    *("random_weights", "allow_extra_weights", "dialect", "outputs"),
    *("head", "conf", "iou", "max_det", "size", "batch", "input_shapes"),
)

Dynamic = Literal["dynamic"]
Size = tuple[int, int] | int | str  # as users give it
StrPath = str | PathLike


@dataclass(frozen=True)
class Options:
    """None means that the user left the choice to the model."""

    weights: Path | None = None
    random_weights: bool = False
    allow_extra_weights: bool = False
    head: str | None = None
    conf: float | None = None
    iou: float | None = None
    max_det: int | None = None
    size: tuple[int, int] | Dynamic | None = None  # width, height
    batch: int | Dynamic | None = None
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    mean: tuple[float, ...] | Path | None = None
    scale: tuple[float, ...] | None = None
    channel_order: str | None = None
    letterbox: bool | None = None
    dialect: str | None = None
    names: Path | tuple[str, ...] | None = None

    @classmethod
    def parse(cls, **given: Any) -> Options:
        known = [item.name for item in fields(cls)]
        parsed = {}
        for name, value in given.items():
            if name not in known:
                raise ConvchainError(f"There is no option {name!r}.{did_you_mean(name, known)}")
            convert, expected = _PARSERS[name]
            try:
                if value is not None:
                    parsed[name] = convert(value)
            except (ValueError, TypeError, AttributeError) as error:
                raise ConvchainError(f"{flag(name)} must be {expected}, not {value!r}.") from error
        return cls(**parsed)

    def applied_to(self, record: Any, *names: str) -> Any:
        """The dataclass `record`, with those of the named options that the user gave."""
        return replace(record, **{name: value for name in names if (value := getattr(self, name)) is not None})

    def given(self) -> dict[str, Any]:
        """The options that the user chose, as keywords."""
        return {name: value for name, value in vars(self).items() if value != getattr(Options(), name)}

    def shaping(self) -> dict[str, Any]:
        """Of those, the ones that change the graph. JSON can hold them."""
        return {name: value for name, value in self.given().items() if name in _SHAPING}

    def refuse(self, *names: str, because: str) -> None:
        """For options that the model at hand has no use for."""
        for name in names:
            if name in self.given():
                raise ConvchainError(f"{flag(name)} does not apply: {because}.")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-").replace("input-shapes", "input-shape")


def checked_choice(option: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ConvchainError(
            f"{flag(option)} must be one of {', '.join(choices)}, not {value!r}.{did_you_mean(str(value), choices)}"
        )
    return value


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


def _choice(choices: Collection[str]) -> tuple[Callable[[Any], Any], str]:
    return lambda value: _require(value.lower() in choices, value.lower()), f"one of {', '.join(choices)}"


_SWITCH = (lambda value: bool(_require(value in (True, False), value)), "True or False")
_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "weights": (Path, "a path"),
    "random_weights": _SWITCH,
    "allow_extra_weights": _SWITCH,
    "head": _choice(DARKNET_HEADS),
    "conf": (_fraction, "a number from 0 to 1"),
    "iou": (_fraction, "a number from 0 to 1"),
    "max_det": (lambda value: _count(value, MAX_DETECTIONS), f"a whole number from 1 to {MAX_DETECTIONS}"),
    "size": (_or_dynamic(_size), "a width and height such as 608x352, one number for both, or dynamic"),
    "batch": (_or_dynamic(_count), "a positive whole number or dynamic"),
    "input_shapes": (
        lambda shapes: {name: _extents(shape) for name, shape in shapes.items()},
        "an input's name with its shape, such as data=1x3x224x224",
    ),
    "outputs": (_layer_names, "a list of layer names"),
    "mean": (_mean, "a number, one for each channel such as 104,117,123, or a .binaryproto or .npy file"),
    "scale": (_numbers, "a number, or one for each channel, such as 0.0171,0.0175,0.0174"),
    "channel_order": _choice(("rgb", "bgr")),
    "letterbox": _SWITCH,
    "dialect": _choice(DIALECTS),
    "names": (_class_names, "a path, or a list of strings"),
}
