"""Vectorised, threaded kernels for x86-64 and AArch64."""

from collections.abc import Mapping
from dataclasses import replace

import tvm

from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import PRECISIONS
from convchain.emit.tvm import targets
from convchain.emit.tvm.cpu import dot_products, module
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.program import CpuProgram
from convchain.emit.tvm.library import Compiled
from convchain.ir import Graph
from convchain.system.progress import Progress


def build(
    graph: Graph,
    typical_sizes: Mapping[str, int],
    target: tvm.target.Target,
    progress: Progress,
    metadata: Metadata,
) -> Compiled:
    in_integers = PRECISIONS[metadata.precision].in_format("tvm").integer_products
    machine = integer_machine_of(target) if in_integers else machine_of(target)
    int8_patches = metadata.quantization.patches if metadata.quantization else {}
    program = CpuProgram(graph, typical_sizes, machine, progress, int8_patches)
    progress("Compiling", 0, 0)
    return module.build(program, metadata, target)


def machine_of(target: tvm.target.Target) -> Machine:
    machine = Machine.with_features(targets.features(target))
    if target.attrs.get("model") == targets.THIS_MACHINE:
        machine = machine.as_here()
    cores = max(int(target.attrs.get("num-cores", machine.cores)), 1)
    return replace(machine, is_x86=targets.architecture(target) == "x86_64", cores=cores)


def integer_machine_of(target: tvm.target.Target) -> Machine:
    """With its dot products."""
    machine, features = machine_of(target), targets.features(target) if targets.has_own_kernels(target) else ()
    dot, byte_dot = (dot_products.fastest(features, machine.lanes, bits) for bits in (16, 8))
    return replace(machine, dot=dot, byte_dot=byte_dot)
