"""One function for each operator, or for each family of them. Importing a module registers its functions."""

from convchain.importers.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    indexing,
    layout,
    linear,
    nms,
    normalisation,
    pooling,
    recurrent,
    reductions,
    resampling,
)
