"""Times what CPU modules promise a server. Run it on a quiet machine: it makes the cores busy itself.

    python -m benchmarks.serving dog.jpg yolo-fastest-1.1.cfg yolov3-tiny.cfg deploy.prototxt --before c74d2ba

- With every core busy, the default threads take at most twice one thread's time.
- On quiet cores, no model is slower than in the commit `--before`, whose own code converts and runs it.
- From a program's start to the first model's boxes takes under 30 ms in C, and 0.5 s with `convchain run`.

Models that come without weights get seeded ones. A photo other than PPM needs stb_image.h (Debian's libstb-dev).
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.processes import cost
from convchain import Runner
from convchain.artifact.c_interface import HEADER
from convchain.ir.samples import sample_arrays
from convchain.loading import source_format
from convchain.system.processor import usable_cpus

ROOT = Path(__file__).resolve().parent.parent
TURNS, SECONDS, STARTS = 3, 0.5, 9


def convchain_of(checkout, *words):
    command = [sys.executable, "-m", "convchain", *words]
    variables = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True, check=True).stdout


def convert(checkout, model, module):
    has_weights = any(model.with_suffix(suffix).exists() for suffix in (".weights", ".caffemodel", ".onnx"))
    seeded = [] if has_weights else ["--random-weights"]
    convchain_of(checkout, source_format(model), model, "-o", module, "--no-verify", *seeded)
    return module


def quiet_ms(modules):
    """For each checkout's module. They take turns, each in a process of its own."""

    def once(checkout, module):
        return json.loads(convchain_of(checkout, "bench", module, "--json", "--seconds", str(SECONDS)))["median_ms"]

    turns = [[once(*pair) for pair in modules.items()] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def busy_ms(module):
    """With one thread and with the default. These are means, since a median would hide the calls that are held up."""
    runners = [Runner(module, threads) for threads in (1, None)]
    inputs, times = sample_arrays(runners[0].inputs, runners[0].metadata.default_sizes), [[], []]
    with ExitStack() as stack:
        for _ in usable_cpus():
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        for _ in range(TURNS):
            for runner, own in zip(runners, times, strict=True):
                runner.run(inputs)
                end = time.perf_counter() + SECONDS
                while (start := time.perf_counter()) < end:
                    runner.run(inputs)
                    own.append(time.perf_counter() - start)
    return [1e3 * statistics.mean(own) for own in times]


def start_up_ms(module, photo):
    """Of whole processes: the C example, and the command."""
    compileall.compile_dir(ROOT / "convchain", quiet=1)  # as installing does
    program = module.with_name("detect")
    subprocess.run(
        ["cc", "-O2", f"-I{HEADER.parent}", ROOT / "examples/detect.c", module, "-lm", "-o", program], check=True
    )
    commands = [[program, photo], [sys.executable, "-m", "convchain", "run", module, photo]]
    return [1e3 * statistics.median(cost(*command).seconds for _ in range(STARTS)) for command in commands]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="the first is a detector")
    parser.add_argument("--before", required=True, help="a commit of this repository")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", "--prefix=before/", args.before, "convchain"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        print("| Model | Before, ms | Now, ms | Ratio | Busy cores: one thread, ms | All threads, ms | Ratio |")
        print("|---" + "|---:" * 6 + "|")
        for number, model in enumerate(path.resolve() for path in args.models):
            places = {Path(folder, "before"): f"before_{number}.so", ROOT: f"{number}.so"}
            modules = {checkout: convert(checkout, model, Path(folder, name)) for checkout, name in places.items()}
            cells = [f"{a:.3g} | {b:.3g} | {b / a:.2f}" for a, b in (quiet_ms(modules), busy_ms(modules[ROOT]))]
            print(f"| {model.parent.name if model.stem == 'model' else model.stem} | {' | '.join(cells)} |", flush=True)
        in_c, in_python = start_up_ms(Path(folder, "0.so"), args.photo)
        print(f"\nFrom start to the first boxes: {in_c:.1f} ms in C, and {in_python:.0f} ms with `convchain run`.")


if __name__ == "__main__":
    main()
