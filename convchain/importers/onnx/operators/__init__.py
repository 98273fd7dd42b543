"""One function for each operator, or for each family of them. Importing a module registers its functions."""

from convchain.importers.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    control_flow,
    indexing,
    layout,
    linear,
    nms,
    normalisation,
    pooling,
    quantized,
    recurrent,
    reductions,
    resampling,
    sequences,
    unpooling,
)
