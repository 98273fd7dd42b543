"""Assembles a CPU module: the kernels, the functions that runtime.c calls, and a Relax `main` for stock TVM."""

from collections.abc import Mapping
from functools import partial

import tvm

from convchain.artifact.c_interface import Status
from convchain.artifact.metadata import Metadata
from convchain.artifact.module_functions import MAIN
from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.cpu import calling, entry, findings, photos
from convchain.emit.tvm.cpu.description import description
from convchain.emit.tvm.cpu.program import CpuProgram
from convchain.emit.tvm.library import Compiled
from convchain.emit.tvm.module import RelaxWriter
from convchain.emit.tvm.program import ENTRY, Storage


def build(program: CpuProgram, metadata: Metadata, target: tvm.target.Target) -> Compiled:
    storage, module = program.storage, program.module()
    refusals = _refusals(storage, metadata)
    writers: dict[str, calling.Writer] = {
        "measure": partial(entry.write_measure, storage),
        "network": partial(entry.write_network, program),
        "kernel": partial(entry.write_kernel_switch, program),
        **_photo_writers(storage, metadata, refusals),
    }
    for field, write in writers.items():
        module[calling.symbol_of(field)] = calling.function(field, write)
    module[ENTRY] = tir.function(partial(entry.write_tvm_entry, storage)).with_attr("global_symbol", ENTRY)

    writer = RelaxWriter(storage)
    inputs = writer.parameters(writer.inputs)
    with writer.builder.function(MAIN, inputs, pure=False):
        outputs = [writer.allocate(view) for view in writer.outputs]
        writer.call(ENTRY, *inputs, *outputs)
        writer.finish(outputs)
    executable = internals.build(writer.builder.get(), module, target)
    source = description(program, metadata, target, writers, refusals)
    return Compiled(executable, storage.constants, program.integer_share, source)


def _refusals(storage: Storage, metadata: Metadata) -> dict[Status, str | None]:
    """For each task, why the module cannot do it."""
    no_photos = photos.why_not(storage, metadata)
    return {
        Status.CANNOT_PREPARE: no_photos,
        Status.CANNOT_DETECT: no_photos or findings.why_no_detections(storage, metadata),
        Status.CANNOT_CLASSIFY: no_photos or findings.why_no_classes(storage, metadata),
    }


def _photo_writers(
    storage: Storage, metadata: Metadata, refusals: Mapping[Status, str | None]
) -> dict[str, calling.Writer]:
    if refusals[Status.CANNOT_PREPARE] or not metadata.preprocessing:
        return {}
    readers: dict[str, findings.DetectionWriter | findings.ClassWriter] = {}
    if not refusals[Status.CANNOT_DETECT]:
        readers["detect"] = findings.DetectionWriter(storage, metadata)
    if not refusals[Status.CANNOT_CLASSIFY]:
        readers["classify"] = findings.ClassWriter(storage, metadata)
    fitter = photos.PhotoWriter(storage, metadata.preprocessing)
    return {
        "measure_photo": partial(fitter.write_measure, [reader.memory for reader in readers.values()]),
        "fit": fitter.write_fit,
        **{field: reader.write for field, reader in readers.items()},
    }
