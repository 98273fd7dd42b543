"""Reads the protobuf and its tensors. Nothing is allocated before its size is known to be real."""

import math
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper

from convchain.errors import ConvchainError, file_errors
from convchain.importers.files import MAX_LAYERS, MAX_WEIGHT_BYTES, checked_size
from convchain.ir.dims import shape_text
from convchain.system.paths import is_present

MAX_MODEL_BYTES = 2 << 30  # protobuf's own limit
_DTYPES = "float16 float32 float64 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905
_BY_CODE: dict[int, str] = {helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in _DTYPES}


def parse(path: Path) -> ModelProto:
    if not checked_size(path, MAX_MODEL_BYTES):
        raise ConvchainError(f"{path} is empty. Copy or download it again.")
    try:
        with file_errors("read", path):
            model = ModelProto.FromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError) as error:
        raise ConvchainError(
            f"{path} cannot be decoded: it is truncated, damaged or not an ONNX file. Copy or download it again."
        ) from error
    if not model.graph.output:
        raise ConvchainError(f"{path} has no graph with outputs: it is incomplete, or not an ONNX model.")
    if len(model.graph.node) > MAX_LAYERS:
        raise ConvchainError(f"{path} has {len(model.graph.node):,} nodes; the limit is {MAX_LAYERS:,}.")
    return model


def text(name: str | bytes) -> str:
    """Protobuf hands over bytes where a name is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def dtype_of(code: int) -> str:
    if code not in _BY_CODE:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise ConvchainError(f"the data type {name} is not supported. Export the model in float32.")
    return _BY_CODE[code]


class TensorReader:
    """Decodes the tensors of the model at `path`, and remembers the external files that it opened."""

    def __init__(self, path: Path) -> None:
        self.files = {path: None}
        self._folder = path.parent
        self._external_bytes = 0

    def read(self, tensor: TensorProto) -> np.ndarray:
        dtype, shape = np.dtype(dtype_of(tensor.data_type)), tuple(tensor.dims)
        damaged = ConvchainError(
            f"the data of tensor {text(tensor.name)!r} does not fit its shape {shape_text(shape)}. The file is damaged."
        )
        if min(shape, default=0) < 0 or tensor.HasField("segment"):
            raise damaged
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, dtype, math.prod(shape)).reshape(shape)
            return numpy_helper.to_array(tensor)
        except ValueError as error:
            raise damaged from error

    def _external(self, tensor: TensorProto, dtype: np.dtype, count: int) -> np.ndarray:
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        location, offset, length = entries.get("location", ""), int(entries.get("offset", 0)), count * dtype.itemsize
        if offset < 0 or int(entries.get("length", length)) != length:
            raise ValueError(entries)
        path = self._folder / location.replace("\\", "/")
        try:
            is_inside = path.resolve().is_relative_to(self._folder.resolve())
        except RuntimeError:  # links that form a loop
            is_inside = False
        if not is_inside:
            raise ConvchainError(
                f"its weights are said to be in {location}, which is outside the model's folder. That is not allowed: "
                "save the model again with its external data beside it, as a file rather than a link."
            )
        if not is_present(path):
            raise ConvchainError(f"its weights are in {location}, which is missing. Copy that file to {path}.")
        if (size := checked_size(path, MAX_WEIGHT_BYTES)) < offset + length:
            raise ConvchainError(f"{location} is truncated: it ends after {size:,} bytes. Copy it again.")
        self._external_bytes += length
        if self._external_bytes > MAX_WEIGHT_BYTES:
            raise ConvchainError(f"the weights exceed the limit of {MAX_WEIGHT_BYTES:,} bytes.")
        self.files[path] = None
        with file_errors("read", path):
            return np.fromfile(path, dtype.newbyteorder("<"), count, offset=offset)
