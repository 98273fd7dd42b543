"""The `convchain` command: arguments in, an API call, Rich output. Heavy imports wait until they are needed."""

from pathlib import Path
from typing import Annotated, Any

import typer

import convchain
from convchain.artifact.c_interface import HEADER
from convchain.artifact.formats import FORMATS, format_options, runnable_suffixes
from convchain.artifact.precisions import precision_options
from convchain.importers import IMPORTERS
from convchain.options import EVALUATION_OPTIONS, NMS_OPTIONS, OPTIONS, PHOTO_OPTIONS, Options
from convchain.system.staging import staged
from convchain.terminal import accuracy, display, reports
from convchain.terminal.parameters import SAVING, AsJson, Quiet, Threads, Weights, argument, option, taking
from convchain.terminal.parsing import Command, Group
from convchain.terminal.process import exiting_cleanly, set_up_process

app = typer.Typer(
    cls=Group,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Artifact = Annotated[Path, argument(f"An {' or '.join(runnable_suffixes())} file.")]
DynamicSize = Annotated[str | None, option("For a dynamic artifact: 608x352.", metavar="WxH")]


def main() -> None:
    set_up_process()
    with exiting_cleanly():
        app()


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"convchain {convchain.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, option("Show the version.", "--version", callback=_print_version, is_eager=True)] = False,
    quiet: Quiet = False,
) -> None:
    """Convert trained networks to conformant ONNX, stock Caffe and fast TVM modules, and run them."""


@app.command(cls=Command)
@taking(*SAVING, *IMPORTERS["darknet"].options, "device")
def darknet(model: Annotated[Path, argument("The .cfg file.")], weights: Weights = None, **options: Any) -> None:
    """Convert a Darknet model."""
    _convert(model, format="darknet", weights=weights, **options)


@app.command(cls=Command)
@taking(*SAVING, *IMPORTERS["caffe"].options, "device")
def caffe(model: Annotated[Path, argument("The .prototxt file.")], weights: Weights = None, **options: Any) -> None:
    """Convert a Caffe model."""
    _convert(model, format="caffe", weights=weights, **options)


@app.command(cls=Command)
@taking(*SAVING, *IMPORTERS["onnx"].options, "device")
def onnx(model: Annotated[Path, argument("The .onnx file.")], **options: Any) -> None:
    """Convert an ONNX model, and repair it where it has one possible meaning."""
    _convert(model, format="onnx", **options)


@app.command(cls=Command)
@taking(*NMS_OPTIONS, *PHOTO_OPTIONS, "device")
def run(
    artifact: Artifact,
    inputs: Annotated[list[Path], argument("Photos, videos, folders or lists of photos, .npy files or one .npz.")],
    output: Annotated[
        list[Path] | None,
        option("A .json, .png, .jpg, .mp4 or .npz file, or a folder. It may be repeated.", "-o", "--output"),
    ] = None,
    format: Annotated[
        list[str] | None, option("COCO's results in the .json, or YOLO's labels in the folder.", metavar="coco|yolo")
    ] = None,
    as_json: AsJson = False,
    font: Annotated[Path | None, option("A .ttf or .otf file for the labels. By default one that fits.")] = None,
    threads: Threads = None,
    size: DynamicSize = None,
    **options: Any,
) -> None:
    """Run an artifact on photos, videos or arrays. Exits 1 if a file is damaged, after running the others."""
    from convchain.tools.running.job import Job
    from convchain.tools.running.outputs import STANDARD_OUTPUT, chosen_outputs

    outputs = chosen_outputs([*(output or ()), *[STANDARD_OUTPUT] * as_json], format or ())
    show = None if outputs else reports.show_findings
    job = Job(inputs, outputs, Options.parse(size=size, **options), font, threads, show=show)
    prints_data = not outputs or STANDARD_OUTPUT in outputs
    with display.progress_bar(beside_data=prints_data) as progress:
        progress(f"Opening {artifact.name}", 0, 0)
        runner = convchain.Runner(artifact, threads)
        summary = job.run(runner, progress)
    if runner.metadata.random_weights:
        display.show_note(f"{artifact} has random weights, so its results mean nothing.")
    reports.show_run(summary, [] if prints_data else list(outputs), has_json=STANDARD_OUTPUT in outputs)
    if summary.errors:
        raise typer.Exit(1)


