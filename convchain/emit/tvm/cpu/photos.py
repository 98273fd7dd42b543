"""Generates what turns a photo into a CPU module's input. runtime/photos.py does the same with NumPy and Pillow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
from tvm import tirx

from convchain.artifact.c_interface import FITS
from convchain.artifact.fitting import Axis, fitted_size, own_size
from convchain.artifact.metadata import Metadata
from convchain.artifact.preprocessing import Preprocessing
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.photos import PIXEL, resized_pixels
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.cpu.calling import Parameters, Scratch
from convchain.emit.tvm.program import Storage
from convchain.ir.dims import substitute
from convchain.ir.images import channels_first, info_scales, is_channels_last

# Pillow's fixed-point numbers, which give its results to the last bit.
_LUMA, _LUMA_BITS = (19595, 38470, 7471), 16
_FILTER_BITS = 22

# Takes a row and a column of the input, and the pixel's channels as values up to 255.
type _Store = Callable[[Index, Index, Sequence[Value]], None]


def _as_type(value: Value, dtype: str) -> Value:
    return tirx.const(value, dtype) if isinstance(value, int | float) else tir.let(tir.cast(value, dtype))


_IN_TIR = SimpleNamespace(
    asarray=_as_type,
    where=tir.select,
    minimum=lambda a, b: tir.let(tirx.min(a, b)),
    maximum=lambda a, b: tir.let(tirx.max(a, b)),
    rint=lambda x: tir.opaque(tirx.nearbyint(x)),
)


@dataclass(frozen=True)
class _Photo:
    pixels: Tensor  # [height, width, the bytes of a pixel]
    is_bgr: Value

    @classmethod
    def given(cls, takes: Parameters) -> _Photo:
        """As `lay_out` in runtime.c stores it."""
        fields = takes.array("int64")
        address, width, height, stride, step, is_bgr = ((fields + n).load() for n in range(6))
        start = Pointer.to(tir.argument_address(address, 0, "uint8"), "uint8")
        return cls(Tensor(start, [height, width, step], [stride, step, 1]), is_bgr > 0)

    @property
    def size(self) -> tuple[Index, Index]:
        return self.pixels.shape[1], self.pixels.shape[0]


def why_not(storage: Storage, metadata: Metadata) -> str | None:
    """Why the module cannot prepare photos, if it cannot."""
    how, inputs = metadata.preprocessing, list(storage.plan.inputs.values())
    images = list(metadata.photo_inputs.values())
    if [x.rank for x in images] != [4] or channels_first(images[0].shape)[1] not in (1, 3, 4):
        return "its input is not one image of 1, 3 or 4 channels"
    if next(iter(metadata.inputs)) not in metadata.photo_inputs:
        return "its image is not its first input"
    if how is None:
        return "the model does not say how to prepare one, as --mean, --scale and --channel-order would"
    counts = {len(how.mean), len(how.scale), how.mean_image.shape[0] if how.mean_image else 1}
    if not counts <= {1, channels_first(inputs[0].shape)[1]}:
        return "its mean or scale is for another number of channels"
    if (dtype := np.dtype(inputs[0].dtype)).kind != "f":
        extremes = how.normalise(np.tile(np.array([0, 255], "f4"), (max(counts), 1, 1))).round()
        if how.mean_image or not np.array_equal(extremes, extremes.astype(dtype)):
            return f"its input is {dtype}, which may not hold the values that its mean and scale give"
    return None


class PhotoWriter:
    def __init__(self, storage: Storage, how: Preprocessing) -> None:
        self._storage, self._how = storage, how
        self._input, *others = storage.plan.inputs.values()
        self._info = others[0] if others else None  # an R-CNN's `im_info`
        self._batch, channels, self._height, self._width = channels_first(self._input.shape)
        self._channels = substitute(channels, {})

    def write_measure(self, later: Sequence[Callable[[dict[str, Index], Scratch], object]], takes: Parameters) -> None:
        """Stores the sizes for a photo, and the bytes of scratch memory: -1 if the input cannot have the wanted size.

        Those in `later` take the memory that reading the outputs needs.
        """
        photo, fit, wanted = _Photo.given(takes), takes.number(), [takes.number(), takes.number()]
        stored, scratch_bytes = takes.array("int64"), takes.array("int64")
        sizes: dict[str, Index] = dict(self._storage.typical_sizes)
        own = own_size(photo.size, self._how, _IN_TIR) or self._room(sizes)
        chosen = [tir.select(extent > 0, extent, usual) for extent, usual in zip(wanted, own, strict=True)]
        for dim, extent in zip((self._batch, self._width, self._height), (1, *chosen), strict=True):
            if not isinstance(dim, int):
                sizes[str(dim)] = tir.index(extent)
        for number, size in enumerate(sizes.values()):
            (stored + number).store(tir.index(size))

        room = self._room(sizes)
        fits = [tirx.any(tirx.EQ(a, tir.index(0)), tirx.EQ(a, b)) for a, b in zip(wanted, room, strict=True)]
        before, after = Scratch(), Scratch()
        self._memory(photo, self._axes(photo, fit, room), before)
        for take_memory in later:
            take_memory(sizes, after)
        scratch_bytes.store(tir.select(tir.both(*fits), tir.index(tir.larger(before.size, after.size)), tir.index(-1)))

    def write_fit(self, takes: Parameters) -> None:
        """Fills one sample, and `im_info`. For mapping boxes back it stores the `Placement` and the photo's size."""
        sizes, photo, fit = takes.sizes(self._storage), _Photo.given(takes), takes.number()
        constant, scratch = takes.constants(self._storage), takes.scratch()
        room = self._room(sizes)
        sample = self._sample(takes.array(self._input.dtype), room)
        info, placement = takes.array((self._info or self._input).dtype), takes.array("float32")

        across, down = axes = self._axes(photo, fit, room)
        (left, width), (top, height) = across.placement, down.placement
        for number, value in enumerate((left, top, width, height, *photo.size)):
            (placement + number).store(value)
        if self._info:
            wider, taller = (_as_type(axis.new, "float64") / _as_type(axis.old, "float64") for axis in axes)
            for number, value in enumerate((*room[::-1], *info_scales(self._info.shape, taller, wider, tirx.sqrt))):
                (info + number).store(value)

        memory, store = self._memory(photo, axes, scratch), self._normalising(sample, constant)
        if self._how.sampling == "antialias":
            source, target = (_in_pillows_order(x, axes) for x in (photo.pixels, memory["smooth"]))
            new = _turned([down.new, across.new], axes)
            skipped = _turned([down.shown[0], across.shown[0]], axes)
            _antialias(source, 1, new[1], skipped[1], memory["half way"], memory["filter"].pointer)
            _antialias(memory["half way"], 0, new[0], skipped[0], target, memory["filter"].pointer)
            photo = replace(photo, pixels=memory["smooth"])
            axes = [replace(axis, old=axis.shown[2], new=axis.shown[2]) for axis in axes]
        if self._channels == 1:
            photo = replace(photo, pixels=_in_grey(photo, memory["grey"]))
        self._draw_bars(axes, store)
        self._draw_photo(photo, axes, memory, store)

    def _draw_bars(self, axes: Sequence[Axis], store: _Store) -> None:
        """On all that the photo leaves bare."""
        (_, left, width), (_, top, height) = (axis.shown for axis in axes)
        grey = [tirx.const(self._how.letterbox_grey, "float32")] * self._channels
        for y in tir.loop(axes[1].room):
            gap = tir.select(tir.within(y - top, height), width, tir.index(0))
            for number in tir.loop(axes[0].room - gap):
                store(y, tir.select(number < left, number, number + gap), grey)

    def _draw_photo(self, photo: _Photo, axes: Sequence[Axis], memory: Mapping[str, Tensor], store: _Store) -> None:
        taps = [memory[name] for name in ("rows", "rows weights", "columns", "columns weights")]
        top, left = _store_taps(axes[1], *taps[:2]), _store_taps(axes[0], *taps[2:])
        (_, width, step), start, stride = photo.pixels.shape, photo.pixels.pointer, photo.pixels.strides[0]
        line_length = tir.let((width - 1) * step + tir.smaller(step, self._channels))
        is_reversed = tir.let(tirx.Not(photo.is_bgr) if self._how.channel_order == "bgr" else photo.is_bgr)
        for y, x, pixel in resized_pixels(start, stride, line_length, step, taps, memory["line"].pointer):
            if self._channels > 1:
                in_order = tir.select(is_reversed, tir.lanes(pixel, [2, 1, 0, 3]), pixel)
                pixel = tir.select(step < 3, tir.lanes(pixel, [0] * PIXEL), in_order)
            store(top + y, left + x, [tir.lanes(pixel, [channel]) for channel in range(self._channels)])

    def _room(self, sizes: dict[str, Index]) -> tuple[Index, ...]:
        return tuple(tir.index(substitute(dim, sizes)) for dim in (self._width, self._height))

    def _sample(self, start: Pointer, room: Sequence[Index]) -> Tensor:
        """As [channels, height, width], whichever layout it has."""
        (width, height), channels = room, self._channels
        strides = [1, width * channels, channels] if is_channels_last(self._input.shape) else [height * width, width, 1]
        return Tensor(start, [channels, height, width], strides)

    def _axes(self, photo: _Photo, fit: Index, room: tuple[Index, ...]) -> list[Axis]:
        """Across and down."""
        new = Pointer.local(2, "int64")
        for number, letterbox in enumerate(FITS):
            for _ in tir.when(tirx.EQ(fit, tir.index(number))):
                how = self._how.with_letterbox(letterbox)
                for axis, side in enumerate(fitted_size(photo.size, room, how, _IN_TIR)):
                    (new + axis).store(side)
        return [Axis(photo.size[n], (new + n).load(), room[n], self._how.sampling, n == 1, _IN_TIR) for n in (0, 1)]

    def _memory(self, photo: _Photo, axes: Sequence[Axis], scratch: Scratch) -> dict[str, Tensor]:
        (across, down), (height, width, step), memory = axes, photo.pixels.shape, {}
        if self._how.sampling == "antialias":
            colours = tir.smaller(step, max(self._channels, 3))
            memory["filter"] = scratch.tensor([tir.larger(width, height)], "int32")
            memory["smooth"] = scratch.tensor([down.shown[2], across.shown[2], colours], "uint8")
            source, target = (_in_pillows_order(x, axes) for x in (photo.pixels, memory["smooth"]))
            memory["half way"] = scratch.tensor([source.shape[0], *target.shape[1:]], "uint8")
            height, width, _ = memory["smooth"].shape
        if self._channels == 1:
            memory["grey"] = scratch.tensor([height, width, 1], "uint8")
        for axis, name in ((across, "columns"), (down, "rows")):
            shape = [2, axis.shown[2]]
            memory |= {name: scratch.tensor(shape, "int64"), f"{name} weights": scratch.tensor(shape, "float32")}
        return memory | {"line": scratch.tensor([(width + 1) * PIXEL], "float32")}

    def _normalising(self, sample: Tensor, constant: Callable[[np.ndarray], Pointer]) -> _Store:
        how, (channels, height, width) = self._how, sample.shape
        image = how.mean_image
        means = np.broadcast_to(np.ravel(image.at_size(0, 0) if image else how.mean), channels).tolist()
        scales = np.broadcast_to(how.scale, channels).tolist()
        if image:
            _, own_height, own_width = image.shape
            is_own_size = tir.let(tirx.all(height == own_height, width == own_width))
            whole = np.ascontiguousarray(np.broadcast_to(image.array, (channels, own_height, own_width)))
            planes = Tensor(constant(whole), whole.shape, [own_height * own_width, own_width, 1])

        def store(y: Index, x: Index, values: Sequence[Value]) -> None:
            for channel, value in enumerate(values):
                mean = tirx.const(means[channel], "float32")
                if image:
                    own = planes.load([channel, tir.smaller(y, own_height - 1), tir.smaller(x, own_width - 1)])
                    mean = tir.select(is_own_size, own, mean)
                scaled = tir.let(value - mean) * tirx.const(scales[channel], "float32")
                is_float = sample.pointer.dtype.startswith("float")
                sample.store([channel, y, x], scaled if is_float else _IN_TIR.rint(scaled))

        return store


