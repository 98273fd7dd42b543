"""`convchain bench`: how long an artifact takes, with NumPy arrays in and out."""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from convchain.errors import ConvchainError
from convchain.ir.dims import Expr, substitute
from convchain.ir.images import channels_first
from convchain.ir.samples import sample_arrays
from convchain.ir.signature import check_sizes
from convchain.options import Options, Size, StrPath
from convchain.runtime import Runner
from convchain.system.progress import Progress, silent

REPORT_VERSION = 1

_FEWEST_RUNS = 3
_WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class LayerTiming:
    label: str
    ms: float


@dataclass(frozen=True)
class Timing:
    artifact: str
    shapes: dict[str, tuple[int, ...]]
    threads: int | None  # None: one for each core
    runs: int
    median_ms: float
    best_ms: float
    samples_per_second: float
    gflops: float | None  # per second, as if convolutions were done directly; None if the artifact does not say
    layers: Sequence[LayerTiming] = ()  # one for each kernel, if asked for

    def speedup_over(self, other: Timing) -> float:
        return other.median_ms / self.median_ms

    def to_json(self, against: Timing | None = None) -> str:
        comparison = {"against": asdict(against), "speedup": self.speedup_over(against)} if against else {}
        return json.dumps({"format_version": REPORT_VERSION, **asdict(self), **comparison}, indent=2)


def bench(
    artifact: StrPath,
    *,
    threads: int | None = None,
    device: int | None = None,
    seconds: float = 2.0,
    size: Size | None = None,
    batch: int | str | None = None,
    layers: bool = False,
    progress: Progress = silent,
) -> Timing:
    """Run the artifact on a seeded input for about `seconds`. `size` and `batch` are for dynamic artifacts."""
    if not 0 <= seconds < float("inf"):
        raise ConvchainError(f"--seconds must be 0 or more, not {seconds}.")
    progress(f"Timing {artifact}", 0, 0)
    runner = Runner(artifact, threads, device)
    sizes = _sizes(runner, Options.parse(size=size, batch=batch))
    inputs = sample_arrays(runner.inputs, sizes)

    def durations(fewest: int, budget: float) -> list[float]:
        taken: list[float] = []
        end = time.perf_counter() + budget
        while (start := time.perf_counter()) < end or len(taken) < fewest:
            runner.run(inputs)
            taken.append(time.perf_counter() - start)
        return taken

    durations(1, seconds * _WARM_UP_SHARE)
    taken = durations(_FEWEST_RUNS, seconds)
    median, samples = statistics.median(taken), next((len(x) for x in inputs.values() if x.ndim), 1)
    return Timing(
        artifact=str(artifact),
        shapes={name: x.shape for name, x in inputs.items()},
        threads=threads,
        runs=len(taken),
        median_ms=1e3 * median,
        best_ms=1e3 * min(taken),
        samples_per_second=samples / median,
        gflops=2e-9 * substitute(runner.metadata.multiply_adds, sizes) / median or None,
        layers=[LayerTiming(label, 1e3 * taken) for label, taken in runner.time_layers(inputs)] if layers else [],
    )


def _sizes(runner: Runner, options: Options) -> dict[str, int]:
    """A value for each symbol: the user's, else the model's own, else a batch of 1."""
    shapes = [x.shape for x in runner.inputs.values() if x.shape]
    sizes = {str(shape[0]): 1 for shape in shapes if isinstance(shape[0], Expr)} | dict(runner.metadata.default_sizes)
    wanted = [(shape[0], options.batch) for shape in shapes if options.batch]
    if options.size:
        image = next((shape for shape in shapes if len(shape) == 4), None)
        if image is None or isinstance(options.size, str):
            raise ConvchainError("--size must be numbers here, and needs an input of [N, C, H, W].")
        wanted += zip(channels_first(image)[:1:-1], options.size, strict=True)
    for dim, value in wanted:
        if isinstance(value, str) or (isinstance(dim, int) and dim != value):
            raise ConvchainError(f"{runner.path} cannot take {value} where its input has {dim}.")
        if isinstance(dim, Expr):
            sizes[str(dim)] = value
    if any(isinstance(dim, Expr) and str(dim) not in sizes for shape in shapes for dim in shape):
        raise ConvchainError(f"{runner.path} leaves its input's size open. Give one with --size.")
    check_sizes(sizes, runner.metadata.size_rules)
    return sizes
