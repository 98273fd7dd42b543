"""Every way in which a net gets its data, and how it wants a photo prepared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from convchain.artifact.preprocessing import Preprocessing
from convchain.importers.caffe.message import Message
from convchain.importers.caffe.net import Declared, Net
from convchain.importers.files import first_file, locate
from convchain.importers.imported import Note
from convchain.importers.mean import read_mean
from convchain.importers.shapes import chosen_shapes
from convchain.ir import Node, TensorType, at, ops
from convchain.ir.build import filled
from convchain.ir.dims import static
from convchain.options import Options

_BATCHED_BLOCKS = ("data_param", "image_data_param", "window_data_param", "hdf5_data_param")


@dataclass(frozen=True)
class Source:
    name: str
    place: Message
    shape: tuple[int, ...] | None  # None: only the training data knows
    fill: float | None = None  # of a DummyData that makes a constant


def source_nodes(root: Message, net: Net, options: Options) -> tuple[dict[str, Node], dict[str, int]]:
    """The blobs that no layer computes, and for each symbol in their shapes the extent that it replaces."""
    declared = [*_net_sources(root), *(each for layer in net.layers for each in _layer_sources(layer, options))]
    sources: dict[str, Source] = {}
    for source in declared:
        if source.name in sources:
            raise source.place.error(None, f"the input {source.name} is declared twice. Remove one declaration.")
        if source.name not in net.training_blobs:
            sources[source.name] = source
    # A constant DummyData stands for the input only in a net that has no other.
    inputs = [each for each in sources.values() if each.fill is None or each.name in options.input_shapes]
    inputs = inputs or list(sources.values())
    if not inputs:
        raise root.error(None, "the net has no input for the TEST phase. Add an Input layer.")
    if unknown := [each for each in inputs if each.shape is None and each.name not in options.input_shapes]:
        first, *others = (each.name for each in unknown)
        flags = " ".join([f"--input-shape {first}=NxCxHxW", *(f"--input-shape {name}=SHAPE" for name in others)])
        names = " or ".join([first, *others])
        raise unknown[0].place.error(None, f"the file does not give the shape of {names}. Pass {flags}.")

    shapes, sizes = chosen_shapes({source.name: source.shape or () for source in inputs}, options)
    nodes = {}
    for name, source in sources.items():
        with at(source.place.origin):
            if name in shapes:
                nodes[name] = ops.Input(name, TensorType(shapes[name]))()
            else:
                nodes[name] = filled(source.fill or 0, static(source.shape or ()))
    return nodes, sizes


def preprocessing(
    layers: Sequence[Declared], folder: Path, options: Options, notes: list[Note]
) -> tuple[Preprocessing | None, list[Path]]:
    """What the first transform_param says, and the mean file if one was read. Caffe reads BGR, from 0 to 255."""
    holder = next((layer for layer in layers if layer.is_data or "transform_param" in layer.message), None)
    if holder and holder.is_data and not holder.type.endswith("Data"):
        finding = f"a {holder.type} layer loads the data, by code that is not part of the model"
        notes.append(Note(str(holder.origin), finding, "its tops are inputs; prepare them as it did"))
    if not holder or not _states_a_transform(holder):
        is_stated = options.mean or options.scale or options.channel_order
        return Preprocessing(channel_order="bgr") if is_stated else None, []

    transform = _transform(holder)
    if all(_yolo_size(transform)):
        as_darknet = Preprocessing(sampling="darknet", scale=(1 / 255,))
        return as_darknet.with_letterbox(transform.flag("use_letterbox_resize", True)), []
    crop = transform.integer("crop_size", 0)
    how = Preprocessing(
        fit="crop" if crop else "stretch",
        channel_order="bgr",
        mean=tuple(transform.numbers("mean_value")) or (0.0,),
        scale=(transform.number("scale", 1.0),),
    )
    height, width = _resized_to(holder)
    if 0 < crop <= min(width, height):
        how = replace(how, fit="stretch", crop_fraction=(crop / width, crop / height))
    how = _with_resize_mode(how, transform, notes)
    if "mean_file" not in transform or options.mean:
        return how, []

    written = transform.string("mean_file")
    if not (file := locate(written, [folder]) or first_file([Path(written)], written)):
        options.refuse(
            "scale", "channel_order", because=f"the mean_file {written} is missing, so give it with --mean too"
        )
        finding = f"the mean_file {written} is missing"
        notes.append(Note(str(transform.origin), finding, "to run photos, give it or its values with --mean"))
        return None, []
    if "mean_value" in transform:
        raise transform.error("mean_file", "Caffe takes a mean_file or a mean_value, not both. Choose one with --mean.")
    mean = read_mean(file)
    if crop > min(mean.shape[1:]):
        raise transform.error(
            "crop_size", f"{file} is {mean.shape[2]}x{mean.shape[1]}, below the crop. Give the right one with --mean."
        )
    return how.with_mean_image(mean, crop or mean.shape[1], crop or mean.shape[2]), [file]


def _with_resize_mode(how: Preprocessing, transform: Message, notes: list[Note]) -> Preprocessing:
    """SSD's resize_param stretches a photo, unless it says otherwise."""
    for resize in transform.children("resize_param")[:1]:
        mode, greys = _resize_mode(resize), set(resize.numbers("pad_value")) or {0.0}
        is_plain = resize.words("pad_mode") in ([], ["CONSTANT"]) and len(greys) == 1
        if mode == "FIT_LARGE_SIZE_AND_PAD" and is_plain and "crop_size" not in transform:
            return replace(how, fit="letterbox", letterbox_grey=greys.pop())
        if mode != "WARP":
            notes.append(Note(str(resize.origin), f"convchain has no fit like this {mode}", "photos are stretched"))
    return how


