"""Fits the CPU cost model's prices to the times of random convolutions, each run in many ways.

    python benchmarks/cpu_prices.py times.json --layers 60     # adds to the file, then fits to all that it holds

Needs SciPy. Paste the result into PRICES, in convchain/emit/tvm/cpu/costs.py.
"""

import argparse
import json
import random
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import tvm
from scipy.optimize import nnls

from convchain.emit.tvm import cpu, targets
from convchain.emit.tvm.bilinear import algorithm
from convchain.emit.tvm.cpu import costs
from convchain.emit.tvm.cpu.blocks import Blocking
from convchain.emit.tvm.cpu.gemm import Tile
from convchain.emit.tvm.cpu.winograd import Winograd
from convchain.emit.tvm.cpu.work import Problem
from convchain.ir import Graph, TensorType, ops
from convchain.ir.window import Window
from convchain.progress import silent
from convchain.runtime.tvm_threads import Threads

METHODS, ROUNDS = 14, 15
SHORT = 5e-4  # seconds; times below this count for less, since cold code disturbs them
LARGER_THAN_CACHES = np.ones(16 << 20, np.float32)


def random_layer():
    """Its work is that of a real network's layer: the deeper, the smaller its map."""
    kernel, stride = random.choice([(3, 1)] * 6 + [(1, 1)] * 3 + [(3, 2)] * 3 + [(5, 1)])
    while True:
        size = round(2 ** random.uniform(2.7, 7.8))
        channels = random.choice([16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512, 768, 1024])
        filters = random.choice([channels // 2, channels, channels, channels * 2])
        if 4e7 < (size * kernel) ** 2 * channels * filters < 1.3e9 and kernel**2 * channels * filters < 1e7:
            return {"size": size, "channels": channels, "filters": filters, "kernel": kernel, "stride": stride}


def problem_of(size, channels, filters, kernel, stride):
    window = Window((kernel,) * 2, (stride,) * 2, (1, 1), ((kernel // 2,) * 2,) * 2)
    return Problem(window, 1, channels, filters, 1, (size, size), (1, 1), size if kernel > 1 else size**2, False)


def graph_of(problem):
    """The convolution, between pools that write its input and read its output as neighbours would."""
    side = problem.size[0] * problem.window.strides[0]
    x = ops.Input("x", TensorType((1, side, side, problem.channels)))()
    weight = np.full((problem.filters, problem.channels, *problem.window.kernel), 0.01, np.float32)
    conv = ops.Conv(weight, np.zeros(problem.filters, np.float32), problem.window)
    y = ops.LeakyRelu(0.1)(conv(ops.MaxPool(Window.square(1))(ops.Transpose((0, 3, 1, 2))(x))))
    return Graph({"x": x}, {"y": ops.MaxPool(Window.square(1, stride=5))(y)})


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
        shaken = (prices + 0.01) * np.exp(np.random.normal(0, spread, len(prices)))
        winners[methods[np.argmin(counts @ shaken * np.random.uniform(1, 1 + spread / 4, len(methods)))]] = None
    return list(winners)[:METHODS]


def event_counts(problem, methods, machine):
    works = (costs.work_of(problem, method, machine) for method in methods)
    return np.array([[work.get(event, 0) for event in costs.PRICES] for work in works])


def seconds(problem, methods, target):
    """Methods take turns, and are compared within each round, so that the machine's moods cancel."""
    graph, threads, profiles = graph_of(problem), Threads(None), []
    for method in methods:
        with mock.patch.object(costs, "choose", return_value=[costs.Choice(method, np.inf, 0)]):
            profiles.append(tvm.relax.VirtualMachine(cpu.build(graph, {}, target, silent), tvm.cpu())["profile"])
    x = tvm.runtime.tensor(np.ones(graph.inputs["x"].shape, np.float32))

    def once(profile):
        LARGER_THAN_CACHES[::16].sum()
        clock, _ = threads.call(profile, x)
        return np.diff(clock.numpy(), axis=0)[1] @ [1, 1e-9]

    times = rounds(once, profiles)
    level = np.exp(np.log(times).mean(axis=1, keepdims=True))
    return (np.median(times / level, axis=0) * np.percentile(level, 25)).tolist()


def rounds(once, profiles):
    return np.array([[once(profile) for profile in profiles] for _ in range(ROUNDS)])


def fit(samples):
    """Least squares on relative errors. Differences among one layer's methods weigh most, as they decide."""
    present = np.array([*costs.PRICES.values()])
    hertz = np.median([np.median(counts @ present / times) for counts, times in samples])
    rows, wanted = [], []
    for counts, times in samples:
        relative = counts / (times * hertz)[:, None]
        weight = (times.min() / times)[:, None] ** 2 * min(times.min() / SHORT, 1) ** 0.5
        rows += [(relative - np.average(relative, axis=0, weights=weight[:, 0])) * weight, relative * weight * 0.15]
        wanted += [np.zeros(len(times)), weight[:, 0] * 0.15]
    # A slight pull toward the present prices settles those that the layers leave open.
    pull = np.diag(0.03 / (present + 0.1))
    prices = nnls(np.vstack([*rows, pull]), np.concatenate([*wanted, pull @ present]))[0]
    return prices * 0.5 / prices[0]  # a multiply-add takes half a cycle


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, default=0)
    parser.add_argument("--target", default="llvm")
    arguments = parser.parse_args()
    target = targets.parse(arguments.target)
    machine = replace(cpu.machine_of(target).as_here(), cores=Threads(None).count)
    records = json.loads(arguments.file.read_text()) if arguments.file.exists() else []
    for _ in range(arguments.layers):
        layer = random_layer()
        methods = contenders(problem_of(**layer), machine)
        times = seconds(problem_of(**layer), methods, target)
        records.append({"layer": layer, "methods": [*map(to_record, methods)], "seconds": times})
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
