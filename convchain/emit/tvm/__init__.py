"""Lowers the IR to TVM: to plain Relax, or to a compiled module that runs on kernels of our own."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tvm

from convchain.artifact import c_interface
from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import PRECISIONS
from convchain.emit.tvm import cpu, cuda, library, relax, stock, targets
from convchain.emit.tvm.library import Compiled
from convchain.errors import ConvchainError
from convchain.ir import Graph
from convchain.system.progress import Progress


def parsed_target(option: targets.Option, precision: str) -> tvm.target.Target:
    """Refuses one that cannot compute in the precision."""
    in_integers = PRECISIONS[precision].in_format("tvm").integer_products
    target = targets.parse(option, in_integers)
    is_cpu = target.kind.name == "llvm"
    if precision == "fp16" and is_cpu:
        raise ConvchainError("--precision fp16 is for GPU targets and for ONNX. On a CPU, use fp32, int16 or int8.")
    if in_integers and not is_cpu:
        raise ConvchainError(f"--precision {precision} is for CPU targets. On a GPU, use fp32 or fp16.")
    return target


def write(graph: Graph, metadata: Metadata, path: Path, target_option: targets.Option, progress: Progress) -> None:
    target = parsed_target(target_option, metadata.precision)
    in_integers = PRECISIONS[metadata.precision].in_format("tvm").integer_products
    linker = library.find_linker(target.host.attrs["mtriple"])
    sizes = {name: metadata.default_sizes[name] for name in graph.symbols}
    compiled = _build(graph, sizes, target, progress, metadata)
    progress("Linking", 0, 0)
    described = targets.describe(target) | ({"integer_share": compiled.integer_share} if in_integers else {})
    described |= {c_interface.VERSION_KEY: c_interface.VERSION} if compiled.description else {}
    library.export(compiled, replace(metadata, target=described), path, linker)


def _build(
    graph: Graph,
    typical_sizes: Mapping[str, int],
    target: tvm.target.Target,
    progress: Progress,
    metadata: Metadata,
) -> Compiled:
    if not targets.has_own_kernels(target):
        progress("Compiling with TVM's stock pipeline", 0, 0)
        return Compiled(stock.build(relax.lower(graph), target))
    if target.kind.name == "cuda":
        return cuda.build(graph, typical_sizes, target, progress)
    return cpu.build(graph, typical_sizes, target, progress, metadata)
