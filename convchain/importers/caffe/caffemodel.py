"""Stored blobs: those of a caffemodel, and those written in the prototxt."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from convchain.artifact.caffe_schema import MAX_CAFFEMODEL_BYTES, net_message
from convchain.errors import ConvchainError, file_errors
from convchain.importers.caffe.message import Message, decoded
from convchain.importers.files import checked_size

_LEGACY_AXES = ("num", "channels", "height", "width")
_RAW_DTYPES = {0: "<f8", 1: "<f4", 2: "<f2"}


@dataclass(frozen=True, eq=False)
class Stored:
    values: np.ndarray  # flat
    shape: tuple[int, ...]
    is_legacy: bool  # whether the shape is padded to four axes, on the left
    file: str

    @property
    def is_complete(self) -> bool:
        return self.values.size == math.prod(self.shape)

    def fits(self, shape: tuple[int, ...]) -> bool:
        padded = (1,) * (4 - len(shape)) + shape if self.is_legacy else shape
        return self.shape == padded or math.prod(shape) == math.prod(self.shape) == 1


def read_caffemodel(path: Path) -> dict[str, list[Stored]]:
    """The blobs of each layer that has any, in the order in which Caffe would load them."""
    checked_size(path, MAX_CAFFEMODEL_BYTES)
    try:
        with file_errors("read", path):
            layers = _layers(net_message().FromString(path.read_bytes()), path.name)
            if not all(blob.is_complete for blobs in layers.values() for blob in blobs):
                # Some writers store floats one by one, where they do not look like bytes. Protobuf can pack them.
                packed = net_message(floats_as_bytes=False).FromString(path.read_bytes()).SerializeToString()
                layers = _layers(net_message().FromString(packed), path.name)
    except (DecodeError, ValueError) as error:
        raise ConvchainError(
            f"{path} is not a valid caffemodel: it is truncated, damaged, or another kind of file. Download it again."
        ) from error
    return layers


def written_blobs(layer: Message) -> list[Stored]:
    blobs = []
    for blob in layer.children("blobs"):
        blob.check_fields([*_LEGACY_AXES, "shape", "data", "diff", "double_data", "double_diff"])
        is_legacy = any(axis in blob for axis in _LEGACY_AXES)
        shape = tuple(blob.integer(axis, 0) for axis in _LEGACY_AXES) if is_legacy else blob.child("shape").dims()
        values = np.array(blob.numbers("double_data") or blob.numbers("data"), "f4")
        blobs.append(Stored(values, shape, is_legacy, layer.origin.file))
    return blobs


def unpack(blob: Any, file: str) -> Stored:
    """From a Blob message whose floats were parsed as bytes."""
    if blob.double_data:
        values = np.frombuffer(b"".join(blob.double_data), "<f8")
    elif blob.HasField("raw_data") and blob.raw_data_type in _RAW_DTYPES:
        values = np.frombuffer(blob.raw_data, _RAW_DTYPES[blob.raw_data_type])
    else:
        values = np.frombuffer(b"".join(blob.data), "<f4")
    is_legacy = any(blob.HasField(axis) for axis in _LEGACY_AXES)
    shape = tuple(getattr(blob, axis) for axis in _LEGACY_AXES) if is_legacy else tuple(blob.shape.dim)
    with np.errstate(all="ignore"):  # what overflows is refused when a layer takes it
        return Stored(values.astype("f4", copy=False), shape, is_legacy, file)


def _layers(net: Any, file: str) -> dict[str, list[Stored]]:
    records = [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]
    if not records:
        raise ConvchainError(f"{file} holds no layers. Is it empty, or a solver state in place of the caffemodel?")
    return {decoded(record.name): [unpack(blob, file) for blob in record.blobs] for record in records if record.blobs}
