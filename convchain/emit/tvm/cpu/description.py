"""Writes the C data that tells runtime.c about one model: the `convchain_program` of generated.h."""

import json
from collections.abc import Collection, Iterable, Mapping

from tvm.target import Target

from convchain.artifact.c_interface import Status
from convchain.artifact.metadata import MODULE_MARKER, Metadata
from convchain.emit.tvm import targets
from convchain.emit.tvm.cpu import calling
from convchain.emit.tvm.cpu.program import CpuProgram
from convchain.emit.tvm.program import WRONG_SIZE
from convchain.ir.detection import NmsRule
from convchain.ir.dims import shape_text
from convchain.ir.images import channels_first
from convchain.system import processor

# Older compilers cannot ask for these. Of the processors that run the rest, few lack one.
_KNOWN_TO_NEW_COMPILERS = ("avxvnni", "f16c", "lzcnt", "movbe")

_TASKS = {
    Status.CANNOT_PREPARE: "prepare a photo",
    Status.CANNOT_DETECT: "detect objects in a photo",
    Status.CANNOT_CLASSIFY: "classify a photo",
}

_SOURCE = """\
#include "generated.h"
#if defined __aarch64__ && defined __linux__
#include <sys/auxv.h>
#endif
extern const char convchain_metadata[];
#pragma GCC visibility push(hidden)
extern const char convchain_weights[];
{declarations}
static bool runs_here(void) {{
{checks}
return true;
}}
static const convchain_tensor tensors[] = {tensors};
const convchain_program convchain_generated = {program};
"""


def description(
    program: CpuProgram,
    metadata: Metadata,
    target: Target,
    functions: Collection[str],
    refusals: Mapping[Status, str | None],
) -> str:
    """`functions` names the fields that have a generated function, and `refusals` say why others have none."""
    storage, plan, machine = program.storage, program.storage.plan, targets.describe(target)
    model = _record(
        input_count=len(plan.inputs),
        output_count=len(plan.outputs),
        size_count=len(storage.typical_sizes),
        name_count=len(metadata.names),
        inputs="tensors",
        outputs=f"tensors + {len(plan.inputs)}",
        size_names=_array("char *const", map(_text, storage.typical_sizes)),
        default_sizes=_array("int64_t", storage.typical_sizes.values()),
        names=_array("char *const", map(_text, metadata.names)),
        metadata=f"convchain_metadata + {1 + len(MODULE_MARKER)}",
        options=_options(metadata.nms),
    )
    tensors = [
        _record(
            name=_text(name),
            dtype=_text(view.dtype),
            item_size=view.buffer.item_size,
            rank=len(view.shape),
            shape=_array("int64_t", (dim if isinstance(dim, int) else -1 for dim in view.shape)),
        )
        for name, view in (*plan.inputs.items(), *plan.outputs.items())
    ]
    messages = _messages(program, metadata, machine) | {
        status: f"The module cannot {task}{f': {refusals[status]}' if refusals[status] else ''}."
        for status, task in _TASKS.items()
    }
    whole = _record(
        model=model,
        labels=_text(json.dumps(storage.labels)),
        weights="convchain_weights",
        scratch_bytes=program.scratch_bytes,
        extent_count=sum(len(view.shape) for view in storage.passed),
        has_nms=int(bool(metadata.graph_nms)),
        limits=_options(metadata.graph_nms),
        messages=_list(f"[CONVCHAIN_{status.name}] = {_text(text)}" for status, text in messages.items()),
        runs_here="runs_here",
        channels=channels_first(storage.passed[0].shape)[1] if "fit" in functions else 0,
        **{field: calling.symbol_of(field) for field in functions},
    )
    return _SOURCE.format(
        declarations="\n".join(f"__typeof__(*convchain_generated.{x}) {calling.symbol_of(x)};" for x in functions),
        checks="\n".join(_check(name, machine["machine"]) for name in machine["extensions"]),
        tensors=_list(tensors),
        program=whole,
    )


def _messages(program: CpuProgram, metadata: Metadata, machine: Mapping) -> dict[Status, str]:
    plan = program.storage.plan
    inputs, outputs = (
        ", ".join(f"{view.dtype}{shape_text(view.shape)}" for view in views.values())
        for views in (plan.inputs, plan.outputs)
    )
    thresholds = "conf and iou must be from 0 to 1, and max_det at least 1."
    if own := metadata.graph_nms:
        thresholds = (
            f"The module does its own NMS, so conf must be from {own.conf:g} to 1, iou {own.iou:g}, and max_det from "
            f"1 to {own.max_det}. For other values, convert the model again with them."
        )
    return {
        Status.WRONG_PROCESSOR: f"The module is built for {machine['cpu']}, and this processor lacks some of "
        f"{', '.join(machine['extensions'])}. Convert the model on this machine, or name its processor in --target.",
        Status.BAD_SIZE: f"{WRONG_SIZE} It takes {inputs}."
        if program.storage.typical_sizes
        else f"The network takes only {inputs}. Convert with another --size, or dynamic.",
        Status.BAD_BUFFER: f"A buffer is null, misaligned or too small. They hold {inputs}, and then {outputs}.",
        Status.BAD_THRESHOLD: thresholds,
    }


def _check(extension: str, machine: str) -> str:
    if machine == "aarch64":
        flag = processor.LINUX_NAMES[extension].upper()
        return "\n".join(
            f"#ifdef {word}_{flag}\nif (!(getauxval(AT_{word}) & {word}_{flag})) return false;\n#endif"
            for word in ("HWCAP", "HWCAP2")
        )
    check = f'if (!__builtin_cpu_supports("{extension}")) return false;'
    is_new = extension in _KNOWN_TO_NEW_COMPILERS
    return f"#if __GNUC__ >= 11 || __clang_major__ >= 19\n{check}\n#endif" if is_new else check


def _options(rule: NmsRule | None) -> str:
    rule = rule or NmsRule()
    return _record(conf=float(rule.conf), iou=float(rule.iou), max_det=rule.max_det)


def _text(text: str) -> str:
    """Any text stays text. The blank before it keeps a name from passing for the metadata's marker."""
    escaped = "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'&" {escaped}"[1]'


def _list(items: Iterable[object]) -> str:
    return "{" + ",\n".join(map(str, items)) + "}"


def _array(item_type: str, items: Iterable[object]) -> str:
    """With one more item, since C has no empty arrays."""
    return f"(const {item_type}[]){_list([*items, 0])}"


def _record(**fields: object) -> str:
    return _list(f".{name} = {value}" for name, value in fields.items())
