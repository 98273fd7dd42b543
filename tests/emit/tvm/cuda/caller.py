"""Calls a module with TVM's runtime alone: python caller.py MODULE IMAGE INPUTS.npz..., to write INPUTS.out.npz.

It does without `import tvm`, which takes seconds under AddressSanitizer. IMAGE is the compiled kernels.
"""

import ctypes
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tvm_ffi

GPU, CPU = tvm_ffi.device("cuda", 0), tvm_ffi.device("cpu", 0)
EXACT_SIZES = 1  # TVM's allocator without a pool

module, image, *paths = map(Path, sys.argv[1:])
for library in ("libtvm_runtime.so", "libtvm_runtime_cuda.so"):
    ctypes.CDLL(Path(find_spec("tvm").origin).parent / "lib" / library, ctypes.RTLD_GLOBAL)
tvm_ffi.register_global_func("tvm_callback_cuda_compile", lambda source: image.read_bytes())


def copied(tensor, device):
    return tvm_ffi.get_global_func("vm.builtin.to_device")(tensor, device.dlpack_device_type(), 0)


machine = tvm_ffi.load_module(module)["vm_load_executable"]()
machine["vm_initialization"](GPU.dlpack_device_type(), 0, EXACT_SIZES, CPU.dlpack_device_type(), 0, EXACT_SIZES)
# All calls come first, to show that a call leaves the results of earlier ones alone.
results = [machine["main"](*(copied(tvm_ffi.from_dlpack(x), GPU) for x in np.load(path).values())) for path in paths]
for path, result in zip(paths, results, strict=True):
    tensors = [result] if isinstance(result, tvm_ffi.Tensor) else result
    np.savez(path.with_suffix(".out.npz"), *(np.from_dlpack(copied(y, CPU)) for y in tensors))
