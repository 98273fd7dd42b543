"""The table of layer types: how each is built, and which fields it reads."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from convchain.importers.caffe import vendors
from convchain.ir import Node

# Takes the CaffeLayer and one node for each bottom, and gives one node for each top.
type Build = Callable[..., Node | Sequence[Node]]

_LAYER_FIELDS = "name type bottom top blobs param include exclude phase loss_weight propagate_down"
# Caffe ignores the block of another type. These belong to types that are never built.
_OTHER_BLOCKS = (
    "input transform loss accuracy contrastive_loss hinge_loss infogain_loss python "
    "data dummy_data hdf5_data hdf5_output image_data memory_data window_data"
)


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
    """The top-level fields that a layer may have."""
    other_blocks = (f"{name}_param" for name in _OTHER_BLOCKS.split())
    own_blocks = (each.block for each in KINDS.values() if each.block)
    return frozenset([*_LAYER_FIELDS.split(), *vendors.LAYER_FIELDS, *other_blocks, *own_blocks])
