"""Checks CUDA modules on this machine's GPU, and times them beside PyTorch with cuDNN.

    python benchmarks/cuda_speed.py yolov3.cfg yolov4.cfg yolov4-tiny.cfg

Needs the `cuda` extra and PyTorch. Weights are seeded, and both sides stop before the head. PyTorch runs the same
graph, batch norm folded, with `cudnn.benchmark` and without TF32, in the faster of its two memory formats. Inputs and
outputs stay on the GPU. The exit status is 1 if any values differ.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import tvm
from torch.nn import functional

import convchain
from convchain import cuda_toolkit
from convchain.comparison import overall_errors
from convchain.ir import ops
from convchain.ir.rewrites import half_precision
from convchain.ir.samples import sample_inputs
from convchain.verify import TOLERANCES

ROUNDS = 5
LAYER_REPEATS = 10  # in one graph, since a single layer takes less time than a launch
PLAIN_OPS = {
    ops.Add: torch.add,
    ops.Mul: torch.mul,
    ops.Mish: functional.mish,
    ops.Sigmoid: torch.sigmoid,
}


@dataclass(frozen=True)
class Case:
    cfg: Path
    size: str
    precision: str
    batch: int

    def load(self):
        return convchain.load(self.cfg, random_weights=True, head="raw", size=self.size, batch=self.batch)

    def convert(self, path):
        """At batch 1 this also verifies the module against the NumPy reference."""
        return self.load().to_tvm(path, target="cuda", precision=self.precision, verify=self.batch == 1)

    def __str__(self):
        return f"{self.cfg.stem} {self.precision} batch {self.batch}"


class Torch:
    def __init__(self, graph, inputs, device, memory_format):
        self.graph, self.device = graph, device

        def tensor(array):
            on_device = torch.tensor(array, device=device)
            return on_device.contiguous(memory_format=memory_format) if array.ndim == 4 else on_device

        self.values = {node: tensor(inputs[name]) for name, node in graph.inputs.items()}
        self.steps = {node: self._function(node, tensor) for node in graph.nodes if node not in self.values}

    def run(self, nodes=None):
        for node in nodes or self.steps:
            self.values[node] = self.steps[node](*(self.values[x] for x in node.inputs))
        return [self.values[node] for node in self.graph.outputs.values()]

    def wait(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def recorded(self, work):
        if self.device != "cuda":
            return work
        self.run()  # cuDNN must have chosen its kernels by then
        self.wait()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would collect garbage for every layer
            graph.capture_begin()
            work()
            graph.capture_end()
        return graph.replay

    def layer_times(self, seconds):
        times = Counter()
        for layer, group in itertools.groupby(self.steps, key=lambda node: node.origin.layer):
            nodes = list(group) * LAYER_REPEATS
            times[layer] += (
                timed(self.recorded(lambda nodes=nodes: self.run(nodes)), self.wait, seconds) / LAYER_REPEATS
            )
        return times

    @staticmethod
    def _function(node, tensor):
        match op := node.op:
            case ops.Conv(weight, bias, window, groups) if all(before == after for before, after in window.pads):
                settings = tensor(weight), tensor(bias), window.strides, [pad for pad, _ in window.pads]
                return lambda x: functional.conv2d(x, *settings, window.dilations, groups)
            case ops.MaxPool(window):
                # PyTorch pads both sides alike. Rounding up and cropping make up for that without a copy.
                settings, (height, width) = (window.kernel, window.strides, [p for p, _ in window.pads]), node.shape[2:]
                if window.strides == (1, 1) and any(before != after for before, after in window.pads):
                    pads = [*window.pads[1], *window.pads[0]]
                    return lambda x: functional.max_pool2d(functional.pad(x, pads, value=-torch.inf), window.kernel, 1)
                return lambda x: functional.max_pool2d(x, *settings, ceil_mode=True)[:, :, :height, :width]
            case ops.LeakyRelu(slope):
                return lambda x: functional.leaky_relu(x, slope)
            case ops.Upsample(factors):
                return lambda x: functional.interpolate(x, scale_factor=factors)
            case ops.Concat(axis):
                return lambda *parts: torch.cat(parts, axis)
            case ops.Slice(axis, start, length, 1):
                return lambda x: x.narrow(axis, start, length)
            case ops.Cast(dtype):
                return lambda x: x.to(getattr(torch, dtype))
            case ops.Constant(value):
                return lambda constant=tensor(value): constant  # noqa: B008
        return PLAIN_OPS.get(type(op)) or sys.exit(f"{node.origin}: this script has no PyTorch form of this {node}.")


def timed(work, wait, seconds):
    """The median of several rounds, in ms for one call."""

    def round_of(calls):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    round_of(2)
    calls = max(round(seconds / ROUNDS / round_of(2)), 1)
    return 1e3 * statistics.median(round_of(calls) for _ in range(ROUNDS))


def measure(case, path, options):
    """Prints the case's figures, and says whether its values are right."""
    model, gpu = case.load(), tvm.cuda()
    inputs = sample_inputs(model.graph, {})
    runner = convchain.Runner(path)
    expected = Torch(model.graph, inputs, options.torch_device, torch.contiguous_format).run()
    runner.run({name: 1 - x for name, x in inputs.items()})  # so that the call which counts is a replay
    pairs = zip(runner.run(inputs).values(), expected, strict=True)
    error = max(overall_errors(got, want.cpu().numpy()).max() for got, want in pairs)

    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), gpu)["main"]
    on_gpu = [tvm.runtime.tensor(x, gpu) for x in inputs.values()]
    ours = timed(lambda: main(*on_gpu), gpu.sync, options.seconds)

    graph = half_precision(model.graph) if case.precision == "fp16" else model.graph
    peers = [Torch(graph, inputs, options.torch_device, way) for way in (torch.contiguous_format, torch.channels_last)]
    eager = min(timed(peer.run, peer.wait, options.seconds) for peer in peers)
    replays = {peer: timed(peer.recorded(peer.run), peer.wait, options.seconds) for peer in peers}
    replayed = min(replays.values())
    print(
        f"{case!s:32} error {error:.1e}  convchain {ours:8.3f} ms  PyTorch {eager:8.3f} ms ({eager / ours:.2f}x)  "
        f"under a CUDA graph {replayed:8.3f} ms ({replayed / ours:.2f}x)",
        flush=True,
    )
    if case.batch == options.batches[0]:
        print_layers(runner.time_layers(inputs), min(replays, key=replays.get).layer_times(options.seconds / 50))
    return error <= TOLERANCES[case.precision]


