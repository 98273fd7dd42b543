"""Decoding, the choice of candidates and NMS: few launches, and exactly the reference's results."""

import shutil

import numpy as np
import pytest

import convchain
from benchmarks import cuda_resources
from convchain.emit.tvm.cuda.gpu import Gpu
from convchain.emit.tvm.cuda.program import CudaProgram
from convchain.ir import ops, reference
from convchain.ir.detection import NmsRule, corners, detections
from convchain.ir.dims import symbol
from convchain.ir.rewrites import half_precision
from convchain.system.progress import silent
from tests.emit.tvm.cuda.harness import Built
from tests.support import graph_of, normal, placeholder

HEAD = """
[convolutional]
filters=8
size=3
stride={stride}
pad=1
activation=leaky
[convolutional]
filters=255
size=1
activation=linear
[yolo]
classes=80
num=3
anchors=10,13,16,30,33,23
scale_x_y=1.1
nms_kind=greedynms
[route]
layers=-3
"""


def detector(folder, heads, **options):
    sections = "".join(HEAD.format(stride=2 if number else 8) for number in range(heads)).rpartition("[route]")[0]
    (folder / "detector.cfg").write_text(f"[net]\nwidth=416\nheight=416\nchannels=3\n{sections}")
    return convchain.load(folder / "detector.cfg", random_weights=True, head="nms", **options)


def assert_exact(built, emulator, folder, samples):
    for sample, outputs in zip(samples, built.run(emulator, folder, samples), strict=True):
        for (name, want), got in zip(reference.run(built.graph, sample).items(), outputs, strict=True):
            np.testing.assert_array_equal(got, want, err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("heads", "lowered", "options", "sizes"),
    [
        (2, half_precision, {"batch": 16}, {}),
        (4, lambda graph: graph, {}, {}),
        (3, half_precision, {"batch": "dynamic", "size": "dynamic"}, {"batch": 1, "height": 416, "width": 416}),
    ],
)
def test_decoding_with_nms_takes_at_most_10_launches(tmp_path, heads, lowered, options, sizes):
    program = CudaProgram(lowered(detector(tmp_path, heads, **options).graph), sizes, Gpu.typical(90), silent)
    labels = [label for label in program.storage.labels if not label.startswith("conv_")]
    assert any("Nms" in label for label in labels)
    assert len(labels) <= 10


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_a_detector_fits_the_gpu_and_spills_nothing(tmp_path):
    built = Built(detector(tmp_path, 2).graph, 90)
    assert cuda_resources.faults(built.program, cuda_resources.compile_with_nvcc(built.source, 90, tmp_path), 90) == []


def test_detections_from_few_and_from_too_many_candidates(emulator, tmp_path):
    """The long rows are cut into parts. Scores have ties, and boxes lie on a grid, so that no overlap is in doubt."""
    boxes, scores = placeholder(2, 3500, 4, name="boxes"), placeholder(2, 3500, 10, name="scores")
    built = Built(graph_of([boxes, scores], [detections(corners(boxes), scores, NmsRule(conf=0.5, iou=0.4321))]), 87)
    assert sum("TopK" in label for label in built.labels) == 2

    def sample(seed, *shares_above):
        random = np.random.default_rng(seed)
        places, sizes = random.integers(60, size=(2, 3500, 2)), random.integers(1, 20, size=(2, 3500, 2))
        is_above = random.random(scores.shape) < np.reshape(shares_above, (2, 1, 1))
        values = random.integers(64, size=scores.shape) / 128 + is_above * 0.5
        return {"boxes": np.concatenate([places, sizes], 2).astype("f4"), "scores": values.astype("f4")}

    assert_exact(built, emulator, tmp_path, [sample(0, 0.002, 0.9), sample(1, 0.03, 0)])


def test_top_k_wherever_its_floor_lies(emulator, tmp_path):
    """4,200 winners do not fit in shared memory."""
    x, long = placeholder(6, 4300), placeholder(4, symbol("length"), name="long")
    outputs = [ops.TopK(1, 300)(x), ops.TopK(1, 4200)(ops.Slice(0, 0, 2)(x)), ops.TopK(1, 9)(long)]
    built = Built(graph_of([x, long], outputs), 90, sizes={"length": 40_000})

    def rows(length):
        rising = np.arange(length, dtype="f4")
        sparse = np.where(normal(length) > 2, normal(length, seed=1), -1)
        tiny = np.resize([0.0, -0.0, 1e-42, -1e-42, np.inf, -np.inf], length)
        return np.array([sparse, rising, -rising, np.ones(length), tiny, np.floor(normal(length))], "f4")

    assert_exact(built, emulator, tmp_path, [{"x": rows(4300), "long": rows(n)[:4]} for n in (40_000, 10)])


def test_nms_over_several_tiles(emulator, tmp_path):
    """Each box of the first picture overlaps only the next, so that its fate hangs on all those before it."""
    boxes, labels = placeholder(2, 4200, 4, name="boxes"), placeholder(2, 4200, name="labels")
    random = np.random.default_rng(0)
    low = np.stack([np.arange(4200)[:, None] * [3, 0], random.integers(90, size=(4200, 2))])
    kinds = np.stack([np.where(np.arange(4200) % 4160 < 40, 1, -1), random.choice([-1, 0, 2], 4200, p=[0.7, 0.2, 0.1])])
    sample = {"boxes": np.concatenate([low, low + 10], 2).astype("f4"), "labels": kinds.astype("f4")}
    sample["boxes"][1, :40:3, 1] = np.nan
    built = Built(graph_of([boxes, labels], [ops.Nms(3, 0.4321)(boxes, labels)]), 90)
    assert_exact(built, emulator, tmp_path, [sample, sample])
