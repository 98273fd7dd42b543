"""Builds a graph for a GPU, and runs the module on the emulator under AddressSanitizer."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import cuda_resources
from convchain.ir import reference
from convchain.ir.dims import substitute
from tests.support import normal

# As a share of the largest value. Half precision rounds inputs, weights and results to 5e-4 each.
TOLERANCE = {"fp32": 2e-5, "fp16": 3e-3}


class DeviceFault(Exception):
    """The emulator or AddressSanitizer stopped the run."""


class Built:
    def __init__(self, graph, arch, precision="fp32", sizes=None):
        self.graph, self.arch, self.precision, self.sizes = graph, arch, precision, sizes or {}
        self.program, self.executable = cuda_resources.built(graph, arch, precision, self.sizes)
        self.source = cuda_resources.source_of(self.executable)
        self.labels = self.program.storage.labels

    def sample(self, seed, sizes=None):
        return {
            name: normal(*(substitute(dim, sizes or self.sizes) for dim in x.shape), seed=100 * seed + number)
            for number, (name, x) in enumerate(self.graph.inputs.items())
        }

    def run(self, emulator, folder, samples, edit=str):
        """The outputs for each sample. `edit` changes the kernels' source. The emulator writes its log to `events`."""
        path = folder / "module.so"
        self.executable.export_library(str(path))
        (folder / "image").write_bytes(emulator.compiled(edit(self.source), self.arch))
        files = [folder / f"sample_{number}.npz" for number in range(len(samples))]
        for file, sample in zip(files, samples, strict=True):
            np.savez(file, *sample.values())
        (folder / "extents").write_text("".join(line for sample in samples for line in self._extents(sample)))

        settings = {"EMULATOR_EXTENTS": str(folder / "extents"), "EMULATOR_LOG": str(folder / "events")}
        environment = emulator.environment(self.arch, sanitized=True) | settings
        command = [sys.executable, Path(__file__).with_name("caller.py"), path, folder / "image", *files]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if process.returncode:
            raise DeviceFault(process.stderr[:6000])
        return [list(np.load(file.with_suffix(".out.npz")).values()) for file in files]

    def check(self, emulator, folder, samples=None, edit=str):
        """By default with two samples: the second is a replay, in which threads take turns the other way round."""
        samples = samples or [self.sample(0), self.sample(1)]
        for sample, outputs in zip(samples, self.run(emulator, folder, samples, edit), strict=True):
            for (name, want), got in zip(reference.run(self.graph, sample).items(), outputs, strict=True):
                scale = np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype.kind == "f" else 0
                limit = TOLERANCE[self.precision] * scale
                np.testing.assert_allclose(got, want, rtol=0, atol=limit, err_msg=name, strict=True)

    def _extents(self, sample):
        """For each kernel that a call runs, the bytes of each tensor before and after its pointer."""
        pairs = (zip(x.shape, sample[name].shape, strict=True) for name, x in self.graph.inputs.items())
        sizes = {str(dim): extent for shape in pairs for dim, extent in shape}
        copies = [launch for _, launch in self.program.copies]
        for launch in [*copies[: len(sample)], *self.program.launches, *copies[len(sample) :]]:
            sides = ((dim, x.buffer.item_size) for x in launch.views for dim in (x.offset, x.buffer.size - x.offset))
            yield " ".join(str(substitute(dim, sizes) * item_size) for dim, item_size in sides) + "\n"
