"""A case is a folder: a model, `input.npz`, `expected.npz` and perhaps `case.json`. See docs/zoo.md."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from convchain.arrays import read_arrays
from convchain.errors import ConvchainError
from convchain.importers.files import read_text
from convchain.ir.signature import Arrays
from convchain.loading import SOURCE_FORMATS, load
from convchain.model import Model

CASE_VERSION = 1
INFO, INPUTS, EXPECTED = "case.json", "input.npz", "expected.npz"

# The keys that are read. Others are the owner's notes.
_KEYS: dict[str, Any] = {
    "format_version": int,
    "model": str,
    "options": dict,
    "tolerance": int | float,
    "names": list,
    "refuse": list,
    "may_refuse": bool | list,
}
_PATH_OPTIONS = ("weights", "names")


@dataclass(frozen=True)
class Case:
    folder: Path

    @cached_property
    def info(self) -> dict[str, Any]:
        path = self.folder / INFO
        try:
            info = json.loads(read_text(path, "JSON file")) if path.exists() else {}
        except ValueError as error:
            raise ConvchainError(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(info, dict):
            raise ConvchainError(f"{path} must hold a JSON object.")
        for key, kind in _KEYS.items():
            if key in info and not isinstance(info[key], kind):
                raise ConvchainError(f"{path}: {key!r} cannot be {json.dumps(info[key])}.")
        if info.get("format_version", CASE_VERSION) > CASE_VERSION:
            raise ConvchainError(f"{path} is of version {info['format_version']}. Upgrade convchain.")
        return info

    @property
    def model_file(self) -> Path:
        """A cfg goes before a prototxt and that before an ONNX file, which may well have been converted from it."""
        if "model" in self.info:
            return self.folder / self.info["model"]
        for suffix in SOURCE_FORMATS:
            found = sorted(file for file in self.folder.iterdir() if file.suffix.lower() == suffix)
            if len(found) > 1:
                raise ConvchainError(
                    f"{self.folder} holds {found[0].name} and {found[1].name}. "
                    f'Give each model a folder, or name one under "model" in {INFO}.'
                )
            if found:
                return found[0]
        raise ConvchainError(f"{self.folder} holds no model: no file ends in {' or '.join(SOURCE_FORMATS)}.")

    @property
    def inputs(self) -> Arrays:
        return self._baseline(INPUTS)

    @property
    def expected(self) -> Arrays:
        return self._baseline(EXPECTED)

    def load(self, **options: Any) -> Model:
        own = {k: self.folder / str(v) if k in _PATH_OPTIONS else v for k, v in self.info.get("options", {}).items()}
        return load(self.model_file, **own | options)

    def may_refuse(self, route: str) -> bool:
        allowed = self.info.get("may_refuse", False)
        return route in allowed if isinstance(allowed, list) else allowed

    def _baseline(self, name: str) -> Arrays:
        if not (self.folder / name).exists():
            raise ConvchainError(f"{self.folder} has no {name}. Write a baseline with --record.")
        return read_arrays(self.folder / name)


def find_cases(root: Path) -> list[Case]:
    """Each folder from `root` down with a model or a baseline in it, so that neither goes missing unseen."""
    if not root.is_dir():
        raise ConvchainError(f"{root} is not a folder.")
    folders = {
        file.parent
        for file in root.rglob("*")
        if file.suffix.lower() in SOURCE_FORMATS or file.name in (INFO, EXPECTED)
        if not any(part.startswith(".") for part in file.relative_to(root).parts)
    }
    if not folders:
        raise ConvchainError(f"There is no model under {root}: no file ends in {' or '.join(SOURCE_FORMATS)}.")
    return [Case(folder) for folder in sorted(folders)]
