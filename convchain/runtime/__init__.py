"""Opens and runs artifacts. It needs no importer and no emitter."""

from convchain.runtime.batches import PhotoResult
from convchain.runtime.results import Detection, Prediction
from convchain.runtime.runner import Runner

__all__ = ["Detection", "PhotoResult", "Prediction", "Runner"]
