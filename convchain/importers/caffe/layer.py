"""What the function of a layer type works with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from convchain.importers.caffe.caffemodel import Stored
from convchain.importers.caffe.coordinates import Coordinates
from convchain.importers.caffe.message import Message
from convchain.importers.caffe.net import Declared
from convchain.importers.caffe.weights import Weights
from convchain.importers.imported import Note
from convchain.ir import Dim, Node, Shape, ShapeError, Window
from convchain.ir.detection import NmsRule
from convchain.ir.dims import is_static, shape_text, static


@dataclass
class Context:
    """What all layers of a net share."""

    weights: Weights
    notes: list[Note]
    sizing: str  # the fork whose rule for sizes applies, if the net needs one that leaves no trace in the file
    fields_in_use: frozenset[str] = frozenset()  # the layers' top-level fields, which hint at the fork
    coordinates: Coordinates = field(default_factory=Coordinates)
    # For each mask of a max pooling: its window, and the height and width that it pooled.
    masks: dict[Node, tuple[Window, Shape]] = field(default_factory=dict)
    # The results of ContinuationIndicator layers.
    single_starts: set[Node] = field(default_factory=set)
    # For each result of a DetectionOutput: how many classes it has, and the limits that the layer itself applies.
    detectors: dict[Node, tuple[int, NmsRule]] = field(default_factory=dict)


@dataclass
class CaffeLayer:
    """One layer while it is being imported: its fields, and its weights."""

    declared: Declared
    param: Message  # its parameter block
    context: Context
    blobs_taken: int = 0
    is_view: bool = False  # whether in Caffe its tops share their memory with its bottom
    may_overwrite: bool = False

    @property
    def top_count(self) -> int:
        return len(self.declared.tops)

    @property
    def stored(self) -> list[Stored]:
        return self.context.weights.own(self.declared)

    def blob(self, role: str, shape: Sequence[Dim], filler: str = "", default: float = 0) -> np.ndarray:
        """Its next blob of weights. Without stored ones the block `filler` makes it, or else `default`."""
        if not is_static(shape):
            raise ShapeError(f"its {role} of {shape_text(shape)} must have a fixed size, so that cannot be dynamic.")
        index, self.blobs_taken = self.blobs_taken, self.blobs_taken + 1
        default = 0 if filler in self.param else default
        return self.context.weights.take(self.declared, index, role, static(shape), self.param.child(filler), default)

    def bias(self, count: int) -> np.ndarray:
        """For the types whose bias_term is on by default."""
        has_bias = self.param.flag("bias_term", True)
        return self.blob("bias", [count], "bias_filler") if has_bias else np.zeros(count, "f4")

    def axis(self, x: Node, default: int = 1, key: str = "axis") -> int:
        axis = self.param.integer(key, default, least=-(2**31))
        if not -x.rank <= axis < x.rank:
            raise self.param.error(key, f"{key} is {axis}, but the input {shape_text(x.shape)} has no such axis.")
        return axis % x.rank

    def pair(self, both: str, prefix: str, default: int | None, least: int = 1) -> tuple[int, int]:
        """For height and width: the one field `both`, or the two that are `prefix` with _h and _w."""
        keys = f"{prefix}_h", f"{prefix}_w"
        if keys[0] not in self.param and keys[1] not in self.param:
            return (self.param.integer(both, default, least),) * 2
        if both in self.param:
            raise self.param.error(both, f"give {both}, or {keys[0]} and {keys[1]}, but not both.")
        down, across = (self.param.integer(key, None if least else 0, least) for key in keys)
        return down, across

    def note(self, finding: str, action: str) -> None:
        self.context.notes.append(Note(str(self.declared.origin), finding, action))


def image(x: Node) -> Shape:
    if x.rank != 4:
        raise ShapeError(f"it needs an input of [N, C, H, W], not {shape_text(x.shape)}.")
    return x.shape


def channels(x: Node) -> int:
    if x.rank < 2 or not isinstance(x.shape[1], int):
        raise ShapeError(f"it needs a fixed number of channels on axis 1, but the input is {shape_text(x.shape)}.")
    return x.shape[1]


def require_shape(found: Shape, wanted: Shape) -> None:
    """Caffe never broadcasts. Two symbolic extents are left for the ops to compare."""
    pairs = zip(found, wanted, strict=False)
    if len(found) != len(wanted) or any(a != b and (isinstance(a - b, int) or 1 in (a, b)) for a, b in pairs):
        raise ShapeError(f"it gets {shape_text(found)} where it needs {shape_text(wanted)}. Check the input's size.")
