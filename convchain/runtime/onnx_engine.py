"""Runs an ONNX file in onnxruntime."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from convchain.errors import ConvchainError
from convchain.ir import TensorType
from convchain.ir.dims import symbol
from convchain.metadata import ONNX_KEY, Metadata

_FATAL_ONLY = 4  # errors come back as exceptions
_DTYPES = {"float": "float32", "double": "float64"}


class OnnxEngine:
    def __init__(self, path: Path, threads: int) -> None:
        self._path = path
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no narrower base class
            raise ConvchainError(f"onnxruntime cannot load {path}: {error}") from error
        stored = self._session.get_modelmeta().custom_metadata_map.get(ONNX_KEY)
        inputs, outputs = _types(self._session.get_inputs()), _types(self._session.get_outputs())
        self.metadata = (
            Metadata.from_json(stored, str(path)) if stored else Metadata("onnx", inputs=inputs, outputs=outputs)
        )

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self._session.run(list(self.metadata.outputs), dict(zip(self.metadata.inputs, arrays, strict=True)))
        except Exception as error:
            raise ConvchainError(f"onnxruntime cannot run {self._path}: {error}") from error


def _types(values: list[onnxruntime.NodeArg]) -> dict[str, TensorType]:
    """The signature of a file that convchain did not write."""
    types = {}
    for index, value in enumerate(values):
        element = value.type.removeprefix("tensor(").removesuffix(")")
        shape = (dim if isinstance(dim, int) else symbol(f"any_{index}_{axis}") for axis, dim in enumerate(value.shape))
        types[value.name] = TensorType(tuple(shape), _DTYPES.get(element, element))
    return types
