"""The choice of kernels, the limits, and the way from the command to a GPU."""

import json
import subprocess
import sys

import pytest

import convchain
from convchain import cuda_toolkit
from convchain.emit.tvm.cuda import costs, tiles
from convchain.emit.tvm.cuda.gpu import Gpu
from convchain.ir import ops
from convchain.ir.dims import ceil_div, symbol
from convchain.ir.window import Window
from tests.emit.tvm.cuda.harness import Built, DeviceFault
from tests.emit.tvm.cuda.variants import convolution
from tests.support import SAMPLE, SHAPES, graph_of, placeholder, write_classifier

ON_THE_GPU = """
import json, sys, convchain
cfg, photo, portable, own = sys.argv[1:]
model = convchain.load(cfg)
verification = model.save(own, target="cuda", precision="fp16").verification
runner = convchain.Runner(portable)
print(json.dumps({
    "verification": str(verification),
    "arch": convchain.Runner(own).metadata.target["arch"],
    "labels": sorted(found.label for found in runner.detect(photo)),
    "newer": str(model.save(own, target="cuda:sm_90").verification),
}))
"""


@pytest.mark.parametrize(("dtype", "run"), [("float32", 4), ("float16", 8)])
def test_depth_is_split_only_where_multiprocessors_would_idle(dtype, run):
    def splits(batch):
        gpu = Gpu.typical(90)
        return costs.choose(tiles.Product(1, batch * 13 * 13, 1024, 9 * 512, dtype, run), gpu, tiles.units(dtype, gpu))

    assert splits(1)[1].splits > 1
    assert splits(256)[1].splits == 1


@pytest.mark.parametrize(("dtype", "run"), [("float32", 4), ("float16", 8)])
@pytest.mark.parametrize(("side", "channels"), [(13, 512), (26, 256)])
def test_yolov3s_deep_layers_keep_the_multiprocessors_busy(dtype, run, side, channels):
    gpu, product = Gpu.typical(86), tiles.Product(1, side**2, 2 * channels, 9 * channels, dtype, run, taps=9)
    blocks = costs.choose(product, gpu, tiles.units(dtype, gpu))[1].blocks(product)
    assert blocks / (ceil_div(blocks, gpu.multiprocessors) * gpu.multiprocessors) > 0.8


def test_geforce_cards_multiply_float32_without_tensor_cores():
    """With float32 sums their tensor cores run at half rate, and a corrected TF32 product would be slower."""
    assert [Gpu.typical(arch).tensor_multiply_adds for arch in (75, 86, 89, 120)] == [256] * 4
    assert tiles.units("float32", Gpu.typical(89)) == (tiles.Unit.FMA,)
    assert tiles.Unit.TF32 in tiles.units("float32", Gpu.typical(80))


def test_a_layer_ahead_of_a_threshold_keeps_to_scalar_float32():
    x = placeholder(8, 256, 26, 26)
    y = convolution(ops.Floor()(convolution(x, 256, Window.square(1))), 256, Window.square(1))
    before, after = (label for label in Built(graph_of([x], [y]), 90).labels if "Conv" in label)
    assert " fma " in before and " tf32 " in after


def test_a_layer_ahead_of_a_threshold_keeps_the_direct_form():
    x = placeholder(8, 128, 52, 52)
    y = convolution(x, 128, Window.square(3, pad=1))

    def uses_winograd(output):
        return any(" F(" in label for label in Built(graph_of([x], [output]), 86).labels)

    assert uses_winograd(convolution(y, 8, Window.square(1)))
    assert not uses_winograd(convolution(ops.Floor()(y), 8, Window.square(1)))


def test_a_tensor_beyond_32_bit_indices_is_refused():
    x = placeholder(2**16, 2**15)
    with pytest.raises(convchain.ConvchainError, match="smaller batch or size"):
        Built(graph_of([x], [x * 2]), 90)


def test_a_dynamic_tensor_beyond_32_bit_indices_is_refused_when_it_comes(emulator, tmp_path):
    x = placeholder(symbol("n"), 1)
    built = Built(graph_of([x], [ops.ReduceSum((1,))(ops.Expand((symbol("n"), 2**30))(x))]), 90, sizes={"n": 1})
    with pytest.raises(DeviceFault, match="smaller batch or size"):
        built.run(emulator, tmp_path, [built.sample(0, {"n": 2})])


def test_a_module_made_without_a_gpu_runs_on_a_later_one(emulator, tmp_path):
    if cuda_toolkit.why_no_gpu() is None:
        pytest.skip("this machine has a GPU")
    paths = [write_classifier(tmp_path), SAMPLE, tmp_path / "portable.so", tmp_path / "own.so"]
    verification = convchain.load(SHAPES / "shapes.cfg").save(paths[2], target="cuda").verification
    assert "needs an NVIDIA GPU of sm_75 or later" in verification.not_run

    environment = emulator.environment(87, sanitized=False) | {"EMULATOR_FLAGS": "-O0"}
    process = subprocess.run(
        [sys.executable, "-c", ON_THE_GPU, *paths], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert report["verification"].startswith("Verified")
    assert report["arch"] == "sm_87"
    assert report["labels"] == ["circle", "square", "triangle"]
    assert "sm_90 or later, and this one is sm_87" in report["newer"]
