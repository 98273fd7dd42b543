"""Convert Darknet, Caffe and old ONNX models to conformant ONNX, stock Caffe, Relay and fast TVM modules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from convchain.errors import ConvchainError
from convchain.version import VERSION as __version__

if TYPE_CHECKING:
    from convchain import zoo
    from convchain.loading import load
    from convchain.model import Model
    from convchain.runtime import Detection, PhotoResult, Prediction, Runner
    from convchain.tools.auditing import audit
    from convchain.tools.evaluation import evaluate
    from convchain.tools.inspection import inspect
    from convchain.tools.timing import bench

__all__ = [
    "ConvchainError",
    "Detection",
    "Model",
    "PhotoResult",
    "Prediction",
    "Runner",
    "__version__",
    "audit",
    "bench",
    "evaluate",
    "inspect",
    "load",
    "zoo",
]

# Imported on first use, so that the command starts without NumPy.
_MODULES = {
    "Detection": "runtime",
    "Model": "model",
    "PhotoResult": "runtime",
    "Prediction": "runtime",
    "Runner": "runtime",
    "audit": "tools.auditing",
    "bench": "tools.timing",
    "evaluate": "tools.evaluation",
    "inspect": "tools.inspection",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name == "zoo":
        return import_module("convchain.zoo")
    if name not in _MODULES:
        raise AttributeError(f"module 'convchain' has no attribute {name!r}")
    return getattr(import_module(f"convchain.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
