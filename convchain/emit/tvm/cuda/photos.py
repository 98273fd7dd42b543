"""The kernels around the network in `Runner.detect`. runtime/cuda_photos.py calls them, and lays out their records."""

from collections.abc import Sequence

from tvm import tirx

from convchain.artifact.module_functions import FILTER_SCORES, FIT_PHOTO
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Pointer, Value
from convchain.emit.tvm.cuda import instructions
from convchain.emit.tvm.cuda.kernel import CudaKernel
from convchain.emit.tvm.planning.views import View
from convchain.ir.detection import MAX_CANDIDATES
from convchain.ir.dims import symbol

_CHANNELS = 3
_TABLE_WORDS, _CANDIDATE_WORDS = 4, 6  # in each record


def _fit_photo(kernel: CudaKernel) -> None:
    """Resizes and normalises as runtime/photos.py does. A table of channels, rows and columns precedes the bytes."""
    staged, image = _addresses(kernel, "uint8", "float32")
    table = Pointer.to(tir.byte_address(staged.address, 0, "int32"), "int32")
    _, height, width = kernel.sizes.values()
    for sample, y, x in kernel.each([symbol(name) for name in kernel.sizes]):
        row, column = (_record(table, _CHANNELS + number) for number in (y, height + x))
        for channel in range(_CHANNELS):
            offset, *floats = _record(table, channel)
            grey, mean, scale = map(_as_float, floats)
            value = Pointer.local(1)
            value.store(grey)
            for _ in tir.when(tir.both(row[0] >= 0, column[0] >= 0)):
                corners = ([(staged + (line + at + offset)).load() for line in row[:2]] for at in column[:2])
                value.store(_interpolated([_interpolated(pair, row[2:]) for pair in corners], column[2:]))
            (image + tir.let(((sample * _CHANNELS + channel) * height + y) * width + x)).store(
                (value.load() - mean) * scale
            )


def _filter_scores(kernel: CudaKernel) -> None:
    """Lists each score above the threshold with its place and its box, after a record that counts them."""
    boxes, scores, records = _addresses(kernel, "float32", "float32", "int32")
    _, classes, box_step, edge_step, anchor_step, class_step, threshold = kernel.sizes.values()
    for anchor, label in kernel.each([symbol("anchors"), symbol("classes")]):
        score = (scores + (anchor * anchor_step + label * class_step)).load()
        for _ in tir.when(score > _as_float(threshold)):
            number = instructions.atomic("Add", records, tir.index(1))
            for _ in tir.when(number < MAX_CANDIDATES):
                box = [(boxes + (anchor * box_step + edge * edge_step)).load() for edge in range(4)]
                words = [anchor * classes + label, *(tirx.reinterpret("int32", value) for value in (score, *box))]
                for at, word in enumerate(words):
                    (records + ((1 + number) * _CANDIDATE_WORDS + at)).store(word)


# Each kernel by the name of the function that launches it, with the integers that follow its addresses.
KERNELS = {
    FIT_PHOTO: (_fit_photo, ["batch", "height", "width"]),
    FILTER_SCORES: (
        _filter_scores,
        ["anchors", "classes", "box_step", "edge_step", "anchor_step", "class_step", "threshold_bits"],
    ),
}


def _addresses(kernel: CudaKernel, *dtypes: str) -> list[Pointer]:
    return [kernel.tensor(View.dense((), dtype)).pointer for dtype in dtypes]


def _record(table: Pointer, number: tir.Index) -> list[Value]:
    return [(table + (number * _TABLE_WORDS + at)).load() for at in range(_TABLE_WORDS)]


def _interpolated(values: Sequence[Value], weights: Sequence[Value]) -> Value:
    first, second = (tir.cast(x, "float32") * _as_float(weight) for x, weight in zip(values, weights, strict=True))
    return tir.let(first + second)


def _as_float(bits: Value) -> Value:
    return tir.let(tirx.reinterpret("float32", bits))
