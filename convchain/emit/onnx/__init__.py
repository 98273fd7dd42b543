"""ONNX that every consumer takes: standard operators, explicit pads, and no shape arithmetic unless dynamic."""

from convchain.emit.onnx.file import write

__all__ = ["write"]
