"""The generated device code, run against the reference with its real launches, under AddressSanitizer."""

import re

import numpy as np
import pytest

import convchain
from convchain.ir import Window, ops
from tests.emit.tvm.cuda import variants
from tests.emit.tvm.cuda.harness import Built
from tests.emit.tvm.cuda.real_gpu import IS_REAL
from tests.support import SHAPES, normal, placeholder


@pytest.mark.parametrize(
    ("arch", "unit", "channels"),
    [
        (86, "fma", 40),
        (75, "fma", 5),
        (75, "mma", 40),
        (87, "mma", 5),
        (90, "wgmma", 64),
        (90, "tf32", 40),
        (90, "wgmma tf32", 40),
    ],
)
def test_tiles(emulator, tmp_path, arch, unit, channels):
    built = variants.tiles_of(arch, unit, channels, variants.TILE_STEP)
    assert any(label.endswith("sums") for label in built.labels)
    built.check(emulator, tmp_path)


@pytest.mark.parametrize("unit", ["tf32", "wgmma tf32"])
def test_tensor_cores_keep_the_accuracy_and_range_of_float32(emulator, tmp_path, unit):
    """Terms of one sign would show sums that are rounded toward zero. Plain TF32 would be off by 5e-6 or more."""
    x, weight = placeholder(1, 4608, 1, 4), np.abs(normal(8, 4608, 1, 1))
    built = variants.on_one_tile(x, ops.Conv(weight, np.zeros(8, "f4"), Window.square(1))(x), unit)
    sample = np.abs(built.sample(0)["x"]) * np.float32([1, 1e30, 1e-30, np.nan])
    ((got,),) = built.run(emulator, tmp_path, [{"x": sample}])
    want = weight[:, :, 0, 0].astype("f8") @ sample[0, :, 0]
    np.testing.assert_allclose(got[0, :, 0], want, rtol=1e-6)


@pytest.mark.parametrize("unit", ["wgmma", "wgmma tf32"])
def test_a_kernel_for_wgmma_also_runs_on_gpus_without_it(emulator, tmp_path, unit):
    def as_compiled_for_later_gpus(source):
        assert "defined(__CUDA_ARCH_FEAT_SM90_ALL)" in source
        return source.replace("defined(__CUDA_ARCH_FEAT_SM90_ALL)", "0")

    x = placeholder(1, 24, 7, 10)
    built = variants.on_one_tile(x, variants.convolution(x, 35, Window.square(3, pad=1)), unit)
    built.check(emulator, tmp_path, edit=as_compiled_for_later_gpus)


@pytest.mark.parametrize(("arch", "precision"), [(75, "fp32"), (90, "fp16"), (72, "fp16")])
def test_windows(emulator, tmp_path, arch, precision):
    variants.windows(arch, precision).check(emulator, tmp_path)


def test_winograd_at_several_sizes(emulator, tmp_path):
    built = variants.winograd(90)
    built.check(
        emulator, tmp_path, [built.sample(0), built.sample(1, {"n": 1, "h": 3}), built.sample(2, {"n": 3, "h": 12})]
    )


def test_maps(emulator, tmp_path):
    variants.maps(90).check(emulator, tmp_path)


def test_selections(emulator, tmp_path):
    built = variants.selections(90)
    special = built.sample(1, {"count": 37})
    special["x"][0, :6, 0] = [-0.0, 0.0, np.inf, -np.inf, 0.0, -0.0]
    special["kinds"][0] = -9  # no candidate at all
    built.check(emulator, tmp_path, [built.sample(0), special])


def test_a_whole_detector_replays_as_one_graph(emulator, tmp_path):
    model = convchain.load(SHAPES / "shapes.cfg", head="nms", size=(64, 32), conf=1e-4)
    built = Built(model.graph, 87)
    samples = [{"input": np.abs(built.sample(seed)["input"])} for seed in (0, 1)]
    assert all(model.run(sample)["detections"][0, 0, 4] > 0 for sample in samples)
    built.check(emulator, tmp_path, samples)
    first_call = ["kernel"] * (len(built.labels) + 2)
    if not IS_REAL:
        launches = re.findall(r"(kernel|graph)\n", (tmp_path / "events").read_text())
        assert launches == [*first_call, "kernel", "graph", "kernel"]
