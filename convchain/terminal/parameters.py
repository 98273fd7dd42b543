"""The arguments and options that commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from convchain.artifact.heads import DARKNET_HEADS
from convchain.artifact.precisions import PRECISIONS
from convchain.errors import ConvchainError
from convchain.options import DIALECTS, SUFFIXES
from convchain.terminal import display


def argument(description: str) -> Any:
    return typer.Argument(help=description, show_default=False)


def option(description: str, *flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, help=description, show_default=False, **settings)


def _shared(panel: str, kind: Any, description: str, *flags: str, default: Any = None, **settings: Any) -> Any:
    kind = kind | None if default is None else kind
    return Annotated[kind, option(description, *flags, rich_help_panel=panel, **settings)], default


Weights = Annotated[Path | None, argument("By default, the file beside the model with its stem.")]
Threads = Annotated[int | None, option("By default one for each core.")]
AsJson = Annotated[bool, option("Print JSON instead.", "--json")]
Quiet = Annotated[bool, option("Print only errors, notes and data.", "--quiet", "-q", callback=display.be_quiet)]

_SHARED = {
    "to": _shared("Output", str, "By default from -o, else onnx.", metavar="|".join(SUFFIXES)),
    "output": _shared("Output", Path, "By default the model's name, here.", "-o", "--output"),
    "opset": _shared("Output", int, "The ONNX opset, from 11. By default 13."),
    "target": _shared("Output", str, "llvm (this CPU, the default), a CPU name, cuda, cuda:sm_86, a TVM tag or JSON."),
    "device": _shared("Options", int, "The number of the GPU to use. By default 0."),
    "precision": _shared("Output", str, "By default fp32.", default="fp32", metavar="|".join(PRECISIONS)),
    "verify": _shared("Output", bool, "Run the result against the reference. On by default.", default=True),
    "size": _shared("Network", str, "608x352 (width first), 608, or dynamic.", metavar="WxH"),
    "batch": _shared("Network", str, "A number, or dynamic."),
    "input_shapes": _shared(
        "Network", list[str], "data=1x3x224x224. Repeat it for other inputs.", "--input-shape", metavar="NAME=SHAPE"
    ),
    "outputs": _shared(
        "Network", list[str], "Cut the network at these layers, such as conv_9,conv_12.", metavar="LAYERS"
    ),
    "random_weights": _shared("Network", bool, "Use seeded weights instead of a file.", "--random-weights"),
    "allow_extra_weights": _shared("Network", bool, "The cfg is only the first layers.", "--allow-extra-weights"),
    "dialect": _shared("Network", str, "The Darknet fork that trained it.", metavar="|".join(DIALECTS)),
    "head": _shared("Detection", str, "By default boxes.", metavar="|".join(DARKNET_HEADS)),
    "conf": _shared("Detection", float, "Scores must exceed this. By default 0.25."),
    "iou": _shared("Detection", float, "NMS removes boxes that overlap more. By default 0.45."),
    "max_det": _shared("Detection", int, "The most detections in a photo. By default 300."),
    "names": _shared(
        "Photos", Path, "A list of class names, a .data file or a label map. By default the .names beside the model."
    ),
    "mean": _shared(
        "Photos", str, "Subtracted from pixels of 0 to 255, such as 104,117,123, or a .binaryproto or .npy."
    ),
    "scale": _shared("Photos", str, "Multiplies the pixels after that."),
    "channel_order": _shared("Photos", str, "The order that the model takes.", metavar="rgb|bgr"),
    "letterbox": _shared("Photos", bool, "Keep a photo's proportions, with grey bars."),
    "quiet": (Quiet, False),
}

SAVING = ("to", "output", "opset", "target", "precision", "verify")
SHAPES = ("size", "batch", "input_shapes", "outputs")
THRESHOLDS = ("conf", "iou", "max_det")
DARKNET = ("random_weights", "allow_extra_weights", "dialect", "head", *THRESHOLDS)
PHOTOS = ("names", "mean", "scale", "channel_order", "letterbox")


def taking(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these shared options and --quiet. Its `**options` get them in the API's form."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def wrapper(**values: Any) -> None:
            del values["quiet"]  # its callback has acted on it
            if (device := values.pop("device", None)) is not None:
                from convchain import cuda_toolkit

                cuda_toolkit.use_only(device)  # so that converting, verifying and worker processes all agree
            if values.get("outputs"):
                values["outputs"] = ",".join(values["outputs"])
            if values.get("input_shapes"):
                values["input_shapes"] = _by_name(values["input_shapes"])
            command(**values)

        own = [item for item in inspect.signature(command).parameters.values() if item.kind != item.VAR_KEYWORD]
        shared = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, annotation=_SHARED[name][0], default=_SHARED[name][1]
            )
            for name in (*names, "quiet")
        ]
        wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
        wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        return wrapper

    return decorate


def _by_name(texts: list[str]) -> dict[str, str]:
    shapes = dict(text.rpartition("=")[::2] for text in texts)
    if "" in shapes or len(shapes) < len(texts):
        raise ConvchainError("Give --input-shape once for each input, with its name: data=1x3x224x224.")
    return shapes
