"""Kernels with 16-bit products: their arithmetic, their limits, and the checks of a conversion."""

import random
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import convchain
from convchain.emit.tvm.codegen.winograd_transforms import algorithm
from convchain.emit.tvm.cpu import dot_products, quantising
from convchain.ir import Origin, Window, at, ops
from convchain.ir.dims import ceil_div, symbol
from convchain.system import processor
from tests.emit.tvm.cpu.integers import integer_methods, machine_with
from tests.emit.tvm.cpu.support import Compiled, seeds
from tests.support import SAMPLE, SHAPES, model_of, normal, placeholder

needs_avx2 = pytest.mark.skipif("avx2" not in processor.extensions(), reason="no layer would be in int16")


def in_integers(conv, x, method):
    """The same arithmetic in NumPy, with sums that cannot overflow."""
    window = conv.window
    down, across = (method.down, method.across) if window.taps > 1 else [algorithm(1, 1)] * 2
    height, width = window.output_size(x.shape[2:])
    patches = ceil_div(height, down.outputs), ceil_div(width, across.outputs)
    padded = np.pad(x, [(0, 0), (0, 0), *((before, 64) for before, _ in window.pads)])
    cells = sliding_window_view(padded, (down.inputs, across.inputs), (2, 3))
    cells = cells[:, :, :: down.outputs * window.strides[0], :: across.outputs * window.strides[1]]
    rows = np.einsum("ia,ncyxab,jb->nyxijc", down.b, cells[:, :, : patches[0], : patches[1]], across.b)
    g = [axis.g[np.minimum(range(axis.products), axis.weights - 1)] for axis in (down, across)]
    columns = np.einsum("ia,fcab,jb->ijfc", g[0], conv.weight, g[1])

    row_scales = np.sqrt(np.square(rows).sum(-1, keepdims=True) + 1e-30) / 32700
    half = np.sqrt(x.shape[1]) / 2
    lengths = np.linalg.norm(columns, axis=-1, keepdims=True) / ((2**31 - 1) / (32767 + half) - half - 1)
    column_scales = np.maximum(lengths, np.abs(columns).max(-1, keepdims=True) / 32767)
    sums = np.einsum("nyxijc,ijfc->nyxijf", np.rint(rows / row_scales), np.rint(columns / column_scales))
    assert np.abs(sums).max() < 2**31
    y = np.einsum("ai,nyxijf,bj->nfyaxb", down.a, sums * row_scales * column_scales[..., 0], across.a)
    return y.reshape(*y.shape[:2], patches[0] * down.outputs, -1)[..., :height, :width] + conv.bias[:, None, None]


