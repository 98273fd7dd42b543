"""NVIDIA's own compilers, where they are installed. `.ci/real-nvcc` installs them, and asks for every variant."""

import itertools
import os
import shutil

import pytest
from tvm.target import Target

from benchmarks import cuda_resources
from convchain import cuda_toolkit
from convchain.emit.tvm.cuda import conv, tiles
from convchain.ir import ops
from convchain.ir.window import Window
from tests.emit.tvm.cuda import variants
from tests.emit.tvm.cuda.harness import Built
from tests.support import graph_of, placeholder

EVERYTHING = "CONVCHAIN_ALL_CUDA_VARIANTS" in os.environ
PRECISIONS = ["fp32", "fp16"]

needs_nvcc = pytest.mark.skipif(not EVERYTHING and not shutil.which("nvcc"), reason="nvcc is not installed")


def programs():
    if not EVERYTHING:
        return [
            ("tiles_of", 90, "wgmma", 64, variants.TILE_STEP),
            ("windows", 75, "fp32"),
            ("windows", 90, "fp16"),
            ("selections", 86),
        ]
    units = {75: ["fma", "mma"], 86: ["fma", "mma"], 90: list(tiles.Unit)}
    return [
        *(("tiles_of", arch, unit, channels) for arch in units for unit in units[arch] for channels in (40, 5)),
        *itertools.product(["windows"], cuda_resources.ARCHS, PRECISIONS),
        *itertools.product(["winograd", "maps", "selections"], cuda_resources.ARCHS),
    ]


@needs_nvcc
@pytest.mark.parametrize("program", programs(), ids=lambda program: "-".join(map(str, program)))
def test_kernels_fit_the_gpu_and_spill_nothing(tmp_path, program):
    name, arch, *others = program
    built = getattr(variants, name)(arch, *others)
    assert (
        cuda_resources.faults(built.program, cuda_resources.compile_with_nvcc(built.source, arch, tmp_path), arch) == []
    )


@needs_nvcc
@pytest.mark.parametrize(
    ("text", "replacement", "fault"),
    [
        ("float* tensor_", "float* __restrict__ tensor_", "has_invariant_loads"),
        ("wgmma.fence.sync.aligned;", "", "mends_wgmma"),
    ],
)
def test_a_planted_fault_shows_in_what_nvcc_makes(tmp_path, text, replacement, fault):
    x = placeholder(1, 64, 7, 10)
    built = variants.on_one_tile(x, variants.convolution(x, 32, Window.square(1)), "wgmma tf32")
    usages = cuda_resources.compile_with_nvcc(built.source.replace(text, replacement), 90, tmp_path)
    assert any(f"{fault}=True" in line for line in cuda_resources.faults(built.program, usages, 90))


@pytest.mark.skipif(not EVERYTHING and not shutil.which("nvdisasm"), reason="nvdisasm is not installed")
def test_the_main_loop_has_at_most_three_other_instructions_for_each_product(tmp_path):
    tile = tiles.Tile(tiles.Unit.MMA, 64, 64, 32, 32, slices=2, chunks=8, item_size=2, stages=3, resident=2)
    x = placeholder(1, 256, 26, 26)
    graph = graph_of([x], [variants.convolution(x, 64, Window.square(3, pad=1))])
    built = variants.built_with([lambda layer, context: conv.kernels(layer, tile)], graph, 86, "fp16")
    cuda_resources.compile_with_nvcc(built.source, 86, tmp_path)
    (loop,) = [loop for loop in cuda_resources.main_loops(tmp_path).values() if loop.multiplier == "HMMA"]
    assert loop.multiplies == 16 and loop.others <= 47


@needs_nvcc
def test_fast_math_leaves_division_and_roots_exact(tmp_path):
    x = placeholder(7)
    cuda_resources.compile_with_nvcc(
        Built(graph_of([x], [ops.Floor()(ops.Sqrt()(x) / ops.Round()(x))]), 90).source, 90, tmp_path
    )
    instructions = (tmp_path / "kernels.ptx").read_text()
    assert "div.rn" in instructions and "sqrt.rn" in instructions and "approx" not in instructions


@pytest.mark.skipif(not EVERYTHING, reason="it needs the cuda extra")
@pytest.mark.parametrize("arch", ["sm_75", "sm_87", "sm_90a", "sm_120a"])
def test_the_cuda_extra_compiles_a_portable_module_for_later_gpus(tmp_path, monkeypatch, arch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cuda_toolkit.compiler() == "nvrtc"
    with Target({"kind": "cuda", "arch": arch}):
        for built in (variants.windows(75, "fp16"), variants.maps(75), variants.selections(75)):
            assert cuda_toolkit.compile_kernels(built.source).startswith(b"\x7fELF")
