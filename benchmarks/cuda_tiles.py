"""Fits the CUDA tile model's prices to the times of random layers, each run on many tiles on this machine's GPU.

    python benchmarks/cuda_tiles.py times.jsonl --layers 100    # adds to the file, then fits to all that it holds

Needs SciPy, and for `--layers` the `cuda` extra. It also checks that all tiles of a layer give the same values. Paste
the result into `Prices`, in convchain/emit/tvm/cuda/costs.py.
"""

import argparse
import ctypes
import json
import math
import multiprocessing
import random
import time
from collections import Counter
from dataclasses import asdict, astuple, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from scipy.optimize import least_squares

from convchain.emit.tvm import targets
from convchain.emit.tvm.cuda import conv, costs, tiles
from convchain.emit.tvm.cuda.gpu import Gpu
from convchain.emit.tvm.cuda.kernel import Context, CudaKernel
from convchain.emit.tvm.cuda.program import kernel_module
from convchain.emit.tvm.cuda.tiles import Product, Tile, Unit
from convchain.emit.tvm.cuda.winograd import Winograd
from convchain.emit.tvm.planning.fusion import Group
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import View
from convchain.ir import TensorType, ops
from convchain.ir.window import Window
from convchain.runtime.cuda_driver import Current, Graph, Stream

TILES_FOR_EACH_UNIT = 10
TIMED_CYCLES = 600_000  # a layer is repeated to fill about so many
CALL_SECONDS = 8e-6  # what it takes to launch a graph and wait for it
AGREEMENT = {"float16": 2e-3, "float32": 3e-5}
CYCLES_PER_SECOND = 1.75e9  # an H100's under load


@dataclass(frozen=True)
class Trial:
    layer: str
    product: Product
    tile: Tile
    is_winograd: bool
    seconds: float

    @classmethod
    def read(cls, layer, product, tile, *others):
        return cls(layer, Product(*product), Tile(Unit(tile[0]), *tile[1:]), *others)

    def expected_cycles(self, gpu, prices):
        transforms = costs.transforming(self.product, gpu, prices) if self.is_winograd else 0
        return costs.cycles(self.product, self.tile, gpu, prices) + transforms


def random_layer():
    """Like one of a real network, whose maps shrink as its channels grow."""
    level, batch = random.choice([0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 5]), random.choice([1, 1, 1, 4, 16, 16])
    size = random.choice([224, 320, 416, 512, 608]) >> level
    channels, filters = (random.choice([8, 16, 16, 16, 24, 32, 32, 32]) << level for _ in range(2))
    kernel, stride = random.choices([(3, 1), (1, 1), (3, 2)], [5, 5, 2])[0]
    if level == 0:
        return batch, size, 3, filters * 2, *random.choice([(3, 1), (3, 2), (7, 2)])
    return batch, size * stride, channels * (random.choice([1, 2]) if kernel == 1 else 1), filters, kernel, stride


