"""The table of output formats. Commands, checks and messages follow from its records.

Functions are named as "module:function" and imported on first use, since TVM alone takes seconds.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convchain.errors import ConvchainError, did_you_mean
from convchain.options import Option, Values, flag


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]  # of its files. The first is the one that the user names
    write: str  # (graph, metadata, path), then its `options` in order, then `progress` if it `reports_progress`
    # One of these two opens what was written. Only a format with an `engine` can be given to a Runner.
    engine: str | None = None  # (path, threads, device) to a `runtime.runner.Engine`
    read: str | None = None  # (path) to a `verification.reading_back.Interpreted`
    describe: str | None = None  # (path) to its Metadata, for `inspect`, if no importer reads this format
    options: Mapping[str, Option] = field(default_factory=dict)
    reports_progress: bool = False
    fixed_shapes: bool = False  # it cannot hold a dynamic size or batch
    decodes_boxes: bool = True  # otherwise a detector is written with the raw head, unless the user chose another
    preload: tuple[str, ...] = ()  # slow imports besides the emitter, which `zoo` does once for all its processes

    @property
    def suffix(self) -> str:
        return self.suffixes[0]

    def chosen_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x.default if given.get(name) is None else given[name] for name, x in self.options.items()}


FORMATS = {
    "onnx": Format(
        (".onnx", ".onnx.data"),
        write="convchain.emit.onnx:write",
        engine="convchain.runtime.runner:open_onnx",
        options={"opset": Option("Output", "The ONNX opset, from 11. By default 13.", Values(int))},
        preload=("convchain.runtime.onnx_engine",),
    ),
    "caffe": Format(
        (".prototxt", ".caffemodel"),
        write="convchain.emit.caffe:write",
        read="convchain.verification.reading_back:read_caffe",
        fixed_shapes=True,
        decodes_boxes=False,
    ),
    "tvm": Format(
        (".so",),
        write="convchain.emit.tvm:write",
        engine="convchain.runtime.runner:open_module",
        describe="convchain.runtime.module_file:read_metadata",
        options={
            "target": Option(
                "Output",
                "llvm (this CPU, the default), a CPU name, cuda, cuda:sm_86, a TVM tag or JSON.",
                default="llvm",
            )
        },
        reports_progress=True,
        preload=("tvm.relax",),
    ),
    "relay": Format(
        (".relay", ".params.npz"),
        write="convchain.emit.relay:write",
        read="convchain.verification.reading_back:read_relay",
        describe="convchain.verification.relay_reader:read_metadata",
        fixed_shapes=True,
    ),
}


def format_name(path: Path) -> str:
    """Empty if the suffix is that of no format."""
    return next((name for name, format in FORMATS.items() if format.suffix == path.suffix.lower()), "")


def format_of(path: Path) -> Format | None:
    return FORMATS.get(format_name(path))


def runnable_suffixes() -> list[str]:
    return [format.suffix for format in FORMATS.values() if format.engine]


def format_options() -> dict[str, Option]:
    return {name: option for format in FORMATS.values() for name, option in format.options.items()}


def check_format_options(given: Mapping[str, Any], chosen: Collection[str], when: str = "with") -> None:
    """Refuses an option that none of the `chosen` formats takes."""
    for name, value in given.items():
        owners = [key for key, format in FORMATS.items() if name in format.options]
        if not owners:
            raise ConvchainError(f"There is no option {name!r}.{did_you_mean(name, format_options())}")
        if value is not None and set(owners).isdisjoint(chosen):
            raise ConvchainError(f"{flag(name)} applies only {when} --to {' or --to '.join(owners)}.")
