"""Finds each layer's weights: given by the user, stored under its name, shared, or made by its filler."""

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from convchain.artifact.caffe_schema import MAX_CAFFEMODEL_BYTES
from convchain.errors import some_of
from convchain.importers.caffe.blobs import fitted
from convchain.importers.caffe.caffemodel import Stored, written_blobs
from convchain.importers.caffe.message import Message
from convchain.importers.caffe.net import Declared
from convchain.importers.files import missing_weights
from convchain.importers.imported import Note
from convchain.importers.random_weights import RandomWeights
from convchain.ir import ShapeError
from convchain.ir.dims import shape_text

SUFFIX = ".caffemodel"

_SHARING_FIELDS = ("name", "share_mode", "lr_mult", "decay_mult")
_ROLES_WITHOUT_FILLER = ("mean", "variance", "factor")
_NAMES_SHOWN = 5
_MISMATCH = "Check bias_term, and that the weights belong to this prototxt."


class Weights:
    """`stored` is None if there is no caffemodel. `given` has the first blob of some layers, and goes before it."""

    def __init__(
        self,
        model: Path,
        layers: Sequence[Declared],
        stored: Mapping[str, list[Stored]] | None,
        given: Mapping[str, np.ndarray],
        random: bool,
        notes: list[Note],
    ) -> None:
        self._model, self._stored, self._given, self._notes = model, stored, given, notes
        self._random = RandomWeights() if random else None
        self._bytes_made = 0
        self._takers: dict[str, Declared] = {}
        self._first_uses: dict[str, np.ndarray] = {}
        by_name = {layer.name: layer for layer in reversed(layers)}
        self._unclaimed = [name for name in stored or () if name not in by_name]
        # Of several layers that store one shared blob, the last in the file wins.
        self._shared = {
            share: blob
            for name, blobs in (stored or {}).items()
            if name in by_name
            for share, blob in zip(_share_names(by_name[name]), blobs, strict=False)
            if share
        }

    def own(self, layer: Declared) -> list[Stored]:
        return (self._stored or {}).get(layer.name) or written_blobs(layer.message)

    def take(
        self, layer: Declared, index: int, role: str, shape: tuple[int, ...], filler: Message, default: float
    ) -> np.ndarray:
        """Blob `index` of the layer. `default` is the value of a constant filler that states none."""
        if layer.name in (self._stored or ()) and (first := self._takers.setdefault(layer.name, layer)) is not layer:
            raise ShapeError(f"the layer on line {first.origin.line} has the same name, and weights go by name.")
        sharing = dict(enumerate(layer.message.children("param"))).get(index, Message("param", layer.origin))
        sharing.check_fields(_SHARING_FIELDS)
        share = sharing.string("name", "")
        any_shape = sharing.choice("share_mode", ("STRICT", "PERMISSIVE"), "STRICT") == "PERMISSIVE"
        given = self._given.get(layer.name) if index == 0 else None
        if share in self._first_uses:
            if given is not None:
                raise ShapeError(f"--blob names it, but it shares {share!r}. Name the first layer that has that.")
            values = self._first_uses[share]
            if values.size != math.prod(shape) or (values.shape != shape and not any_shape):
                raise ShapeError(f"the shared {share!r} is {shape_text(values.shape)}, but here {shape_text(shape)}.")
            return values.reshape(shape)

        own = self.own(layer)
        if own and index >= len(own):
            raise ShapeError(f"{own[0].file} has {len(own)} blobs for it, but it needs a {role} too. {_MISMATCH}")
        blob = self._shared.get(share) or (own[index] if own else None)
        if given is not None:
            values = fitted(given, role, shape)
            if blob:
                self._notes.append(Note(str(layer.origin), f"{blob.file} has its {role} too", "--blob's is used"))
        elif blob:
            values = _checked(blob, role, shape, any_shape=blob not in own)
        else:
            values = self._made(layer, role, shape, filler, default, is_first=index == 0)
        if share:
            self._first_uses[share] = values
        return values

    def check_all_taken(self, layer: Declared, taken: int) -> None:
        if layer.name in self._given and not taken:
            raise ShapeError("--blob names it, but it has no weights.")
        if len(own := self.own(layer)) > taken:
            raise ShapeError(f"{own[0].file} has {len(own)} blobs for it, but it uses {taken}. {_MISMATCH}")

    def reserve(self, shape: Sequence[int]) -> None:
        """Call this before making an array whose size the text alone decides."""
        self._bytes_made += 4 * math.prod(shape)
        if self._bytes_made > MAX_CAFFEMODEL_BYTES:
            raise ShapeError(
                f"with its weights of {shape_text(shape)} the net exceeds the limit of {MAX_CAFFEMODEL_BYTES:,} bytes."
            )

    def _made(
        self, layer: Declared, role: str, shape: tuple[int, ...], filler: Message, default: float, is_first: bool
    ) -> np.ndarray:
        self.reserve(shape)
        kind = filler.string("type", "constant")
        if self._random and kind != "bilinear":
            if role == "factor":
                return np.ones(shape, "f4")
            return self._random.take(role, *shape or (1,)).reshape(shape)
        value = filler.number("value", default)
        if kind == "bilinear":
            values = _bilinear(shape)
        elif kind == "constant" and role not in _ROLES_WITHOUT_FILLER and (value or role != "kernel"):
            values = np.full(shape, value, "f4")
        elif self._stored is None:
            raise missing_weights(self._model, SUFFIX)
        else:
            spare = some_of(self._unclaimed, _NAMES_SHOWN)
            raise ShapeError(
                "the caffemodel has no weights under this name, and Caffe would silently run the layer with "
                f"{'zeros' if kind == 'constant' else 'random values'}. Was it renamed, or is the file for another net?"
                + (f" No layer takes the weights of {spare}." if spare else "")
                + (f" If a script fills it in, pass --blob {shlex.quote(layer.name)}=FILE.npy." if is_first else "")
            )
        self._notes.append(Note(str(layer.origin), "it has no stored weights", "its filler makes them, as in Caffe"))
        return values


def _share_names(layer: Declared) -> list[str]:
    return [sharing.string("name", "") for sharing in layer.message.children("param")]


def _checked(blob: Stored, role: str, shape: tuple[int, ...], any_shape: bool) -> np.ndarray:
    if not blob.is_complete:
        raise ShapeError(
            f"its {role} in {blob.file} has {blob.values.size:,} values for a shape of {shape_text(blob.shape)}. "
            "The file is damaged, or holds weights in a fork's compressed form."
        )
    if not blob.fits(shape) and not (any_shape and blob.values.size == math.prod(shape)):
        raise ShapeError(
            f"its {role} needs the shape {shape_text(shape)}, but {blob.file} has {shape_text(blob.shape)}. "
            "Check num_output and the input's size against the prototxt that trained the weights."
        )
    if not np.isfinite([blob.values.min(), blob.values.max()]).all():
        raise ShapeError(
            f"its {role} in {blob.file} holds NaN or infinity. Training diverged; use an earlier snapshot."
        )
    return blob.values.reshape(shape)


def _bilinear(shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) != 4 or shape[2] != shape[3]:
        raise ShapeError(f"the bilinear filler makes square 2-D kernels, not {shape_text(shape)}.")
    reach = math.ceil(shape[3] / 2)
    ramp = 1 - np.abs(np.arange(shape[3]) / reach - (2 * reach - 1 - reach % 2) / (2 * reach))
    return np.tile(np.outer(ramp, ramp).astype("f4"), (*shape[:2], 1, 1))