def step_of(batch, size, channels, filters, kernel, stride, dtype):
    weight = np.random.default_rng(0).random((filters, channels, kernel, kernel), "f4") - 0.5
    x = ops.Input("x", TensorType((batch, channels, size, size), dtype))()
    window = Window.square(kernel, stride, kernel // 2)
    sums = ops.Conv((weight / weight[0].size ** 0.5).astype(dtype), np.zeros(filters, dtype), window)(x)
    y = ops.LeakyRelu(0.1)(sums)
    source = View.dense(x.shape, dtype, inner=1 if channels > 4 else None)
    return Step(Group(y, sums, [y]), [source], [], View.dense(y.shape, dtype, inner=1))


def promising(product, gpu, count, may_split=True):
    """For each unit, tiles that the model likes, but with some chance and at most two of one shape."""
    for unit in tiles.units(product.dtype, gpu):
        candidates = tiles.candidates(product, gpu, unit, may_split)
        ranked = sorted(candidates, key=lambda tile: costs.cycles(product, tile, gpu) * random.lognormvariate(0, 0.12))
        seen, varied = Counter(), []
        for tile in ranked:
            seen[shape := (tile.rows, tile.columns, tile.warps)] += 1
            varied += [tile] * (seen[shape] <= 2)
        yield from varied[:count]


def ways(step, context):
    """The product, tile and kernel writers of each."""
    layer = conv.ConvLayer(step.op, step.main_inputs[0].channels_last())
    for tile in promising(product := layer.product(context), context.gpu, TILES_FOR_EACH_UNIT):
        yield product, tile, conv.kernels(layer, tile)
    for winograd in Winograd.options(layer):
        for tile in promising(product := winograd.product(context), context.gpu, 1, may_split=False):
            yield product, tile, winograd.kernels(tile)


def measure(description):
    step, context = step_of(*description), Context(Gpu.of(target := targets.parse("cuda")), {})
    functions, planned = {}, []
    for product, tile, writers in ways(step, context):
        kernels = {f"kernel_{len(functions) + number}": CudaKernel(step, context) for number in range(len(writers))}
        functions |= {name: kernel.written_by(w) for (name, kernel), w in zip(kernels.items(), writers, strict=True)}
        planned.append((product, tile, kernels))
    with target:
        lowered = tvm.tirx.transform.LowerIntrin()(kernel_module(functions, context.gpu))
        module = tvm.get_global_func("target.build.cuda")(lowered, target)

    x, out = step.main_inputs[0].buffer, step.out.buffer
    noise = np.resize(np.random.default_rng(1).standard_normal(1 << 20, "f4").astype(x.dtype), x.size)
    trials, first = [], None
    with gpu_lock, Current(0):
        source = tvm.runtime.tensor(noise, tvm.cuda())
        for product, tile, kernels in planned:
            repeats = min(math.ceil(TIMED_CYCLES / costs.cycles(product, tile, context.gpu)) + 1, 30)
            seconds, values = timed(module, kernels, {x: source}, out, repeats)
            first = values if first is None else first
            if not np.linalg.norm(values - first) <= AGREEMENT[out.dtype] * np.linalg.norm(first):
                raise ArithmeticError(f"{description} on {tile!r} gives other values than on {planned[0][1]!r}")
            trials.append(Trial(str(description), product, tile, product.groups > 1, seconds))
    return trials


def timed(module, kernels, tensors, out, repeats):
    """The seconds of a layer among others in a CUDA graph, and the last of its results."""
    stream, launches = Stream(0), []
    for name, kernel in kernels.items():
        for buffer in {view.buffer for _, view in kernel.arguments} - set(tensors):
            tensors[buffer] = tvm.runtime.empty([buffer.size], buffer.dtype, tvm.cuda())
            if buffer.value is not None:
                tensors[buffer].copyfrom(buffer.value.ravel())
        addresses = [ctypes.c_void_p(tensors[view.buffer].data_ptr()) for _, view in kernel.arguments]
        launches.append(partial(module[name], *addresses, kernel.blocks, kernel.threads, kernel.shared_bytes))
    tvm.cuda().sync()
    with tvm_ffi.use_raw_stream(tvm.cuda(), stream.handle):
        for launch in launches:  # which loads the kernels
            launch()
        graph = Graph(stream, lambda: [launch() for launch in launches * repeats])

    moments = []
    for _ in range(5):
        stream.synchronise()
        moments.append(time.perf_counter())
        graph.launch()
    count = min(out.size, 1 << 14)
    tail = stream.fetch(tensors[out].data_ptr() + (out.size - count) * out.item_size, count * out.item_size)
    return (np.diff(moments).min() - CALL_SECONDS) / repeats, tail.view(out.dtype).astype("f4")


def fit(trials, gpu):
    """Errors count most among the fastest tiles of a layer, and less where they are the same for all of them."""
    _, layer = np.unique([trial.layer for trial in trials], return_inverse=True)
    members = [np.flatnonzero(layer == number) for number in range(layer.max() + 1)]
    cycles = np.array([trial.seconds for trial in trials]) * CYCLES_PER_SECOND
    best = np.array([cycles[own].min() for own in members])
    weights, start = (best[layer] / cycles) ** 2, np.log(astuple(costs.PRICES))

    def expected(prices):
        return np.array([trial.expected_cycles(gpu, prices) for trial in trials])

    def residuals(logarithms):
        errors = np.log(expected(costs.Prices(*np.exp(logarithms).tolist())) / cycles)
        common = np.bincount(layer, errors * weights) / np.bincount(layer, weights)
        return np.concatenate([(errors - 0.7 * common[layer]) * weights, 0.12 * (logarithms - start)])

    fitted = costs.Prices(*(float(f"{price:.3g}") for price in np.exp(least_squares(residuals, start, max_nfev=15).x)))
    print(f"{len(trials)} times of {len(members)} layers.")
    for name, prices in (("Today's", costs.PRICES), ("Fitted", fitted)):
        guesses = expected(prices)
        losses = np.array([cycles[own[guesses[own].argmin()]] for own in members]) / best - 1
        print(f"{name} prices pick a tile {losses.mean():.1%} slower than the best tried, at worst {losses.max():.0%}.")
    return fitted


def share_lock(lock):
    global gpu_lock
    gpu_lock = lock


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("times", type=Path)
    parser.add_argument("--layers", type=int, default=0, help="how many more to measure, each in both precisions")
    parser.add_argument("--arch", type=int, default=90, help="of the GPU that gave the times")
    options = parser.parse_args()

    if options.layers:
        layers = [(*layer, dtype) for layer in {random_layer() for _ in range(options.layers)} for dtype in AGREEMENT]
        # Many processes compile, and one at a time uses the GPU.
        processes = multiprocessing.get_context("spawn")  # a forked one cannot use CUDA if its parent has
        with processes.Pool(initializer=share_lock, initargs=[processes.Lock()]) as pool:
            for measured in pool.imap_unordered(measure, layers):
                with options.times.open("a") as file:
                    file.writelines(f"{json.dumps(astuple(trial))}\n" for trial in measured)
    trials = [Trial.read(*json.loads(line)) for line in options.times.read_text().splitlines()]
    print(asdict(fit(trials, Gpu.typical(options.arch))))


if __name__ == "__main__":
    main()
