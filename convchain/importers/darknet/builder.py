"""Walks the cfg's sections and builds a network from them."""

from dataclasses import dataclass
from pathlib import Path

from convchain.errors import ConvchainError
from convchain.importers.darknet.cfg import MAX_COUNT, Block
from convchain.importers.darknet.kinds import DARKNET, KINDS, NET_TRAINING_KEYS
from convchain.importers.darknet.network import Network
from convchain.importers.darknet.section import Section
from convchain.importers.darknet.weights import ByteCounter, Header, Weights
from convchain.importers.imported import Note
from convchain.importers.shapes import chosen_shapes
from convchain.ir import Origin, Shape, TensorType, at, ops
from convchain.options import Options

NET_KEYS = ("width", "height", "channels", "inputs", "letter_box")
_SHORT_NAMES = {"convolutional": "conv", "deconvolutional": "deconv", "depthwise_convolutional": "depthwise"}


@dataclass(frozen=True)
class Built:
    net: Network
    letterbox: bool
    notes: list[Note]


def build(
    path: Path, blocks: list[Block], options: Options, dialect: str | None, weights: Weights, header: Header
) -> Built:
    """`dialect` may be an inferred one. Text that forks read differently needs one that the user chose."""
    notes: list[Note] = []
    fork = dialect or "alexeyab"
    parser = options.dialect if options.dialect in DARKNET else None  # PyTorch's trainers have none of their quirks
    settings = Section(blocks[0], Origin("input", path.name, blocks[0].line), parser, notes)
    settings.select(NET_KEYS, (), NET_TRAINING_KEYS.split(), fork)
    shapes, sizes = chosen_shapes({"input": _declared_shape(settings, options)}, options)
    with at(settings.origin):
        x = ops.Input("input", TensorType(shapes["input"]))()

    sections = []
    for index, block in enumerate(blocks[1:]):
        kind = KINDS[block.name]
        name = f"{_SHORT_NAMES.get(kind.name, kind.name.lower())}_{index}"
        sections.append(Section(block, Origin(name, path.name, block.line), parser, notes))
        sections[-1].select(kind.keys_of(fork), kind.all_keys, kind.inert_keys, fork)

    net = Network(x, sections, path.parent, weights, header, dialect, sizes)
    for section in sections:
        with at(section.origin):
            x = KINDS[section.block.name].build(section, net, x)
            if net.index in net.undefined:
                x = ops.Reshape(x.shape)(x)  # a new node, so that only its readers inherit the refusal
        if x.rank == 4 and net.image(section, x)[1] > MAX_COUNT:
            raise section.error(None, f"its {x.shape[1]:,} channels are above the limit of {MAX_COUNT:,}.")
        net.layers.append(x)
        if isinstance(weights, ByteCounter):
            weights.ends.append((weights.size, section.origin))
    return Built(net, settings.flag("letter_box"), notes)


def _declared_shape(settings: Section, options: Options) -> Shape:
    channels, height, width = (settings.integer(key, 0, least=0) for key in ("channels", "height", "width"))
    inputs = settings.integer("inputs", 0, least=0)
    if channels > MAX_COUNT:
        raise settings.error("channels", f"channels={channels} is above the limit of {MAX_COUNT:,}.")
    if channels and ((height and width) or isinstance(options.size, tuple)):
        if inputs and inputs != channels * height * width:
            raise settings.error("inputs", f"inputs={inputs} is not width * height * channels.")
        shape: Shape = (1, channels, height, width)
    elif inputs:
        shape = (1, inputs)
    else:
        raise settings.error(None, "[net] needs width, height and channels.")
    given = options.input_shapes.get("input", shape)
    if len(given) != len(shape) or given[1] != shape[1]:
        raise ConvchainError(f"--input-shape must have {len(shape)} axes, with the cfg's {shape[1]} on the second.")
    return shape
