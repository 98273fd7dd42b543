"""Checks CUDA modules on this machine's GPU, and times them beside PyTorch with cuDNN, and TensorRT if installed.

    python benchmarks/cuda_speed.py yolov3.cfg yolov4.cfg yolov4-tiny.cfg

Needs the `cuda` extra and PyTorch. Weights are seeded. PyTorch runs the same graph, batch norm folded, with
`cudnn.benchmark` and without TF32, in the faster of its two memory formats. Each case prints:

    network   up to the head, with inputs and outputs on the GPU
    run       the same from NumPy arrays to NumPy arrays, by Runner.run
    detect    at batch 1, from a decoded photo to boxes, with 100 scores above the threshold

The exit status is 1 if any values differ, or if the time runs out.
"""

import argparse
import itertools
import multiprocessing
import signal
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import tvm
from cuda_peers import TensorRt, Torch, recorded, timed

import convchain
from convchain import cuda_toolkit
from convchain.artifact.precisions import PRECISIONS
from convchain.ir.rewrites import half_precision
from convchain.ir.samples import sample_inputs
from convchain.options import Options
from convchain.runtime.photo_inputs import photo_inputs
from convchain.verification.comparison import overall_errors

PHOTO = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
CANDIDATES = 100
ON_GPU = ["fp32", "fp16"]
DETECTING_HEADS = ("boxes", "nms")
PROCESSES = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Case:
    cfg: Path
    size: str
    precision: str
    batch: int
    folder: Path

    @property
    def heads(self):
        return ("raw", *DETECTING_HEADS) if self.batch == 1 else ("raw",)

    def load(self, head="raw", **options):
        return convchain.load(self.cfg, random_weights=True, head=head, size=self.size, batch=self.batch, **options)

    def path(self, name):
        return self.folder / f"{self} {name}"

    def convert(self, head):
        options = {} if head == "raw" else {"conf": self._threshold()}
        self.load(head, **options).to_tvm(
            self.path(f"{head}.so"), target="cuda", precision=self.precision, verify=False
        )

    def _threshold(self):
        """Seeded weights would let either no score or nearly all of them through."""
        model = self.load("boxes")
        scores = model.run(photo_inputs(model.metadata, PHOTO, Options())[0])["scores"]
        return float(np.sort(scores, axis=None)[-CANDIDATES - 1 :][0])

    def __str__(self):
        return f"{self.cfg.stem} {self.precision} batch {self.batch}"


def measure(case, options):
    """Prints the case's figures, and says whether its values are right."""
    model, gpu, seconds = case.load(), tvm.cuda(), options.seconds
    inputs = sample_inputs(model.graph, {})
    runner = convchain.Runner(case.path("raw.so"))
    expected = Torch(model.graph, inputs, options.torch_device, torch.contiguous_format).run()
    runner.run({name: 1 - x for name, x in inputs.items()})  # so that the call which counts is a replay
    pairs = zip(runner.run(inputs).values(), expected, strict=True)
    error = max(overall_errors(got, want.cpu().numpy()).max() for got, want in pairs)
    print(f"{case}: error {error:.1e}")

    graph = half_precision(model.graph) if case.precision == "fp16" else model.graph
    peers = [Torch(graph, inputs, options.torch_device, way) for way in (torch.contiguous_format, torch.channels_last)]
    eager = min(timed(peer.run, peer.wait, seconds) for peer in peers)
    replays = {peer: timed(peer.recorded(peer.run), peer.wait, seconds) for peer in peers}
    best = min(replays, key=replays.get)
    report("network", network_time(case, inputs, seconds), {"PyTorch": eager, "PyTorch in a CUDA graph": replays[best]})
    from_host = timed(best.from_host(inputs), best.wait, seconds)
    report("run", timed(lambda: runner.run(inputs), gpu.sync, seconds), {"PyTorch in a CUDA graph": from_host})

    for head in case.heads[1:]:
        detect = convchain.Runner(case.path(f"{head}.so")).detect
        report(f"detect, --head {head}", timed(lambda detect=detect: detect(PHOTO), gpu.sync, seconds), {})
    if options.layers:
        print_layers(runner.time_layers(inputs), best.layer_times(seconds / 50))
    return error <= PRECISIONS[case.precision].tolerance


def measure_tensorrt(case, seconds):
    """The engine is built by another process, which can be stopped when the time is up."""
    model, plan = case.load(), case.path("raw.plan")
    onnx_file = model.to_onnx(case.path("raw.onnx"), precision=case.precision, verify=False)
    with PROCESSES.Pool(1) as pool:
        pool.apply(TensorRt.build, (onnx_file, plan))
    inputs = sample_inputs(model.graph, {})
    engine = TensorRt(plan, model.graph, inputs)
    theirs = timed(recorded(engine.run), torch.cuda.synchronize, seconds)
    report(str(case), network_time(case, inputs, seconds), {"TensorRT in a CUDA graph": theirs})


def network_time(case, inputs, seconds):
    gpu = tvm.cuda()
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(case.path("raw.so"))), gpu)["main"]
    on_gpu = [tvm.runtime.tensor(x, gpu) for x in inputs.values()]
    return timed(lambda: main(*on_gpu), gpu.sync, seconds)


def report(what, ours, peers):
    theirs = "".join(f"   {name} {ms:.3f} ms ({ms / ours:.2f}x)" for name, ms in peers.items())
    print(f"    {what:22}{ours:8.3f} ms{theirs}", flush=True)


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


def compare(options, folder):
    settings = itertools.product(options.cfgs, [options.size], options.precisions, options.batches, [folder])
    cases = list(itertools.starmap(Case, settings))
    # All conversions end before any timing starts.
    with PROCESSES.Pool(options.jobs) as pool:
        pool.starmap(Case.convert, [(case, head) for case in cases for head in case.heads], chunksize=1)
    if wrong := [str(case) for case in cases if not measure(case, options)]:
        sys.exit(f"Wrong values: {', '.join(wrong)}")
    if not find_spec("tensorrt"):
        print("TensorRT is not installed.")
        return
    print("Beside TensorRT, which comes last since it takes minutes to build an engine:")
    for case in sorted(cases, key=lambda case: (case.batch, case.precision)):
        measure_tensorrt(case, options.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cfgs", nargs="*", type=Path, default=[Path(__file__).parent.parent / "models/shapes/shapes.cfg"]
    )
    parser.add_argument("--size", default="416")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--precisions", nargs="+", choices=ON_GPU, default=ON_GPU)
    parser.add_argument("--layers", action="store_true", help="also time each layer")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each timing")
    parser.add_argument("--minutes", type=float, default=8, help="after which it stops")
    parser.add_argument("--jobs", type=int, default=min(multiprocessing.cpu_count(), 6), help="conversions at once")
    parser.add_argument("--torch-device", default="cuda", help="cpu, to try this script on the emulated GPU")
    options = parser.parse_args()
    if reason := cuda_toolkit.why_no_gpu():
        sys.exit(f"There is no GPU to run on: {reason}.")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(f"{tvm.cuda().device_name}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")

    signal.signal(signal.SIGALRM, lambda *_: sys.exit("Out of time. Give fewer models, or more --minutes."))
    signal.alarm(round(60 * options.minutes))
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        compare(options, Path(folder))


if __name__ == "__main__":
    main()
