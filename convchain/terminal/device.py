"""`--device`, which hides all other GPUs, so that converting, verifying and worker processes agree on one."""

import os
from collections.abc import Mapping
from typing import Any

from convchain.artifact.formats import FORMATS, format_of
from convchain.errors import ConvchainError


def use_only(device: int, arguments: Mapping[str, Any]) -> None:
    """`arguments` are the command's. TVM must not be imported yet: beside PyTorch, that starts CUDA."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if device < 0 or (listed is not None and device >= len(listed.split(","))):
        raise ConvchainError(f"There is no GPU {device}" + f" in CUDA_VISIBLE_DEVICES={listed}" * (device > 0) + ".")
    os.environ["CUDA_VISIBLE_DEVICES"] = str(device) if listed is None else listed.split(",")[device]

    from convchain import cuda_toolkit

    if not _uses_cuda(arguments):
        raise ConvchainError("--device applies only to --target cuda, and to modules that were made with it.")
    if reason := cuda_toolkit.why_no_gpu():
        raise ConvchainError(f"Cannot use GPU {device}: {reason}. GPUs are counted from 0.")


def _uses_cuda(arguments: Mapping[str, Any]) -> bool:
    from convchain.emit.tvm import targets
    from convchain.runtime.runner import read_metadata

    if target := arguments.get("target"):
        return targets.parse(target).kind.name == "cuda"
    paths = filter(None, [arguments.get("artifact"), arguments.get("against"), *arguments.get("models", ())])
    return any(format_of(path) is FORMATS["tvm"] and read_metadata(path).target["kind"] == "cuda" for path in paths)
