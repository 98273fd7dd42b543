"""Times CPU modules beside ONNX Runtime and OpenVINO, with equal threads and NumPy arrays in and out.

    python benchmarks/cpu.py yolov3.cfg,size=416 yolov3-tiny.cfg,size=608x352,batch=4 deploy.prototxt

Needs the `peers` extra. A model without a weights file gets seeded weights. The peers run convchain's ONNX of the
same graph, head included. Each engine runs in a process of its own, and the engines take turns, so that a slow
spell of the machine hits them alike. A time is the median of the rounds' medians.

With `--precision fp32` the peers compute in fp32 too. With `int16`, OpenVINO computes as it does by default, which is
in bf16 where the processor has that. `int8` adds OpenVINO with NNCF and ONNX Runtime's int8, and needs `--photos` and
the `nncf` package. All three calibrate on the same photos. In these two precisions a YOLO has its raw head, since the
peers' int8 would ruin the decoding, and each engine's error is shown too, in dB, on photos that none calibrated on.

To time AVX2 on a later processor, give `--target x86-64-v3`, and set ONEDNN_MAX_CPU_ISA=AVX2 for OpenVINO.
`family=NAME` among a model's options groups it in the summary. cpu_results.csv is in the form that `--csv` writes.
"""

import argparse
import csv
import math
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from cpu_chart import Result, chart, speedup
from cpu_engines import ENGINES, EXACT

import convchain
from convchain.artifact.precisions import PRECISIONS
from convchain.errors import MissingWeights
from convchain.ir.samples import sample_arrays
from convchain.quantization.photos import read_photos
from convchain.runtime.runner import read_metadata
from convchain.system.progress import silent
from convchain.verification.comparison import output_errors

FEWEST_RUNS = 5
JUDGED_PHOTOS = 4


def parsed(spec):
    """The model's path, its options for `convchain.load`, and its family."""
    path, *settings = spec.split(",")
    options = dict(setting.split("=") for setting in settings)
    return path, options, options.pop("family", "")


def convert(path, options, stem, arguments):
    try:
        model = convchain.load(path, **options)
    except MissingWeights:
        model = convchain.load(path, random_weights=True, **options)
    model = model if arguments.precision == "fp32" else model.raw or model
    model.to_onnx(f"{stem}.onnx", verify=False)
    calibrate = arguments.photos if arguments.precision == "int8" else None
    model.to_tvm(
        f"{stem}.so", target=arguments.target, precision=arguments.precision, calibrate=calibrate, verify=False
    )


def quantise(engine, stem, arguments):
    photos = read_photos(arguments.photos, read_metadata(Path(f"{stem}.so")), silent)
    engine.quantise(f"{stem}.onnx", f"{stem}{engine.suffix}", photos.calibrating)


def outputs_of(run, batches):
    """Each output, for all batches."""
    return [np.stack(ys) for ys in zip(*([np.array(y) for y in run(inputs)] for inputs in batches), strict=True)]


def exact_outputs(stem, batches, arguments):
    return outputs_of(EXACT.open(stem, arguments.threads), batches)


def median_ms(engine, stem, batches, arguments):
    run, seconds = ENGINES[arguments.precision][engine].open(stem, arguments.threads), arguments.seconds

    def durations(fewest, budget):
        taken, end = [], time.perf_counter() + budget
        while (start := time.perf_counter()) < end or len(taken) < fewest:
            run(batches[0])
            taken.append(time.perf_counter() - start)
        return taken

    durations(2, seconds / 4)
    return 1e3 * statistics.median(durations(FEWEST_RUNS, seconds)), outputs_of(run, batches)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure(stem, arguments):
    """Each engine's Result, and the largest difference between our outputs and ONNX Runtime's in fp32."""
    metadata = read_metadata(Path(f"{stem}.so"))
    photos = arguments.photos and read_photos(arguments.photos, metadata, silent)
    batches = photos.held_out[:JUDGED_PHOTOS] if photos else [sample_arrays(metadata.inputs, {})]
    wanted = apart(exact_outputs, stem, batches, arguments)
    times, outputs = {engine: [] for engine in ENGINES[arguments.precision]}, {}
    for _ in range(arguments.rounds):
        for engine, taken in times.items():
            ms, outputs[engine] = apart(median_ms, engine, stem, batches, arguments)
            taken.append(ms)
    triples = zip(metadata.outputs, outputs["convchain"], wanted, strict=True)
    error = max(output_errors(name, got[0], want[0], metadata.head, batches[0]).max() for name, got, want in triples)
    results = {
        engine: Result(statistics.median(taken), min(map(decibels, outputs[engine], wanted, strict=True)))
        for engine, taken in times.items()
    }
    return results, error


