"""Lowers the IR to TVM: to plain Relax, or to a compiled module that runs on kernels of our own."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tvm

from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import PRECISIONS
from convchain.emit.tvm import cpu, cuda, library, relax, stock, targets
from convchain.emit.tvm.library import Compiled
from convchain.errors import ConvchainError
from convchain.ir import Graph
from convchain.system.progress import Progress


def write(graph: Graph, metadata: Metadata, path: Path, target_option: targets.Option, progress: Progress) -> None:
    in_integers = PRECISIONS[metadata.precision].integer_products
    target = targets.parse(target_option, in_integers)
    is_cpu = target.kind.name == "llvm"
    if metadata.precision == "fp16" and is_cpu:
        raise ConvchainError("--precision fp16 is for GPU targets and for ONNX. On a CPU, use fp32 or int16.")
    if in_integers and not is_cpu:
        raise ConvchainError(f"--precision {metadata.precision} is for CPU targets. On a GPU, use fp32 or fp16.")
    linker = library.find_linker(target.host.attrs["mtriple"])
    sizes = {name: metadata.default_sizes[name] for name in graph.symbols}
    compiled = _build(graph, sizes, target, progress, in_integers)
    progress("Linking", 0, 0)
    described = targets.describe(target) | ({"integer_share": compiled.integer_share} if in_integers else {})
    library.export(compiled, replace(metadata, target=described), path, linker)


def _build(
    graph: Graph, typical_sizes: Mapping[str, int], target: tvm.target.Target, progress: Progress, in_integers: bool
) -> Compiled:
    if not targets.has_own_kernels(target):
        progress("Compiling with TVM's stock pipeline", 0, 0)
        return Compiled(stock.build(relax.lower(graph), target))
    if target.kind.name == "cuda":
        return cuda.build(graph, typical_sizes, target, progress)
    return cpu.build(graph, typical_sizes, target, progress, in_integers)
