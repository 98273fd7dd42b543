"""Lowers the IR to TVM: to plain Relax, or to a compiled module that runs on kernels of our own."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tvm

from convchain.artifact.metadata import Metadata
from convchain.emit.tvm import cpu, cuda, library, relax, stock, targets
from convchain.emit.tvm.library import Compiled
from convchain.errors import ConvchainError
from convchain.ir import Graph
from convchain.system.progress import Progress


def write(graph: Graph, metadata: Metadata, path: Path, target_option: targets.Option, progress: Progress) -> None:
    target = targets.parse(target_option)
    if metadata.precision == "fp16" and target.kind.name == "llvm":
        raise ConvchainError("CPU modules compute in fp32. --precision fp16 is for GPU targets and for ONNX.")
    linker = library.find_linker(target.host.attrs["mtriple"])
    compiled = _build(graph, {name: metadata.default_sizes[name] for name in graph.symbols}, target, progress)
    progress("Linking", 0, 0)
    library.export(compiled, replace(metadata, target=targets.describe(target)), path, linker)


def _build(graph: Graph, typical_sizes: Mapping[str, int], target: tvm.target.Target, progress: Progress) -> Compiled:
    if not targets.has_own_kernels(target):
        progress("Compiling with TVM's stock pipeline", 0, 0)
        return Compiled(stock.build(relax.lower(graph), target))
    backend = cpu if target.kind.name == "llvm" else cuda
    return backend.build(graph, typical_sizes, target, progress)