def decibels(got, want):
    with np.errstate(divide="ignore"):
        return 10 * np.log10(want.var(dtype="f8") / np.mean(np.square(got - want), dtype="f8"))


def name_of(path, options):
    name = Path(path).parent.name if Path(path).stem in ("model", "deploy") else Path(path).stem
    name += " (Caffe)" * path.endswith(".prototxt")
    return ", ".join([name, *(value if key == "size" else f"{key} {value}" for key, value in options.items())])


def row_of(name, family, engines, with_errors):
    """For the table and the CSV file, with times to three significant digits."""
    row = {"Model": name, "Family": family}
    for engine, result in engines.items():
        ms = f"{result.ms:.{max(2 - math.floor(math.log10(result.ms)), 0)}f}"
        row |= {f"{engine}, ms (dB)": f"{ms} ({result.decibels:.0f})"} if with_errors else {f"{engine}, ms": ms}
    return row | {"Speed-up": f"{speedup(engines):.2f}"}


def summary(rows):
    """A Markdown table of the speed-ups in each family, best first, and in all."""
    families = {}
    for row in rows:
        families.setdefault(row["Family"], []).append(float(row["Speed-up"]))
    groups = sorted(families.items(), key=lambda group: -statistics.geometric_mean(group[1]))
    groups.append(("All", [ratio for ratios in families.values() for ratio in ratios]))
    lines = ["| Family | Models | Geometric mean | Least | Most |", "|---|---:|---:|---:|---:|"]
    for family, ratios in groups:
        if family:
            figures = " | ".join(f"{f(ratios):.2f}" for f in (statistics.geometric_mean, min, max))
            lines.append(f"| {family} | {len(ratios)} | {figures} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL[,OPTION=VALUE...]")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--precision", choices=ENGINES, default="fp32")
    parser.add_argument("--photos", type=Path, help="as for --calibrate; without them the input is seeded")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="for each engine in each round")
    parser.add_argument("--keep", type=Path, help="a folder in which artifacts are kept, and reused")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--csv", type=Path, help="a file to write, with a row for each model")
    arguments = parser.parse_args()
    if arguments.precision == "int8" and not arguments.photos:
        parser.error("--precision int8 needs --photos")

    results, rows, disagreements = {}, [], []
    for path, options, family in map(parsed, arguments.models):
        with tempfile.TemporaryDirectory() as folder:
            name = name_of(path, options)
            stem = (arguments.keep or Path(folder)) / re.sub(",? ", "_", f"{name}, {arguments.precision}")
            if not Path(f"{stem}.so").exists():
                apart(convert, path, options, stem, arguments)
            for engine in ENGINES[arguments.precision].values():
                if not Path(f"{stem}{engine.suffix}").exists():
                    apart(quantise, engine, stem, arguments)
            results[name], error = measure(stem, arguments)
        rows.append(row_of(name, family, results[name], arguments.precision != "fp32"))
        cells = {key: cell for key, cell in rows[-1].items() if key != "Family"}
        if len(rows) == 1:
            print(f"| {' | '.join(cells)} |\n|---|{'---:|' * (len(cells) - 1)}")
        print(f"| {' | '.join(cells.values())} |", flush=True)
        if arguments.precision != "int8" and not error <= PRECISIONS[arguments.precision].tolerance:
            disagreements.append(f"{name}: the outputs differ from ONNX Runtime's by {error:.0e}.")

    print(f"\n{summary(rows)}")
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    if arguments.chart:
        arguments.chart.write_text(chart(results))
    raise SystemExit("\n".join(disagreements) or 0)


if __name__ == "__main__":
    main()