def _resize_mode(resize: Message) -> str:
    return resize.choice("resize_mode", ("", "WARP", "FIT_SMALL_SIZE", "FIT_LARGE_SIZE_AND_PAD"), "WARP")


def _resized_to(layer: Declared) -> tuple[int, int]:
    """The height and width that photos get before any crop, or zeros. MobileNet-YOLO trains at several sizes."""
    sizes = {
        (resize.integer("height", 0), resize.integer("width", 0))
        if _resize_mode(resize) != "FIT_SMALL_SIZE"
        else (0, 0)
        for resize in _transform(layer).children("resize_param")
    } or {(_reading(layer).integer("new_height", 0), _reading(layer).integer("new_width", 0))}
    return sizes.pop() if len(sizes) == 1 else (0, 0)


def _yolo_size(transform: Message) -> tuple[int, int]:
    """Given both, Xilinx's fork prepares a photo as Darknet does, and passes over the other fields."""
    return transform.integer("yolo_height", 0), transform.integer("yolo_width", 0)


def _states_a_transform(layer: Declared) -> bool:
    return layer.type in ("Data", "ImageData") or "transform_param" in layer.message or "mean_file" in _reading(layer)


def _net_sources(root: Message) -> Iterator[Source]:
    names, dims = root.strings("input"), root.integers("input_dim", least=1)
    shapes = [shape.dims() for shape in root.children("input_shape")]
    if dims and (shapes or len(dims) != 4 * len(names)):
        raise root.error("input_dim", f"{len(names)} inputs need four input_dim each, or else one input_shape each.")
    shapes = shapes or [tuple(dims[start : start + 4]) for start in range(0, len(dims), 4)]
    return _paired(root, names, shapes)


def _layer_sources(layer: Declared, options: Options) -> Iterator[Source]:
    message = layer.message
    if layer.type == "Input":
        block = message.child("input_param")
        block.check_fields(["shape"])
        yield from _paired(message, layer.tops, [shape.dims() for shape in block.children("shape")])
    elif layer.type == "DummyData":
        block = message.child("dummy_data_param")
        legacy = zip(*(block.integers(key, least=1) for key in ("num", "channels", "height", "width")), strict=False)
        fills = [_constant_fill(filler) for filler in block.children("data_filler")] or [0.0]
        shapes = [shape.dims() for shape in block.children("shape")] or list(legacy)
        for index, source in enumerate(_paired(message, layer.tops, shapes)):
            yield Source(source.name, message, source.shape, fills[index % len(fills)] if shapes else None)
    elif layer.is_data:
        for index, name in enumerate(layer.tops):
            yield Source(name, message, None if index else _batch_shape(layer, options))


def _paired(place: Message, names: list[str], shapes: Sequence[tuple[int, ...]]) -> Iterator[Source]:
    if len(shapes) not in (0, 1, len(names)):
        raise place.error(None, f"there are {len(shapes)} shapes for {len(names)} inputs. Give one, or one for each.")
    for index, name in enumerate(names):
        yield Source(name, place, shapes[index % len(shapes)] if shapes else None)


def _constant_fill(filler: Message) -> float | None:
    return filler.number("value", 0.0) if filler.string("type", "constant") == "constant" else None


def _batch_shape(layer: Declared, options: Options) -> tuple[int, ...] | None:
    if layer.type == "MemoryData":
        block = layer.message.child("memory_data_param")
        return tuple(block.integer(key, least=1) for key in ("batch_size", "channels", "height", "width"))
    reading, transform = _reading(layer), _transform(layer)
    height, width = (transform.integer("crop_size", 0) or extent for extent in _resized_to(layer))
    if all(_yolo_size(transform)):
        height, width = _yolo_size(transform)
    if isinstance(options.size, tuple):
        width, height = options.size
    means = len(transform.numbers("mean_value"))
    if layer.type == "ImageData":
        channels = 3 if reading.flag("is_color", True) else 1
    else:
        channels = means if means > 1 else 3 if transform.flag("force_color") else int(transform.flag("force_gray"))
    shape = (reading.integer("batch_size", 1), channels, height, width)
    return shape if all(shape) else None


def _reading(layer: Declared) -> Message:
    return layer.message.child(next((key for key in _BATCHED_BLOCKS if key in layer.message), "data_param"))


def _transform(layer: Declared) -> Message:
    """Old files have its fields in the data layer's own block."""
    return layer.message.child("transform_param") if "transform_param" in layer.message else _reading(layer)
