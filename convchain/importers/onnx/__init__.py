"""ONNX from opset 1 on, well-formed or not, for the operators of convolutional vision models."""

from convchain.importers.onnx.reader import read

__all__ = ["read"]
