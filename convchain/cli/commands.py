"""One function for each command."""

from pathlib import Path
from typing import Annotated, Any

import typer

import convchain
from convchain.cli import display
from convchain.cli import parameters as p

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)

_SAVE_OPTIONS = ("to", "opset", "target", "precision", "verify")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"convchain {convchain.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Convert trained networks to conformant ONNX and fast TVM modules, and run them."""


@app.command()
def darknet(
    model: Annotated[Path, typer.Argument(help="The .cfg file.", show_default=False)],
    weights: p.Weights = None,
    to: p.To = None,
    output: p.Output = None,
    opset: p.Opset = None,
    target: p.Target = None,
    precision: p.Precision = "fp32",
    verify: p.Verify = True,
    size: p.Size = None,
    batch: p.Batch = None,
    outputs: p.Outputs = None,
    random_weights: p.RandomWeights = False,
    allow_extra_weights: p.AllowExtraWeights = False,
    dialect: p.Dialect = None,
    head: p.Head = None,
    conf: p.Conf = None,
    iou: p.Iou = None,
    max_det: p.MaxDet = None,
    names: p.Names = None,
    mean: p.Mean = None,
    scale: p.Scale = None,
    channel_order: p.ChannelOrder = None,
    letterbox: p.Letterbox = None,
) -> None:
    """Convert a Darknet model."""
    _convert("darknet", **locals())


@app.command()
def caffe(
    model: Annotated[Path, typer.Argument(help="The .prototxt file.", show_default=False)],
    weights: p.Weights = None,
    to: p.To = None,
    output: p.Output = None,
    opset: p.Opset = None,
    target: p.Target = None,
    precision: p.Precision = "fp32",
    verify: p.Verify = True,
    size: p.Size = None,
    batch: p.Batch = None,
    input_shapes: p.InputShapes = None,
    outputs: p.Outputs = None,
    random_weights: p.RandomWeights = False,
    names: p.Names = None,
    mean: p.Mean = None,
    scale: p.Scale = None,
    channel_order: p.ChannelOrder = None,
    letterbox: p.Letterbox = None,
) -> None:
    """Convert a Caffe model."""
    _convert("caffe", **locals())


@app.command()
def onnx(
    model: Annotated[Path, typer.Argument(help="The .onnx file.", show_default=False)],
    to: p.To = None,
    output: p.Output = None,
    opset: p.Opset = None,
    target: p.Target = None,
    precision: p.Precision = "fp32",
    verify: p.Verify = True,
    size: p.Size = None,
    batch: p.Batch = None,
    input_shapes: p.InputShapes = None,
    outputs: p.Outputs = None,
    names: p.Names = None,
    mean: p.Mean = None,
    scale: p.Scale = None,
    channel_order: p.ChannelOrder = None,
    letterbox: p.Letterbox = None,
) -> None:
    """Convert an ONNX model, and repair it where it has one possible meaning."""
    _convert("onnx", **locals())


@app.command()
def run(
    artifact: Annotated[Path, typer.Argument(help="An .onnx or .so file.", show_default=False)],
    inputs: Annotated[list[Path], typer.Argument(help="Photos, .npy files or one .npz.", show_default=False)],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="A .json, .png, .jpg or .npz file.", show_default=False),
    ] = None,
    threads: Annotated[int | None, typer.Option(help="By default one for each core.", show_default=False)] = None,
    conf: p.Conf = None,
    iou: p.Iou = None,
    max_det: p.MaxDet = None,
    size: Annotated[str | None, typer.Option(help="For a dynamic artifact: 608x352.", show_default=False)] = None,
    letterbox: p.Letterbox = None,
) -> None:
    """Run an artifact on photos or arrays."""
    from convchain.running import run_files

    with display.progress_bar() as progress:
        progress(f"Opening {artifact.name}", 0, 0)
        runner = convchain.Runner(artifact, threads)
        options = {"conf": conf, "iou": iou, "max_det": max_det, "size": size, "letterbox": letterbox}
        result = run_files(runner, inputs, output, progress, **options)
    if runner.metadata.random_weights:
        display.show_note(f"{artifact} has random weights, so its results mean nothing.")
    display.show_result(result)
    if output:
        display.show(f"Wrote {output}.")


def _convert(source_format: str, model: Path, output: Path | None, **options: Any) -> None:
    saving = {name: options.pop(name) for name in _SAVE_OPTIONS}
    options["outputs"] = ",".join(options["outputs"]) if options["outputs"] else None
    options["input_shapes"] = dict(text.rpartition("=")[::2] for text in options.get("input_shapes") or ())
    with display.progress_bar() as progress:
        loaded = convchain.load(model, format=source_format, progress=progress, **options)
        for note in loaded.notes:
            display.show_note(str(note))
        conversion = loaded.save(output, progress=progress, **saving)
    display.show_conversion(conversion)
