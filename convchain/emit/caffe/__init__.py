"""A prototxt and a caffemodel that stock BVLC Caffe 1.0 loads."""

from convchain.emit.caffe.files import write

__all__ = ["write"]