@app.command(cls=Command)
@taking(*OPTIONS)
def inspect(
    model: Annotated[Path, argument("A .cfg, .prototxt, .onnx, .relay or .so file.")],
    weights: Weights = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """List a model's layers with their shapes and costs. It needs no weights."""
    inspection = convchain.inspect(model, weights, **options)
    if as_json:
        print(inspection.to_json())
    else:
        reports.show_inspection(inspection)


@app.command(cls=Command)
@taking(*OPTIONS, "device")
def verify(
    model: Annotated[Path, argument("A .cfg, .prototxt or .onnx file.")],
    against: Annotated[Path, option("A .so or .relay file, or an .onnx or .prototxt from any converter.")],
    weights: Weights = None,
    inputs: Annotated[
        list[Path] | None, option("A photo, an .npz, or each .npy. By default seeded.", "--input", metavar="FILE")
    ] = None,
    **options: Any,
) -> None:
    """Check an artifact against its source, and name the first layer that diverges."""
    with display.progress_bar() as progress:
        audit = convchain.audit(model, weights, against=against, inputs=inputs or None, progress=progress, **options)
    reports.show_audit(audit)
    if audit.verification.not_run:
        raise typer.Exit(1)


@app.command("eval", cls=Command)
@taking(*EVALUATION_OPTIONS, "device")
def evaluate(
    models: Annotated[list[Path], argument("Sources and artifacts. Weights follow their .cfg or .prototxt.")],
    data: Annotated[Path, option("Labelled photos: a .data file, a list, a folder or COCO's .json.")],
    max_drop: Annotated[float | None, option("Exit 1 if a model is further below the first.", metavar="POINTS")] = None,
    output: Annotated[Path | None, option("A .png or .svg of precision against recall.", "-o", "--output")] = None,
    conf: Annotated[float | None, option("Precision and recall count scores above this. By default 0.25.")] = None,
    size: Annotated[str | None, option("For sources and dynamic artifacts: 608x352.", metavar="WxH")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure the accuracy of models on labelled photos, side by side."""
    options |= {"max_drop": max_drop, "output": output, "conf": conf, "size": size, "threads": threads}
    with display.progress_bar() as progress:
        evaluation = convchain.evaluate(models, data, progress=progress, **options)
    accuracy.show_evaluation(evaluation, output, as_json)
    if evaluation.regressions or evaluation.damaged:
        raise typer.Exit(1)


@app.command(cls=Command)
@taking("device")
def bench(
    artifact: Artifact,
    against: Annotated[Path | None, option("Another artifact, to compare with.")] = None,
    layers: Annotated[bool, option("Time each kernel too.", "--layers")] = False,
    threads: Threads = None,
    seconds: Annotated[float, option("How long to run each. By default 2.")] = 2.0,
    size: DynamicSize = None,
    batch: Annotated[int | None, option("For a dynamic artifact.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time an artifact."""
    options: Any = {"threads": threads, "seconds": seconds, "size": size, "batch": batch}
    timing = convchain.bench(artifact, layers=layers, **options)  # no spinner: its thread would take a core's time
    other = convchain.bench(against, **options) if against else None
    if other and list(other.shapes.values()) != list(timing.shapes.values()):
        display.show_note(f"{artifact} and {against} take inputs of different shapes.")
    if as_json:
        print(timing.to_json(other))
    else:
        reports.show_timings(timing, other)


@app.command(cls=Command)
@taking(*format_options(), "precision", *precision_options(), "device")
def zoo(
    folder: Annotated[Path, argument("It has a folder for each model, at any depth.")],
    to: Annotated[
        list[str] | None, option(f"Any of reference,{','.join(FORMATS)}. By default the first two.", metavar="ROUTES")
    ] = None,
    record: Annotated[bool, option("Write the baselines instead of checking them.", "--record")] = False,
    only: Annotated[str, option("Only the cases whose path holds this.", "--only", "-k")] = "",
    jobs: Annotated[int | None, option("Processes at once. By default one for each core.", "--jobs", "-j")] = None,
    timeout: Annotated[float, option("Seconds for one case on one route. By default 600.")] = 600,
    json: Annotated[Path | None, option("Write the results to this JSON file.")] = None,
    junit: Annotated[Path | None, option("Write the results to this JUnit XML file.")] = None,
    **options: Any,
) -> None:
    """Check a folder of models against their recorded results. Exits 1 on any regression."""
    from convchain.zoo import run

    options |= {"record": record, "only": only, "jobs": jobs, "timeout": timeout, "json": json, "junit": junit}
    with display.progress_bar() as progress:
        report = run(folder, to or None, progress=progress, **options)
    reports.show_zoo(report)
    if report.failures:
        raise typer.Exit(1)


@app.command(cls=Command)
@taking()
def header(output: Annotated[Path, option("By default convchain.h.", "-o", "--output")] = Path(HEADER.name)) -> None:
    """Write the header for calling CPU modules from C."""
    with staged(output, [HEADER]) as place:
        place.write_bytes(HEADER.read_bytes())
    display.tell(f"Wrote {output}.")


def _convert(model: Path, **options: Any) -> None:
    saving = {name: options.pop(name) for name in SAVING if name in options}
    with display.progress_bar() as progress:
        loaded = convchain.load(model, progress=progress, **options)
        for note in loaded.notes:
            display.show_note(str(note))
        conversion = loaded.save(saving.pop("output", None), progress=progress, **saving)
    reports.show_conversion(conversion, [file for file in (model, options.get("weights")) if file], options)