def _store_taps(axis: Axis, sources: Tensor, weights: Tensor) -> Index:
    """Those of the cells that the input shows. Gives the place where they begin there."""
    first, start, count = axis.shown
    for cell in tir.loop(count):
        for table, pair in zip((sources, weights), axis.taps(first + cell), strict=True):
            for tap, value in enumerate(pair):
                table.store([tap, cell], value)
    return start


def _in_grey(photo: _Photo, grey: Tensor) -> Tensor:
    height, width, step = photo.pixels.shape
    last = tir.let(tir.smaller(step - 1, 2))  # a grey photo's one channel stands for all three
    red = tir.select(photo.is_bgr, last, tir.index(0))
    for y, x in tir.grid([height, width]):
        colours = [tir.cast(photo.pixels.load([y, x, at]), "int32") for at in (red, tir.quotient(last, 2), last - red)]
        grey.store([y, x, 0], (tir.dot(colours, _LUMA) + (1 << _LUMA_BITS - 1)) >> _LUMA_BITS)
    return grey


def _turned(pair: Sequence[Index], axes: Sequence[Axis]) -> list[Index]:
    """Swapped if Pillow would resize the photo's height before its width. It rounds in between."""
    across, down = (axis.old - axis.new for axis in axes)
    is_turned = tir.let(down > tir.larger(2 * across, 0))
    return [tir.select(is_turned, tir.index(pair[1 - n]), tir.index(pair[n])) for n in (0, 1)]


