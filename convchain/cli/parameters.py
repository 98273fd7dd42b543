"""The arguments and options that commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from convchain.options import DIALECTS, HEADS, SUFFIXES


def _option(panel: str, description: str, *flags: str, metavar: str | None = None) -> Any:
    return typer.Option(*flags, help=description, metavar=metavar, rich_help_panel=panel, show_default=False)


Weights = Annotated[
    Path | None,
    typer.Argument(help="By default, the file beside the model with its stem.", show_default=False),
]

To = Annotated[str | None, _option("Output", "By default from -o, else onnx.", metavar="|".join(SUFFIXES))]
Output = Annotated[Path | None, _option("Output", "By default the model's name, here.", "-o", "--output")]
Opset = Annotated[int | None, _option("Output", "The ONNX opset, from 11. By default 13.")]
Target = Annotated[
    str | None,
    _option("Output", "llvm (this CPU, the default), a CPU name, cuda, cuda:sm_87, a TVM tag or JSON."),
]
Precision = Annotated[str, _option("Output", "By default fp32.", metavar="fp32|fp16")]
Verify = Annotated[bool, _option("Output", "Run the result against the reference. On by default.")]

Size = Annotated[str | None, _option("Network", "608x352 (width first), 608, or dynamic.")]
Batch = Annotated[str | None, _option("Network", "A number, or dynamic.")]
InputShapes = Annotated[
    list[str] | None, _option("Network", "data=1x3x224x224. Repeat it for other inputs.", "--input-shape")
]
Outputs = Annotated[list[str] | None, _option("Network", "Cut the network at these layers, such as conv_9,conv_12.")]
RandomWeights = Annotated[bool, _option("Network", "Use seeded weights instead of a file.", "--random-weights")]
AllowExtraWeights = Annotated[
    bool, _option("Network", "The cfg is only the first layers of the weights.", "--allow-extra-weights")
]
Dialect = Annotated[str | None, _option("Network", "The fork that trained it.", metavar="|".join(DIALECTS))]

Head = Annotated[str | None, _option("Detection", "By default boxes.", metavar="|".join(HEADS))]
Conf = Annotated[float | None, _option("Detection", "Scores must exceed this. By default 0.25.")]
Iou = Annotated[float | None, _option("Detection", "NMS removes boxes that overlap more. By default 0.45.")]
MaxDet = Annotated[int | None, _option("Detection", "The most detections in a photo. By default 300.")]
Names = Annotated[Path | None, _option("Detection", "Class names. By default the .names file beside the model.")]

Mean = Annotated[str | None, _option("Photos", "Subtracted from pixels of 0 to 255, such as 104,117,123.")]
Scale = Annotated[str | None, _option("Photos", "Multiplies the pixels after that.")]
ChannelOrder = Annotated[str | None, _option("Photos", "The order that the model takes.", metavar="rgb|bgr")]
Letterbox = Annotated[bool | None, _option("Photos", "Keep a photo's proportions, with grey bars.")]
