"""Kernels for NVIDIA GPUs, and the host code that launches them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import tvm

from convchain import cuda_toolkit
from convchain.emit.tvm import internals
from convchain.emit.tvm.cuda import module
from convchain.emit.tvm.cuda.gpu import Gpu
from convchain.emit.tvm.cuda.program import CudaProgram
from convchain.emit.tvm.library import Compiled
from convchain.ir import Graph
from convchain.system.progress import Progress


def build(graph: Graph, typical_sizes: Mapping[str, int], target: tvm.target.Target, progress: Progress) -> Compiled:
    """Kernels for the GPU present are compiled now, to machine code for it and PTX for later ones.

    For any other the module holds their source, until it is loaded.
    """
    gpu = Gpu.of(target)
    program = CudaProgram(graph, typical_sizes, gpu, progress)
    progress("Compiling", 0, 0)
    if gpu.arch == cuda_toolkit.present_arch() and cuda_toolkit.compiler():
        compiling: AbstractContextManager = cuda_toolkit.compiling_for(gpu.arch, and_later=True)
    else:
        compiling = internals.keeping_cuda_source()
    with compiling:
        return Compiled(module.build(program, target))
