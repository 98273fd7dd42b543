"""Times CPU modules beside ONNX Runtime and OpenVINO, with equal threads and NumPy arrays in and out.

    python benchmarks/cpu.py yolov3.cfg,size=416 yolov3-tiny.cfg,size=608x352,batch=4 deploy.prototxt

Needs the `peers` extra. A model without a weights file gets seeded weights. The peers run convchain's ONNX of the
same graph, head included. Each engine runs in a process of its own, and the engines take turns, so that a slow
spell of the machine hits them alike. A time is the median of the rounds' medians.

With `--precision fp32` the peers compute in fp32 too. With `int16`, OpenVINO computes as it does by default, which is
in bf16 where the processor has that. Each engine's error is then shown too: the outputs' variance over their squared
difference from ONNX Runtime's, in dB, for the worst output.

`family=NAME` among a model's options groups it in the summary. cpu_results.csv is in the form that `--csv` writes.
"""

import argparse
import csv
import math
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from html import escape
from pathlib import Path

import numpy as np

import convchain
from convchain.artifact.precisions import PRECISIONS
from convchain.errors import MissingWeights
from convchain.ir.samples import sample_arrays
from convchain.runtime.module_file import read_metadata
from convchain.verification.comparison import output_errors

FEWEST_RUNS = 5


def open_convchain(stem, threads, precision):
    runner = convchain.Runner(f"{stem}.so", threads)
    return lambda inputs: list(runner.run(inputs).values())


def open_onnxruntime(stem, threads, precision):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(f"{stem}.onnx", options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def open_openvino(stem, threads, precision):
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {}
    request = openvino.Core().compile_model(f"{stem}.onnx", "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(list(inputs.values()), share_inputs=True, share_outputs=True).to_tuple()


ENGINES = {"convchain": open_convchain, "ONNX Runtime": open_onnxruntime, "OpenVINO": open_openvino}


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
    model.to_onnx(f"{stem}.onnx", verify=False)
    model.to_tvm(f"{stem}.so", target=arguments.target, precision=arguments.precision, verify=False)


def median_ms(engine, stem, inputs, arguments):
    run, seconds = ENGINES[engine](stem, arguments.threads, arguments.precision), arguments.seconds

    def durations(fewest, budget):
        taken, end = [], time.perf_counter() + budget
        while (start := time.perf_counter()) < end or len(taken) < fewest:
            run(inputs)
            taken.append(time.perf_counter() - start)
        return taken

    durations(2, seconds / 4)
    return 1e3 * statistics.median(durations(FEWEST_RUNS, seconds)), [np.array(y) for y in run(inputs)]


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure(stem, arguments):
    """Each engine's milliseconds and dB, and the largest difference between our outputs and ONNX Runtime's."""
    metadata = read_metadata(Path(f"{stem}.so"))
    inputs, times, outputs = sample_arrays(metadata.inputs, {}), {engine: [] for engine in ENGINES}, {}
    for _ in range(arguments.rounds):
        for engine in ENGINES:
            ms, outputs[engine] = apart(median_ms, engine, stem, inputs, arguments)
            times[engine].append(ms)
    pairs = zip(metadata.outputs, outputs["convchain"], outputs["ONNX Runtime"], strict=True)
    error = max(output_errors(*pair, metadata.head, inputs).max() for pair in pairs)
    accuracy = {
        engine: min(map(decibels, got, outputs["ONNX Runtime"], strict=True)) for engine, got in outputs.items()
    }
    return {engine: statistics.median(taken) for engine, taken in times.items()}, accuracy, error


def decibels(got, want):
    with np.errstate(divide="ignore"):
        return 10 * np.log10(want.var(dtype="f8") / np.mean(np.square(got - want), dtype="f8"))


def speedup(times):
    ours, *peers = times.values()
    return min(peers) / ours


def name_of(path, options):
    name = Path(path).parent.name if Path(path).stem in ("model", "deploy") else Path(path).stem
    name += " (Caffe)" * path.endswith(".prototxt")
    return ", ".join([name, *(value if key == "size" else f"{key} {value}" for key, value in options.items())])


def row_of(name, family, times):
    """For the table and the CSV file, to three significant digits."""
    cells = {f"{engine}, ms": f"{ms:.{max(2 - math.floor(math.log10(ms)), 0)}f}" for engine, ms in times.items()}
    return {"Model": name, "Family": family, **cells, "Speed-up": f"{speedup(times):.2f}"}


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


def chart(results):
    """Horizontal bars of each engine's speed, where the faster peer's is 1."""
    colours, left, unit, bar = ("#1f6feb", "#8b949e", "#c9d1d9"), 170, 150, 12
    parts, top = [], 36
    for number, (engine, colour) in enumerate(zip(ENGINES, colours, strict=True)):
        x = left + 130 * number
        parts += [f'<path d="M{x} 10h12v12h-12z" fill="{colour}"/>', f'<text x="{x + 17}" y="21">{engine}</text>']
    for name, times in results.items():
        parts.append(f'<text x="{left - 10}" y="{top + 22}" text-anchor="end">{escape(name)}</text>')
        for (engine, ms), colour in zip(times.items(), colours, strict=True):
            speed = speedup(times) * times["convchain"] / ms
            label = f"{ms:.3g} ms" + (f", {speed:.1f} times as fast" if engine == "convchain" else "")
            parts.append(f'<path d="M{left} {top}h{speed * unit:.0f}v{bar - 1}H{left}z" fill="{colour}"/>')
            parts.append(f'<text x="{left + speed * unit + 5:.0f}" y="{top + 10}" font-size="11">{label}</text>')
            top += bar
        top += bar
    width = left + unit * max(map(speedup, results.values())) + 160
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{top}" font-family="sans-serif"'
    return "\n".join(
        [f'<svg {frame} font-size="13">', '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL[,OPTION=VALUE...]")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--precision", choices=["fp32", "int16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="for each engine in each round")
    parser.add_argument("--keep", type=Path, help="a folder in which artifacts are kept, and reused")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--csv", type=Path, help="a file to write, with a row for each model")
    arguments = parser.parse_args()

    results, rows, disagreements = {}, [], []
    for path, options, family in map(parsed, arguments.models):
        with tempfile.TemporaryDirectory() as folder:
            name = name_of(path, options)
            stem = (arguments.keep or Path(folder)) / f"{name}, {arguments.precision}".replace(", ", "_").replace(
                " ", ""
            )
            if not Path(f"{stem}.so").exists():
                apart(convert, path, options, stem, arguments)
            results[name], accuracy, error = measure(stem, arguments)
        rows.append(row_of(name, family, results[name]))
        if arguments.precision != "fp32":
            rows[-1] |= {f"{engine}, dB": f"{accuracy[engine]:.0f}" for engine in ("convchain", "OpenVINO")}
        cells = {key: cell for key, cell in rows[-1].items() if key != "Family"}
        if len(rows) == 1:
            print(f"| {' | '.join(cells)} |\n|---|{'---:|' * (len(cells) - 1)}")
        print(f"| {' | '.join(cells.values())} |", flush=True)
        if not error <= PRECISIONS[arguments.precision].tolerance:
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
