"""The table of layer types: how each is built, and which fields it reads."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.caffe.net import Declared
from convchain.ir import Node

# Takes the Layer and one node for each bottom, and gives one node for each top.
Build = Callable[..., Node | Sequence[Node]]

_LAYER_FIELDS = "name type bottom top blobs param include exclude phase loss_weight propagate_down"
# Caffe ignores the block of another type. These belong to types that are never built.
_OTHER_BLOCKS = (
    "input transform loss accuracy contrastive_loss hinge_loss infogain_loss python "
    "data dummy_data hdf5_data hdf5_output image_data memory_data window_data"
)
_FASTER_RCNN = "the Faster R-CNN family is not supported"
REFUSED = {
    "Python": "its code is not part of the model",
    "Filter": "the size of its result depends on the data",
    "Proposal": _FASTER_RCNN,
    "ROIPooling": _FASTER_RCNN,
    "PSROIPooling": _FASTER_RCNN,
}


@dataclass(frozen=True)
class Kind:
    name: str
    build: Build
    block: str  # the name of its parameter block, if it has one
    fields: tuple[str, ...]
    fork: str  # empty for BVLC Caffe
    in_place: bool  # whether Caffe gives the right result when a top is its bottom

    @cached_property
    def bottoms(self) -> tuple[int, float]:
        """The least and the most that it takes."""
        _, *parameters = inspect.signature(self.build).parameters.values()
        named = [each for each in parameters if each.kind != each.VAR_POSITIONAL]
        return sum(each.default is each.empty for each in named), len(named) if named == parameters else math.inf


KINDS: dict[str, Kind] = {}


def kind(
    name: str, block: str = "", fields: str = "", *, fork: str = "", in_place: bool = False
) -> Callable[[Build], Build]:
    """Register a layer type. The function's docstring goes into the manual."""

    def register(build: Build) -> Build:
        KINDS[name] = Kind(name, build, block, tuple(fields.split()), fork, in_place)
        return build

    return register


def layer_fields() -> frozenset[str]:
    """What may stand directly in a layer."""
    other_blocks = (f"{name}_param" for name in _OTHER_BLOCKS.split())
    return frozenset([*_LAYER_FIELDS.split(), *other_blocks, *(each.block for each in KINDS.values() if each.block)])


def unsupported(layers: Sequence[Declared]) -> ConvchainError | None:
    """One refusal that lists every type that cannot be built."""
    by_type: dict[str, list[Declared]] = {}
    for layer in layers:
        if layer.type not in KINDS and not layer.is_source:
            by_type.setdefault(layer.type, []).append(layer)
    if not by_type:
        return None
    lines = [
        f"{first.origin}{f' (and {len(others)} more)' if others else ''}: {_reason(first)}"
        for first, *others in by_type.values()
    ]
    return ConvchainError(
        "\n".join([*lines, "To convert the part before such a layer, name its bottoms in --outputs."])
    )


def _reason(layer: Declared) -> str:
    if layer.type in REFUSED:
        python = layer.message.child("python_param")
        code = f" ({python.string('module', '')}.{python.string('layer', '')})" if python.fields else ""
        return f"a {layer.type} layer{code} cannot be converted: {REFUSED[layer.type]}."
    return f"the layer type {layer.type} is not supported.{did_you_mean(layer.type, KINDS)}"