def print_layers(kernels, theirs):
    """A fused layer, such as a shortcut, counts with its convolution. Our times include that of reading the clock."""
    ours, methods = Counter(), {}
    for label, seconds in kernels:
        layer, _, what = label.partition(" ")
        ours[layer] += 1e3 * seconds
        methods.setdefault(layer, []).append(what.partition("]")[2].strip() or what)
    print(f"    {'layer':16} {'convchain':>10} {'PyTorch':>10}  (microseconds)")
    for layer in theirs | ours:
        print(
            f"    {layer:16} {1e3 * ours[layer]:10.1f} {1e3 * theirs[layer]:10.1f}  {', '.join(methods.get(layer, []))}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cfgs", nargs="*", type=Path, default=[Path(__file__).parent.parent / "models/shapes/shapes.cfg"]
    )
    parser.add_argument("--size", default="416")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--precisions", nargs="+", choices=list(TOLERANCES), default=list(TOLERANCES))
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    parser.add_argument("--jobs", type=int, default=min(multiprocessing.cpu_count(), 6), help="conversions at once")
    parser.add_argument("--torch-device", default="cuda", help="cpu, to try this script on the emulated GPU")
    options = parser.parse_args()
    if reason := cuda_toolkit.why_no_gpu():
        sys.exit(f"There is no GPU to run on: {reason}.")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(f"{tvm.cuda().device_name}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")

    settings = itertools.product(options.cfgs, [options.size], options.precisions, options.batches)
    cases = list(itertools.starmap(Case, settings))
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        # All conversions end before any timing starts.
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            paths = list(pool.map(Case.convert, cases, (Path(folder) / f"{n}.so" for n in range(len(cases)))))
        wrong = [str(case) for case, path in zip(cases, paths, strict=True) if not measure(case, path, options)]
    sys.exit(f"Wrong values: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
