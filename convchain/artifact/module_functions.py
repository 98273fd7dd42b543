"""The functions of a compiled module, which emit/tvm/ writes and runtime/ calls. Stored modules hold these names."""

# Relax functions, which TVM's virtual machine runs. Each of these three takes the inputs in order.
# A CPU module with the C interface has only the first, and nothing else that is named here.
MAIN = "main"  # returns the output, or a tuple of them
PROFILE = "profile"  # returns a timestamp for each kernel's start and for the end, and the kernels' labels as JSON
TRACE = "trace"  # like MAIN, but also passes each layer's result to SHOW_RESULT

# The callback that the runtime registers with TVM before it calls TRACE.
SHOW_RESULT = "convchain.show_result"

# TIR functions around the network, in modules whose one input has four axes.
RESIZE_PHOTO = "resize_photo"  # on the CPU
FIT_PHOTO = "fit_photo"  # on the GPU
FILTER_SCORES = "filter_scores"  # on the GPU

# CUDA modules with fixed shapes also offer MAIN and PROFILE in parts, so that the runtime can record its own graphs.
LABELS = "labels"  # returns PROFILE's labels


def tensors_of(function: str) -> str:
    """Allocates the inputs, the outputs, the timestamps and the workspace."""
    return f"{function}_tensors"


def launches_of(function: str) -> str:
    """Takes those tensors, launches the kernels, and allocates nothing."""
    return f"{function}_launches"
