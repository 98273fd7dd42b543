"""Compiles models' CUDA kernels with nvcc, and checks them against each GPU's limits. It needs no GPU.

    python -m benchmarks.cuda_compile yolov3.cfg yolov4.cfg yolov4-tiny.cfg

It needs nvcc and nvdisasm. For each convolution's main loop it prints the SASS instructions that multiply, and the
others. Weights are seeded. The exit status is 1 if a kernel takes too many threads or too much shared memory, uses
local memory (as it does to spill registers), has loads that may move above its wait, or has `wgmma` that ptxas mends.
"""

import argparse
import itertools
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import convchain
from benchmarks import cuda_resources as resources


def print_loops(program, loops):
    """Layers with the same tile and the same counts share a line."""
    pairs = zip(program.storage.labels, program.launches, strict=True)
    tiles = ((re.search(r"[a-z][a-z0-9 ]* \d+x\d+x\d+", label), launch) for label, launch in pairs)
    layers = Counter((tile[0], loops[launch.name]) for tile, launch in tiles if tile and launch.name in loops)
    for (tile, loop), count in layers.most_common():
        print(
            f"    {count:3} layers, {tile:22} {loop.multiplies:4} {loop.multiplier:5} and {loop.others:3} others: "
            f"{loop.others / loop.multiplies:5.2f} for each"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--archs", type=int, nargs="+", choices=resources.ARCHS, default=resources.ARCHS)
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp32", "fp16"])
    parser.add_argument("--batch", type=int)
    options = parser.parse_args()

    failed = False
    for path in options.models:
        model = convchain.load(path, random_weights=True, batch=options.batch)
        sizes = {name: model.metadata.default_sizes[name] for name in model.graph.symbols}
        for arch, precision in itertools.product(options.archs, options.precisions):
            program, executable = resources.built(model.graph, arch, precision, sizes)
            source, start = resources.source_of(executable), time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                usages = resources.compile_with_nvcc(source, arch, Path(folder))
                loops = resources.main_loops(Path(folder))
            launches, faults = program.launches, resources.faults(program, usages, arch)
            print(
                f"{path} sm_{arch} {precision}: {len(launches)} launches of {len(usages)} kernels, "
                f"up to {max(usage.registers for usage in usages.values())} registers and "
                f"{max(launch.shared_bytes for launch in launches) >> 10} KiB shared, "
                f"{len(faults)} faults, compiled in {time.perf_counter() - start:.0f} s",
                *faults,
                sep="\n    ",
                flush=True,
            )
            print_loops(program, loops)
            failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
