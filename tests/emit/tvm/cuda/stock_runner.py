"""Calls a module with nothing but TVM: python stock_runner.py MODULE IMAGE INPUTS.npz..., to write INPUTS.out.npz."""

import ctypes
import sys
from pathlib import Path

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

# TVM_USE_RUNTIME_LIB=1 saves seconds, but TVM then leaves its CUDA library unloaded, and cannot compile.
ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))
tvm.register_global_func("tvm_callback_cuda_compile", lambda source: Path(sys.argv[2]).read_bytes(), override=True)
main = VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cuda(), "naive")["main"]
paths = [Path(name) for name in sys.argv[3:]]
# All calls come first, to show that a call leaves the results of earlier ones alone.
results = [main(*(tvm.runtime.tensor(x, tvm.cuda()) for x in np.load(path).values())) for path in paths]
for path, result in zip(paths, results, strict=True):
    np.savez(path.with_suffix(".out.npz"), *(y.numpy() for y in ([result] if hasattr(result, "numpy") else result)))
