"""The inner loop of resizing a photo, which in NumPy takes as long as a small network."""

from collections.abc import Iterator, Sequence

from tvm import ir, tirx
from tvm.target import Target
from tvm.tirx.script.builder import ir as T

from convchain.artifact.module_functions import RESIZE_PHOTO
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value

_LANES = 16  # LLVM splits vectors that are wider than the processor's
PIXEL = 4  # lanes that hold all channels of one pixel


def resized_pixels(
    photo: Pointer, pitch: Index, line_length: Index, step: Index, taps: Sequence[Tensor], blended: Pointer
) -> Iterator[tuple[Index, Index, Value]]:
    """A loop over the row, the column and the channels of each new pixel.

    `taps` are the sources and the weights of the rows, and then of the columns. `blended` holds a line and a pixel.
    """
    rows, row_weights, columns, column_weights = taps
    (blended + line_length).store(tir.splat(0.0, PIXEL))
    for y in tir.loop(rows.shape[1]):
        lines = [(photo + rows.load([tap, y]) * pitch, row_weights.load([tap, y])) for tap in (0, 1)]
        for at, count in tir.spans(line_length, _LANES):
            upper, lower = (tir.cast((line + at).load(count), "float32") * weight for line, weight in lines)
            (blended + at).store(upper + lower)
        for x in tir.loop(columns.shape[1]):
            left, right = (
                (blended + columns.load([tap, x]) * step).load(PIXEL) * column_weights.load([tap, x]) for tap in (0, 1)
            )
            yield y, x, tir.let(left + right)


def resize_photo(host: Target) -> tirx.PrimFunc:
    """For a GPU module's host, where runtime/photos.py calls it."""
    return tir.function(_write).with_attr({"global_symbol": RESIZE_PHOTO, "target": host.with_host(host)})


def _write() -> None:
    """The photo comes by its address, since NumPy hands no read-only array to TVM."""
    address, pitch, line_length, step = (
        T.arg(name, ir.Var(name, "int64")) for name in ("address", "pitch", "line_length", "step")
    )
    channels, height, width = (ir.Var(name, "int64") for name in ("channels", "height", "width"))
    buffers = [
        _strided("rows", [2, height], "int64"),
        _strided("row_weights", [2, height], "float32"),
        _strided("columns", [2, width], "int64"),
        _strided("column_weights", [2, width], "float32"),
        _strided("planes", [channels, height, width], "float32"),
    ]
    *taps, planes = (Tensor(Pointer.to(x.data, str(x.dtype)), x.shape, list(x.strides)) for x in buffers)
    photo = Pointer.to(tirx.reinterpret(tir.address_parameter("", "uint8").ty, address), "uint8")
    blended = Pointer(T.alloc_buffer([line_length + PIXEL], "float32", layout=None), "float32")
    for y, x, pixel in resized_pixels(photo, pitch, line_length, step, taps, blended):
        for channel in range(PIXEL - 1):
            for _ in tir.when(channel < channels):
                planes.store([channel, y, x], tir.lanes(pixel, [channel]))


def _strided(name: str, shape: list[Index], dtype: str) -> Value:
    """Declares a parameter that may have any strides."""
    strides = [ir.Var(f"{name}_stride_{axis}", "int64") for axis in range(len(shape))]
    return T.arg(name, T.buffer([*map(tir.index, shape)], dtype, strides=strides, align=1, layout=None))