@seeds(2)
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (5, 1)])
def test_kernels_do_the_integer_arithmetic(kernel, stride, seed):
    rng, machine = random.Random(f"{kernel} {stride} {seed}"), machine_with(["avx2", "avx512vnni"][seed % 2])
    channels, filters = rng.choice([7, 16, 19, 40, 64]), rng.choice([7, 16, 33])
    conv = ops.Conv(
        normal(filters, channels, kernel, kernel), normal(filters), Window.square(kernel, stride, kernel // 2)
    )
    x = placeholder(symbol("batch"), channels, symbol("height"), symbol("width"))
    model = model_of([x], [conv(x)], {"batch": 1, "height": 19, "width": 23})
    method = rng.choice(integer_methods(model, machine))
    compiled = Compiled(model, machine, method)
    for shape in [(1, channels, 19, 23), (3, channels, 2, 5)]:
        inputs = {"x": normal(*shape)}
        (got,), want = compiled(inputs, 1), in_integers(conv, inputs["x"], method)
        # Only the few values that float32 rounds the other way may differ.
        assert np.linalg.norm(got - want) < 0.2 * np.linalg.norm(want - model.run(inputs)["y0"])
        np.testing.assert_array_equal(compiled(inputs, 3)[0], got)
        np.testing.assert_array_equal(compiled({"x": inputs["x"][-1:]})[0], got[-1:])


@pytest.mark.parametrize("extension", ["avx2", "avx512vnni"])
def test_no_input_overflows_a_sum_or_breaks_a_scale(extension):
    """A pixel along a filter's own weights gives the largest sum, and a lone channel the largest integer."""
    weight = np.stack([np.ones(2048), np.eye(2048)[5], np.zeros(2048), normal(2048)]).astype("f4")
    pixels = np.concatenate([weight * scale for scale in (1, -1, 1e-12, 1e15)] + [np.full((1, 2048), np.nan, "f4")])
    x = placeholder(1, 2048, 1, len(pixels))
    model, machine = (
        model_of([x], [ops.Conv(weight[..., None, None], np.zeros(4, "f4"), Window.square(1))(x)]),
        machine_with(extension),
    )
    (got,) = Compiled(model, machine, integer_methods(model, machine)[0])({"x": pixels.T[None, :, None].copy()})
    limits = 1e-3 * np.outer(*(np.linalg.norm(x.astype("f8"), axis=1) for x in (weight, pixels[:-1])))
    assert (np.abs(got[0, :, 0, :-1] - weight.astype("f8") @ pixels[:-1].T) <= limits).all()
    assert np.isnan(got[0, :, 0, -1]).all()


@needs_avx2
def test_a_detector_finds_the_same_objects(tmp_path, monkeypatch):
    free = replace(dot_products.fastest({"avx2"}, 8, 16), cycles=0)  # or so narrow a network would stay in fp32
    monkeypatch.setattr(dot_products, "fastest", lambda *_: free)
    model = convchain.load(SHAPES / "shapes.cfg")
    conversion = model.save(tmp_path / "m.so", target="x86-64-v3", precision="int16")
    assert conversion.metadata.target["integer_share"] > 0.5
    assert any("each layer" in line for line in conversion.verification.checked)
    runner = convchain.Runner(conversion.path)
    assert sorted(found.label for found in runner.detect(SAMPLE)) == ["circle", "square", "triangle"]
    assert any("int16" in label for label, _ in runner.time_layers({"input": normal(1, 3, 160, 160)}))


@needs_avx2
@pytest.mark.parametrize("fault", ["a scale 2% off", "a lost channel"])
def test_a_small_fault_in_a_kernel_stops_the_conversion(tmp_path, monkeypatch, fault):
    """Neither moves the outputs beyond their limit."""
    quantise = quantising.quantise_columns

    def faulty(weights, dot):
        if fault == "a lost channel":
            return quantise(weights * (np.arange(weights.shape[-2]) != 3)[:, None], dot)
        return quantise(weights * np.float32(1.02), dot)

    monkeypatch.setattr(quantising, "quantise_columns", faulty)
    x = placeholder(1, 128, 16, 16)
    y = ops.Conv(normal(128, 128, 3, 3) / 34, normal(128), Window.square(3, pad=1))
    with at(Origin("conv")):
        y = y(x)
    with at(Origin("mean")):
        model = model_of([x], [ops.ReduceMean((1,))(y) + 5])
    with pytest.raises(convchain.ConvchainError, match="conv, on the artifact's own inputs"):
        model.to_tvm(tmp_path / "m.so", precision="int16")
    assert not list(tmp_path.iterdir())


def test_a_head_whose_last_layer_has_an_activation_is_checked(tmp_path):
    """As in YOLOv7. The module keeps that layer's result only after the sigmoid."""
    (tmp_path / "net.cfg").write_text(
        "[net]\nwidth=8\nheight=8\nchannels=3\n[convolutional]\nfilters=7\nsize=1\nactivation=logistic\n"
        "[yolo]\nmask=0\nanchors=3,3\nnum=1\nclasses=2\nnew_coords=1\n"
    )
    model = convchain.load(tmp_path / "net.cfg", random_weights=True, head="nms")
    assert "box decoding to 1e-04" in model.save(tmp_path / "m.so", precision="int16").verification.checked


def test_a_layer_with_a_fused_result_and_a_kept_one_is_not_refused(tmp_path):
    x = placeholder(1, 8, 6, 6)
    with at(Origin("both")):
        kept, fused = (ops.Conv(normal(8, 8, 1, 1, seed=seed), normal(8), Window.square(1))(x) for seed in (1, 2))
    with at(Origin("after")):
        model = model_of([x], [kept, ops.Sigmoid()(fused)])
    assert not model.save(tmp_path / "m.so", precision="int16").verification.not_run


@pytest.mark.skipif(processor.architecture() != "x86_64" or not shutil.which("objdump"), reason="it reads x86 code")
@pytest.mark.parametrize(
    ("target", "extension"), [("cascadelake", "avx512vnni"), ("alderlake", "avxvnni"), ("llvm", "avx512vnni")]
)
def test_vnni_is_used_whole_and_asked_for(tmp_path, monkeypatch, target, extension):
    monkeypatch.setattr(processor, "extensions", lambda: processor.EXTENSIONS)
    x = placeholder(1, 128, 16, 16)
    model = model_of([x], [ops.Conv(normal(64, 128, 3, 3), normal(64), Window.square(3, pad=1))(x)])
    conversion = model.save(tmp_path / "m.so", target=target, precision="int16", verify=False)
    code = subprocess.check_output(["objdump", "-d", conversion.path], text=True)
    assert set(re.findall(r"vpdpwssd|vpmaddwd", code)) == {"vpdpwssd"}

    monkeypatch.setattr(processor, "extensions", lambda: processor.EXTENSIONS - {extension})
    with pytest.raises(convchain.ConvchainError, match=f"lacks {extension}"):
        convchain.Runner(conversion.path)


@pytest.mark.skipif(processor.architecture() != "x86_64", reason="it names an x86 processor")
def test_a_processor_that_gains_nothing_keeps_fp32_and_the_command_says_so(tmp_path, command):
    result = command(
        "darknet", SHAPES / "shapes.cfg", "--target", "x86-64-v2", "--precision", "int16", "-o", tmp_path / "m.so"
    )
    assert "no layer gains from int16" in result.out + result.err


@pytest.mark.parametrize(
    ("options", "remedy"), [({"to": "onnx"}, "--to tvm"), ({"to": "tvm", "target": "cuda"}, "for CPU targets")]
)
def test_other_targets_are_refused(tmp_path, monkeypatch, options, remedy):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(convchain.ConvchainError, match=remedy):
        convchain.load(SHAPES / "shapes.cfg").save(precision="int16", **options)
