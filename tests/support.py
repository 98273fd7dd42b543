"""What many tests share: the recorded cases in models/, and ways to run a model or a graph."""

import ctypes
import mmap
import os
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import convchain
from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import BASELINE_TOLERANCE
from convchain.ir import Graph, TensorType, ops
from convchain.ir.dims import ceil_div
from convchain.loading import source_format
from convchain.zoo.cases import Case
from convchain.zoo.checking import paired_recording

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "models"
SHAPES = MODELS / "shapes"
SAMPLE = SHAPES / "sample.png"
TWO_HEADS = MODELS / "darknet/yolo_two_heads/model.cfg"

IS_LONG = bool(os.environ.get("CONVCHAIN_LONG"))

ROUTES = ["reference", "onnx", "tvm"]


def cases(*patterns):
    """Parametrises `case` with the folders under models/ that match."""
    folders = sorted(folder for pattern in patterns for folder in MODELS.glob(pattern))
    assert folders, patterns
    return pytest.mark.parametrize(
        "case", [Case(folder) for folder in folders], ids=[folder.name for folder in folders]
    )


def opened(model, route, folder, **options):
    """Something with `run`: the model itself, or its verified artifact."""
    if route == "reference":
        return model
    suffix = {"onnx": ".onnx", "tvm": ".so"}[route]
    return convchain.Runner(model.save(folder / f"model{suffix}", **options).path, threads=2)


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=BASELINE_TOLERANCE * np.abs(want).max())


def assert_as_recorded(outputs, case):
    """A Darknet detector's recording holds its raw and its decoded outputs, and `outputs` are all of one kind."""
    format = source_format(case.model_file)
    recorded = paired_recording(case.expected, outputs, format)
    if format == "darknet":
        recorded = {name: y for name, y in recorded.items() if name.startswith("raw_") == ("raw_0" in outputs)}
    assert set(outputs) == set(recorded)
    is_ssd = format == "caffe" and b"DetectionOutput" in case.model_file.read_bytes()
    for name, want in recorded.items():
        got = outputs[name]
        if is_ssd:  # Caffe's own result has no filler rows
            np.testing.assert_allclose(*(y[:, :, y[0, 0, :, 1] >= 0] for y in (got, want)), atol=1e-5)
            continue
        assert_close(got, want)
        if name == "boxes":  # a huge one must not hide errors in the others
            np.testing.assert_allclose(got, want, rtol=BASELINE_TOLERANCE, atol=BASELINE_TOLERANCE)


def placeholder(*shape, name="x", dtype="float32"):
    return ops.Input(name, TensorType(shape, dtype))()


def graph_of(inputs, outputs):
    """Its outputs are y0, y1 and so on."""
    return Graph({x.op.name: x for x in inputs}, {f"y{index}": y for index, y in enumerate(outputs)})


def model_of(inputs, outputs, sizes=None):
    """A Model of IR nodes. `sizes` gives each symbol a value."""
    graph = graph_of(inputs, outputs)
    metadata = Metadata("test", default_sizes=sizes or {}).describing(graph)
    return convchain.Model(graph, metadata, [Path("graph")])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def before_a_gap(array):
    """A copy that ends where unreadable memory begins."""
    size = ceil_div(array.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
    room = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = room[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def contents(folder):
    """All that is under `folder`, hidden or not, to show that nothing changed."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_classifier(folder, classes=7):
    """A Darknet classifier whose logit for class `i` is `i` times the photo's mean red. Returns the cfg."""
    cfg = folder / "classifier.cfg"
    cfg.write_text(
        f"[net]\nwidth=8\nheight=8\nchannels=3\n[convolutional]\nfilters={classes}\nsize=1\nactivation=linear\n"
        "[avgpool]\n[softmax]\n"
    )
    header, kernel = np.array([0, 2, 0, 0, 0], "<i4"), np.outer(range(classes), [1, 0, 0]).astype("<f4")
    cfg.with_suffix(".weights").write_bytes(header.tobytes() + bytes(4 * classes) + kernel.tobytes())
    cfg.with_suffix(".names").write_text("".join(f"class {index}\n" for index in range(classes)))
    return cfg


@contextmanager
def allocating_little():
    """Fails if the block ever holds 50 MB."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
