"""Caffe: a prototxt, with the weights in a caffemodel."""

# These modules register the layer types.
from convchain.importers.caffe import (  # noqa: F401
    batch_norm,
    crop,
    ctc,
    elementwise,
    movement,
    normalising,
    pooling,
    priors,
    rcnn,
    recurrent,
    resizing,
    ssd,
    weighted,
    yolo,
)
from convchain.importers.caffe.reader import read

__all__ = ["read"]
