"""What this machine's processor can execute, in LLVM's words, so that building and loading agree on it."""

import math
import os
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

# The extensions that LLVM may use in our kernels, and what Linux calls those that it names otherwise.
_SAME = "ssse3 sse4a popcnt movbe avx avx2 fma fma4 xop f16c bmi2 gfni sve sve2"
_AVX512 = "avx512f avx512bw avx512cd avx512dq avx512vl avx512vbmi avx512ifma"
LINUX_NAMES = {name: name for name in f"{_SAME} {_AVX512}".split()} | {
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avx512vbmi2": "avx512_vbmi2",
    "avx512vnni": "avx512_vnni",
    "avxvnni": "avx_vnni",
    "fullfp16": "asimdhp",
    "dotprod": "asimddp",
}
EXTENSIONS = frozenset(LINUX_NAMES)

MAX_THREADS = 1024

_CPUS = Path("/sys/devices/system/cpu")
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def architecture(triple: str | None = None) -> str:
    """That of an LLVM triple, or of this machine."""
    name = (triple or platform.machine()).split("-")[0].lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


@cache
def extensions() -> frozenset[str]:
    """Those of EXTENSIONS that this machine has."""
    lines = _text(Path("/proc/cpuinfo")).splitlines()
    flags = next((line.split() for line in lines if line.startswith(("flags", "Features"))), [])
    return frozenset(name for name, flag in LINUX_NAMES.items() if flag in flags)


def cache_bytes(level: int) -> int | None:
    """The size of a core's data cache, if the system tells."""
    for folder in _CPUS.glob("cpu0/cache/index*"):
        if _text(folder / "level") == str(level) and _text(folder / "type") != "Instruction":
            return int(_text(folder / "size").removesuffix("K") or 0) * 1024 or None
    return None


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Hardware threads of one core count once, and a container's quota is the limit."""
    cores = len({_text(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in usable_cpus()})
    return min([cores, *_quotas()])


def default_threads() -> int:
    """Those of a compiled module. Its runtime.c has the same rule."""
    setting = os.environ.get("TVM_NUM_THREADS", "")
    return min(int(setting) if setting.isdecimal() else 0, MAX_THREADS) or usable_cores()


def _quotas() -> Iterator[int]:
    """In cores, of this process's cgroups and of those above them, in either version."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, files = ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")) if controllers else ("", ("cpu.max",))
        for group in (own := Path(path.lstrip("/")), *own.parents):
            match " ".join(_text(_CGROUPS / mount / group / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    yield math.ceil(int(quota) / int(period))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
