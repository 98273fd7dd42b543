"""What the compiler's side takes from TVM beyond its public API: private names, attributes and registries.

Check this file and runtime/tvm_internals.py on each upgrade of TVM.
"""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx
from tvm.tirx import compilation_pipeline
from tvm.tirx.script.builder import ir as T

from convchain.system.environment import environment

# Functions of TVM's runtime that our Relax code calls.
TO_DEVICE = "vm.builtin.to_device"
CACHED_ALLOCATION = "vm.builtin.cuda_graph.get_cached_alloc"
RUN_OR_CAPTURE = "vm.builtin.cuda_graph.run_or_capture"

# Annotates a buffer that TVM must leave on the stack, instead of taking it from its workspace pool.
ON_STACK = {"disable_lower_builtin": True}

_OUTLINE = "compute_scope"  # LLVM gets the body of this attribute as a separate function, which it never inlines
_ALREADY_LOWERED, _DEVICE_KERNEL_LAUNCH = 1, 2  # calling conventions
_LAUNCH_PARAMETERS = ["blockIdx.x", "threadIdx.x", "tirx.use_dyn_shared_memory"]
_DEPENDENT_LAUNCH = "tirx.use_programtic_dependent_launch"  # the typo is TVM's


def outlining(name: str) -> AbstractContextManager[Any]:
    """The TIR that is written in this block becomes a function of its own."""
    return T.attr(0, _OUTLINE, name)


def outlined(name: str, body: tirx.Stmt) -> tirx.Stmt:
    """The same for TIR that is already written."""
    return tirx.AttrStmt(0, _OUTLINE, ir.StringImm(name), body)


def as_c_function(function: tirx.PrimFunc, name: str) -> tirx.PrimFunc:
    """C calls it by `name`, with its parameters as they are. It returns 0, since TVM allows nothing else."""
    return function.with_attr({"global_symbol": name, "calling_conv": _ALREADY_LOWERED})


def as_cuda_kernel(function: tirx.PrimFunc, name: str, arch: int, dependent_launch: bool) -> tirx.PrimFunc:
    """The host calls it by `name`, with its arguments and then the blocks, the threads and the shared bytes."""
    return function.with_attr(
        {
            "global_symbol": name,
            "target": tvm.target.Target({"kind": "cuda", "arch": f"sm_{arch}"}),
            "calling_conv": _DEVICE_KERNEL_LAUNCH,
            "tirx.is_global_func": True,
            "tirx.kernel_launch_params": [_DEPENDENT_LAUNCH] * dependent_launch + _LAUNCH_PARAMETERS,
        }
    )


def keeping_cuda_source() -> AbstractContextManager[None]:
    """A module that is built in this block holds its kernels as source, which is compiled when it is loaded."""
    return environment(TVM_COMPILE_FORCE_FALLBACK="1")


def build(relax_module: ir.IRModule, tir_module: ir.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
    """Compiles with only the passes that code generation needs. The stock ones would spend seconds for nothing."""
    lower = ir.transform.Sequential(
        [
            relax.transform.LowerAllocTensor(),
            relax.transform.LowerRuntimeBuiltin(),
            relax.transform.ComputePrimValue(),
            relax.transform.VMShapeLower(),
            relax.transform.AttachGlobalSymbol(),
        ]
    )
    with target:  # which is also where TVM's CUDA compiler looks for the architecture
        module = lower(relax_module)
        module.update(tir_module)  # after AttachGlobalSymbol, so that the kernels stay private
        return relax.build(module, target, relax_pipeline=None, tir_pipeline=_tir_pipeline())


@cache
def _tir_pipeline() -> str:
    """TVM takes a pipeline only by a registered name."""
    host_passes, device_passes = compilation_pipeline.finalize_host_passes, tirx.transform.LowerIntrin
    name = "convchain"
    compilation_pipeline.register_tir_pipeline(
        name, lambda: (tirx.transform.MakePackedAPI(), host_passes, device_passes)
    )
    return name


def serialised_imports(module: tvm.runtime.Module) -> tuple[str, np.ndarray]:
    """The symbol under which TVM's loader looks for the bytecode and the device code, and their bytes."""
    content = np.from_dlpack(tvm.get_global_func("runtime.ModulePackImportsToTensor")(module))
    return tvm.get_global_func("runtime.ModuleImportsBlobName")(), content
