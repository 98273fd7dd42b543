"""Every way in which a net gets its data, and how it wants a photo prepared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from convchain.importers.caffe.message import Message
from convchain.importers.caffe.net import Declared, Net
from convchain.importers.imported import Note
from convchain.importers.shapes import chosen_shapes
from convchain.ir import Node, TensorType, at, ops
from convchain.ir.build import filled
from convchain.ir.dims import static
from convchain.metadata import Preprocessing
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
    for source in inputs:
        if source.shape is None and source.name not in options.input_shapes:
            raise source.place.error(
                None, f"the file does not give the shape of {source.name}. Pass --input-shape {source.name}=NxCxHxW."
            )

    shapes, sizes = chosen_shapes({source.name: source.shape or () for source in inputs}, options)
    nodes = {}
    for name, source in sources.items():
        with at(source.place.origin):
            if name in shapes:
                nodes[name] = ops.Input(name, TensorType(shapes[name]))()
            else:
                nodes[name] = filled(source.fill or 0, static(source.shape or ()))
    return nodes, sizes


def preprocessing(layers: Sequence[Declared], options: Options, notes: list[Note]) -> Preprocessing | None:
    """What the first transform_param says. Caffe reads photos as BGR, from 0 to 255."""
    holders = [layer for layer in layers if layer.is_data or "transform_param" in layer.message]
    transform = _transform(holders[0]) if holders else None
    if transform and "mean_file" in transform and not options.mean:
        options.refuse("scale", "channel_order", because="the mean is in a mean_file, so give it with --mean too")
        notes.append(Note(str(transform.origin), "the mean is in a mean_file", "to run photos, give it with --mean"))
        return None
    if transform and (holders[0].type in ("Data", "ImageData") or "transform_param" in holders[0].message):
        return Preprocessing(
            fit="crop" if transform.integer("crop_size", 0) else "stretch",
            channel_order="bgr",
            mean=tuple(transform.numbers("mean_value")) or (0.0,),
            scale=(transform.number("scale", 1.0),),
        )
    return Preprocessing(channel_order="bgr") if options.mean or options.scale or options.channel_order else None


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
    height, width = (
        transform.integer("crop_size", 0) or reading.integer(key, 0) for key in ("new_height", "new_width")
    )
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