def _in_pillows_order(pixels: Tensor, axes: Sequence[Axis]) -> Tensor:
    shape, strides = ([*_turned(x[:2], axes), x[2]] for x in (pixels.shape, pixels.strides))
    return Tensor(pixels.pointer, shape, strides)


def _antialias(source: Tensor, axis: int, length: Index, skipped: Index, target: Tensor, weights: Pointer) -> None:
    """Resizes one axis to `length` with a triangular filter, which widens as the photo shrinks.

    `target` gets only the cells that a crop leaves, from `skipped` on. All cells of a thin photo would take gigabytes.
    """
    old, new = (_as_type(x, "float64") for x in (source.shape[axis], length))
    scale = tir.let(old / new)
    reach = _IN_TIR.maximum(scale, 1)
    for cell in tir.loop(target.shape[axis]):
        centre = tir.let((_as_type(skipped + cell, "float64") + 0.5) * scale)
        first = _IN_TIR.maximum(_as_type(centre - reach + 0.5, "int64"), 0)
        count = tir.let(tir.smaller(_as_type(centre + reach + 0.5, "int64"), source.shape[axis]) - first)

        def weight(tap: Index, centre: Value = centre, first: Index = first) -> Value:
            return _IN_TIR.maximum(1 - tirx.abs((_as_type(first + tap, "float64") - centre + 0.5) / reach), 0)

        total = Pointer.filled(0.0, dtype="float64")
        for tap in tir.loop(count):
            total.store(total.load() + weight(tap))
        for tap in tir.loop(count):
            (weights + tap).store(weight(tap) / total.load() * (1 << _FILTER_BITS) + 0.5)
        for other, channel in tir.grid([target.shape[1 - axis], target.shape[2]]):
            old_place, new_place = ([other, at, channel] if axis else [at, other, channel] for at in (first, cell))
            blend = Pointer.filled(1 << _FILTER_BITS - 1, dtype="int32")
            for tap in tir.loop(count):
                value = (source.at(old_place) + tap * source.strides[axis]).load()
                blend.store(blend.load() + tir.cast(value, "int32") * (weights + tap).load())
            target.store(new_place, tirx.min(blend.load() >> _FILTER_BITS, 255))
