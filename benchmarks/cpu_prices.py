"""Fits the CPU cost model's prices to the times of the layers of random networks, each run in many ways.

    python benchmarks/cpu_prices.py times.json --networks 8     # adds to the file, then fits to all that it holds

Needs SciPy. Paste the result into PRICES, in convchain/emit/tvm/cpu/costs.py.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from scipy.optimize import nnls

from convchain import Runner
from convchain.artifact.metadata import Metadata
from convchain.emit.tvm import cpu, targets, write
from convchain.emit.tvm.codegen.winograd_transforms import algorithm
from convchain.emit.tvm.cpu import costs
from convchain.emit.tvm.cpu.blocks import Blocking
from convchain.emit.tvm.cpu.gemm import Tile
from convchain.emit.tvm.cpu.winograd import Winograd
from convchain.emit.tvm.cpu.work import Problem
from convchain.ir import Graph, TensorType, ops
from convchain.ir.dims import ceil_div
from convchain.ir.window import Window
from convchain.system.processor import default_threads
from convchain.system.progress import silent

VARIANTS, SECONDS = 10, 8
SHORT = 2e-4  # seconds; times below this count for less


def random_layers():
    """Like a real network: stages of ever smaller maps with ever more channels."""
    size, width = random.randint(100, 260), random.choice([12, 16, 24, 32])
    channels, layers, is_first = width, [], True
    while size >= 6 and width <= 1024:
        for kernel, stride in [(3, 1 if is_first else 2), *random.choices([(3, 1), (1, 1), (5, 1)], [10, 8, 1], k=4)]:
            filters = width * random.choice([2, 3, 4, 4, 8]) // 4
            layers.append({"size": size, "channels": channels, "filters": filters, "kernel": kernel, "stride": stride})
            channels = filters
        size, width, is_first = ceil_div(size, 2), width * 2, False
    return [*itertools.takewhile(lambda x: x["kernel"] ** 2 * x["channels"] * x["filters"] < 1e7, layers)]


def problem_of(size, channels, filters, kernel, stride):
    window = Window((kernel,) * 2, (stride,) * 2, (1, 1), ((kernel // 2,) * 2,) * 2)
    return Problem(window, 1, channels, filters, 1, (size, size), (1, 1), size if kernel > 1 else size**2, True, False)


def graph_of(problems):
    x = ops.Input("x", TensorType((1, *problems[0].size, problems[0].channels)))()
    y = ops.Transpose((0, 3, 1, 2))(x)
    for problem in problems:
        weight = np.ones((problem.filters, problem.channels, *problem.window.kernel), np.float32)
        y = ops.LeakyRelu(0.1)(ops.Conv(weight / weight[0].size, np.zeros(len(weight), np.float32), problem.window)(y))
    return Graph({"x": x}, {"y": ops.ReduceMean((2, 3))(y)})


def to_record(method):
    if isinstance(method, Winograd):
        fields = method.down.outputs, method.across.outputs, method.chunk, method.shares_inputs
        return [*to_record(method.blocking), *fields]
    return [method.tile.rows, method.tile.vectors, method.block, method.whole_blocks]


def from_record(record, problem, machine):
    rows, vectors, block, whole_blocks, *rest = record
    blocking = Blocking(Tile(rows, vectors, machine.lanes), block, whole_blocks)
    axes = [algorithm(outputs, problem.window.kernel[0], problem.window.strides[0]) for outputs in rest[:2]]
    return Winograd(*axes, blocking, *rest[2:]) if rest else blocking


def contenders(problem, machine):
    """The winners under prices that are a little off, since those are the ones that the model must rank."""
    methods = list(costs.methods(problem, machine))
    counts = event_counts(problem, methods, machine)
    prices, winners = np.array([*costs.PRICES.values()]), {}
    for spread in np.linspace(0, 2, 100):
        perturbed = (prices + 0.01) * np.exp(np.random.normal(0, spread, len(prices)))
        winners[methods[np.argmin(counts @ perturbed * np.random.uniform(1, 1 + spread / 4, len(methods)))]] = None
    return random.sample([*itertools.islice(itertools.cycle(winners), VARIANTS)], VARIANTS)


def event_counts(problem, methods, machine):
    works = (costs.work_of(problem, method, machine) for method in methods)
    return np.array([[work.get(event, 0) for event in costs.PRICES] for work in works])


def seconds(problems, methods, target):
    """For each layer, the time of each of its methods. Each variant of the network has one of them."""
    graph, runners = graph_of(problems), []
    for variant in zip(*methods, strict=True):
        choices = [costs.Choice(method, np.inf, 0) for method in variant]
        with mock.patch.object(costs, "choose", return_value=choices), tempfile.TemporaryDirectory() as folder:
            write(graph, Metadata("benchmark").describing(graph), path := Path(folder, "m.so"), target, silent)
            runners.append(Runner(path))
    inputs = {"x": np.ones(graph.inputs["x"].shape, np.float32)}

    def once(runner):
        return [seconds for _, seconds in runner.time_layers(inputs)[: len(problems)]]

    # Variants take turns, and are compared within each round, so that slow spells of the machine cancel.
    times = rounds(once, runners)
    level = np.exp(np.log(times).mean(axis=1, keepdims=True))
    return (np.median(times / level, axis=0) * np.percentile(level, 25, axis=0)).T.tolist()


def rounds(once, runners):
    times, end = [], time.monotonic() + SECONDS
    while time.monotonic() < end:
        times.append([once(runner) for runner in runners])
    return np.array(times)


def fit(samples):
    """Least squares on relative errors. Differences among one layer's methods weigh most, as they decide."""
    present = np.array([*costs.PRICES.values()])
    # The layers that come closest to the peak of multiply-adds tell the clock.
    hertz = np.percentile([(counts[:, 0] * present[0] / times).max() for counts, times in samples], 97)
    rows, wanted = [], []
    for counts, times in samples:
        relative = counts / (times * hertz)[:, None]
        weight = (times.min() / times)[:, None] ** 2 * min(times.min() / SHORT, 1) ** 0.5
        rows += [(relative - np.average(relative, axis=0, weights=weight[:, 0])) * weight, relative * weight * 0.15]
        wanted += [np.zeros(len(times)), weight[:, 0] * 0.15]
    # A slight pull toward the present prices settles those that the layers leave open.
    pull = np.diag(0.03 / (present + 0.1))
    pull[0, 0] = 100  # a multiply-add is the unit
    return nnls(np.vstack([*rows, pull]), np.concatenate([*wanted, pull @ present]))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--networks", type=int, default=0)
    parser.add_argument("--target", default="llvm")
    arguments = parser.parse_args()
    target = targets.parse(arguments.target)
    machine = replace(cpu.machine_of(target).as_here(), cores=default_threads())
    records = json.loads(arguments.file.read_text()) if arguments.file.exists() else []
    for _ in range(arguments.networks):
        layers = random_layers()
        problems = [problem_of(**layer) for layer in layers]
        methods = [contenders(problem, machine) for problem in problems]
        for layer, tried, times in zip(layers, methods, seconds(problems, methods, target), strict=True):
            records.append({"layer": layer, "methods": [*map(to_record, tried)], "seconds": times})
        arguments.file.write_text(json.dumps(records))

    samples = []
    for record in records:
        problem = problem_of(**record["layer"])
        methods = [from_record(method, problem, machine) for method in record["methods"]]
        samples.append((event_counts(problem, methods, machine), np.array(record["seconds"])))
    fitted = fit(samples)
    print({event: float(f"{price:.2g}") for event, price in zip(costs.PRICES, fitted, strict=True)})
    for name, prices in (("present", [*costs.PRICES.values()]), ("fitted", fitted)):
        losses = [times[np.argmin(counts @ prices)] / times.min() - 1 for counts, times in samples]
        print(f"The {name} prices lose {np.mean(losses):.1%} to the best method tried, and at most {max(losses):.0%}.")


if __name__ == "__main__":
    main()
