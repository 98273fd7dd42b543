"""Convert Darknet, Caffe and old ONNX models to conformant ONNX and fast TVM modules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from convchain.errors import ConvchainError
from convchain.version import VERSION as __version__

if TYPE_CHECKING:
    from convchain.loading import load
    from convchain.model import Model
    from convchain.runtime import Detection, Runner

__all__ = ["ConvchainError", "Detection", "Model", "Runner", "__version__", "load"]

# Imported on first use, so that the command starts without NumPy.
_MODULES = {"load": "loading", "Model": "model", "Detection": "runtime", "Runner": "runtime"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'convchain' has no attribute {name!r}")
    return getattr(import_module(f"convchain.{_MODULES[name]}"), name)
