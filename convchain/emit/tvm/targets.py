"""Turns the `target` option into a TVM target, and says what a module built for it will need."""

import json
import re
from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

from tvm.target import Target, codegen, list_tags

from convchain import cuda_toolkit
from convchain.errors import ConvchainError, did_you_mean
from convchain.system import processor

THIS_MACHINE = "this machine"  # as a target's model
_TRIPLES = {"x86_64": "x86_64-linux-gnu", "aarch64": "aarch64-linux-gnu"}
# A module for a level runs on every processor of that level, and as fast as one built for a single model.
_X86_LEVELS = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64")
_OLDEST_GPU = 75
_BEFORE_JETPACK_7 = re.compile(r"nvidia/(tegra-|jetson-(?!agx-thor))")

type Option = str | Mapping[str, Any] | Target


def parse(option: Option, in_integers: bool = False) -> Target:
    """The result has a host: the processor that will load the module. `in_integers` lets `llvm` use dot products."""
    try:
        config = _config(option)
        host = _config(config.pop("host", None) or "llvm")
        if config.get("kind") == "llvm":
            cpu = _with_dot_products(_completed(config)) if in_integers else _completed(config)
            return Target(cpu, host=cpu)
        if config.get("kind") == "cuda":
            _check_board(str(config.get("tag") or option))
            # TVM's own default is one that CUDA has dropped.
            config.setdefault("arch", f"sm_{cuda_toolkit.present_arch() or _OLDEST_GPU}")
        return Target(config, host=_completed(host))
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConvchainError(f"TVM does not accept --target {option}: {str(error).strip().splitlines()[-1]}") from error


def architecture(target: Target) -> str:
    return processor.architecture(target.host.attrs["mtriple"])


def features(cpu: Target) -> set[str]:
    return set(map(str, codegen.llvm_get_cpu_features(cpu)))


def has_own_kernels(target: Target) -> bool:
    """Ours assume 64-bit addresses, and vectors of a fixed width."""
    return target.kind.name in ("llvm", "cuda") and architecture(target) in _TRIPLES


def describe(target: Target) -> dict[str, Any]:
    """For the artifact's metadata, where the runtime reads it before it loads any code."""
    host, device = target.host, {"arch": str(target.attrs["arch"])} if "arch" in target.attrs else {}
    needed = sorted(features(host) & processor.EXTENSIONS)
    cpu = str(host.attrs.get("mcpu", "generic"))
    return {"kind": target.kind.name, **device, "machine": architecture(target), "cpu": cpu, "extensions": needed}


def _check_board(name: str) -> None:
    """`name` may also be the text of a Target, which forgets the tag that it was made from."""
    for tag in filter(_BEFORE_JETPACK_7.match, list_tags()):
        if name in (tag, str(Target(tag))):
            raise ConvchainError(
                f"A module for {tag} would not load there: it needs TVM 0.27, which neither installs nor builds "
                "before JetPack 7. Use --to onnx for TensorRT, or --to relay for a TVM before 0.20."
            )


def _config(option: Option) -> dict[str, Any]:
    if isinstance(option, Target):
        return _plain(option.export())
    if isinstance(option, Mapping):  # which may name a tag instead of a kind
        return dict(option) if "kind" in option else _config(Target(dict(option)))
    if not isinstance(option, str):
        raise TypeError("a target is a name, a dict or a tvm.target.Target.")
    if option.lstrip().startswith("{"):
        return _config(json.loads(option))
    if option in Target.list_kinds():
        return {"kind": option}
    if option in list_tags():
        return _config(Target(option))
    if gpu := re.fullmatch(r"cuda:(sm_\d+[a-z]?)", option):
        return {"kind": "cuda", "arch": gpu[1]}
    if machine := _machine_of(option):
        return {"kind": "llvm", "mtriple": _triple(machine), "mcpu": "generic" if option == machine else option}
    choices = ["llvm", "cuda", "aarch64", *_X86_LEVELS, *filterfalse(_BEFORE_JETPACK_7.match, list_tags())]
    raise ConvchainError(
        f"--target {option} is unknown.{did_you_mean(option, choices)} It may be llvm, an LLVM CPU name such as "
        "x86-64-v3 or cortex-a76, aarch64, cuda, cuda:sm_86, a TVM tag or a TVM target as JSON."
    )


def _plain(exported: Mapping[str, Any]) -> dict[str, Any]:
    """An exported target without what TVM derived, so that `Target("llvm")` means what `llvm` does."""
    config = {str(key): value for key, value in exported.items() if not key.startswith("feature.")}
    if config.get("mtriple") == codegen.llvm_get_system_triple():
        del config["mtriple"]
    return config | ({"host": _plain(config["host"])} if "host" in config else {})


def _machine_of(cpu: str) -> str | None:
    machines = sorted(_TRIPLES, key=lambda machine: machine != processor.architecture())
    return next((m for m in machines if cpu == m or codegen.llvm_is_valid_cpu(cpu, _TRIPLES[m])), None)


def _triple(machine: str) -> str:
    return codegen.llvm_get_system_triple() if machine == processor.architecture() else _TRIPLES[machine]


def _completed(cpu: Mapping[str, Any]) -> dict[str, Any]:
    """What is left open means this machine."""
    machine = _machine_of(cpu["mcpu"]) if "mcpu" in cpu else None
    config = {"mtriple": _triple(machine or processor.architecture()), **cpu}
    if "mcpu" in cpu and not codegen.llvm_is_valid_cpu(cpu["mcpu"], config["mtriple"]):
        raise ValueError(f"LLVM knows no CPU {cpu['mcpu']} for {config['mtriple']}.")
    if not {"mcpu", "mtriple", "mattr"} & set(cpu):
        config["model"] = THIS_MACHINE
    if config.get("model") == THIS_MACHINE and processor.architecture() == "x86_64":
        config["mcpu"] = next(level for level in _X86_LEVELS if _runs_here(Target(config | {"mcpu": level})))
    return config


def _with_dot_products(cpu: dict[str, Any]) -> dict[str, Any]:
    """Only modules that use VNNI or Arm's `sdot` ask for them, so that others run on more processors."""
    here = processor.extensions() if cpu.get("model") == THIS_MACHINE else frozenset()
    wanted = {"dotprod", "avx512vnni" if cpu.get("mcpu") == _X86_LEVELS[0] else "avxvnni"} & here
    # Without this, LLVM splits half of VNNI's dot products in two, to shorten a latency that our tiles hide.
    if (wanted | features(Target(cpu))) & {"avx512vnni", "avxvnni"}:
        wanted |= {"fast-dpwssd"}
    return cpu | {"mattr": [*cpu.get("mattr", ()), *(f"+{name}" for name in sorted(wanted))]} if wanted else cpu


def _runs_here(cpu: Target) -> bool:
    return features(cpu) & processor.EXTENSIONS <= processor.extensions()
