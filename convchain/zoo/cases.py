"""A case is a folder: a model, `input.npz`, `expected.npz` and perhaps `case.json`. See docs/zoo.md."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from convchain.errors import ConvchainError
from convchain.importers import SOURCE_FORMATS
from convchain.importers.files import read_text, without_txt
from convchain.ir.signature import Arrays
from convchain.loading import load
from convchain.model import Model
from convchain.options import DETECTION_OPTIONS, Options
from convchain.system.arrays import read_arrays
from convchain.system.paths import is_present

CASE_VERSION = 2
SETTINGS = "recorded_settings"  # since version 2
INFO, INPUTS, EXPECTED = "case.json", "input.npz", "expected.npz"

# The keys that are read. Others are the owner's notes.
_KEYS: dict[str, Any] = {
    "format_version": int,
    "model": str,
    "options": dict,
    "tolerance": int | float,
    "names": list,
    "run_photo": str,
    SETTINGS: dict,
    "filler_rows": bool,
    "refuse": list,
    "may_refuse": bool | list,
}
_REPORT_SUFFIXES = (".json", ".xml")


@dataclass(frozen=True)
class Case:
    folder: Path

    @cached_property
    def info(self) -> dict[str, Any]:
        path = self.folder / INFO
        try:
            info = json.loads(read_text(path, "JSON file")) if is_present(path) else {}
        except ValueError as error:
            raise ConvchainError(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(info, dict):
            raise ConvchainError(f"{path} must hold a JSON object.")
        for key, kind in _KEYS.items():
            if key in info and not isinstance(info[key], kind):
                raise ConvchainError(f"{path}: {key!r} cannot be {json.dumps(info[key])}.")
        if not 0 <= info.get("tolerance", 0) < 1:
            raise ConvchainError(f"{path}: the tolerance is a share of the output's scale, from 0 to below 1.")
        if info.get("format_version", CASE_VERSION) > CASE_VERSION:
            raise ConvchainError(f"{path} is of version {info['format_version']}. Upgrade convchain.")
        return info

    @property
    def model_file(self) -> Path:
        """A cfg goes before a prototxt and that before an ONNX file, which may well have been converted from it."""
        if "model" in self.info:
            return self.folder / self.info["model"]
        for suffix in SOURCE_FORMATS:
            found = sorted(file for file in self.folder.glob("[!.]*") if _suffix(file.name) == suffix)
            if len(found) > 1:
                raise ConvchainError(
                    f"{self.folder} holds {found[0].name} and {found[1].name}. "
                    f'Give each model a folder, or name one under "model" in {INFO}.'
                )
            if found:
                return found[0]
        raise ConvchainError(f"{self.folder} holds no model: no file ends in {' or '.join(SOURCE_FORMATS)}.")

    @property
    def files(self) -> list[Path]:
        """All that it may be made of. A report from an earlier run is not among them."""
        return [file for file in self.folder.iterdir() if file.name == INFO or file.suffix not in _REPORT_SUFFIXES]

    @property
    def inputs(self) -> Arrays:
        return self._baseline(INPUTS)

    @property
    def expected(self) -> Arrays:
        return self._baseline(EXPECTED)

    @property
    def photo(self) -> Path | None:
        """One that must give the expected outputs too."""
        return self.folder / self.info["run_photo"] if "run_photo" in self.info else None

    @property
    def options(self) -> dict[str, Any]:
        own = Options.parse(**self.info.get("options", {})).given()
        own = {name: self._located(value) for name, value in own.items()}
        # Cases of earlier releases hold thresholds that have no NMS to apply to.
        if (own.get("head") == "raw" or "outputs" in own) and "refuse" not in self.info:
            own |= dict.fromkeys(DETECTION_OPTIONS)
        return own

    def load(self, **options: Any) -> Model:
        return load(self.model_file, **self.options | options)

    def without_fillers(self, outputs: Arrays) -> Arrays:
        """Where the framework's row count depends on the data, an artifact has rows of zeros after the recorded ones.

        Earlier releases refused such models, so their cases have `may_refuse` and no `filler_rows`.
        """
        if not self.info.get("filler_rows", self.info.get("may_refuse") is True):
            return outputs
        counts = {
            name: len(y) for name, y in self.expected.items() if name in outputs and y.ndim and outputs[name].ndim
        }
        return outputs | {name: outputs[name][:n] for name, n in counts.items() if not outputs[name][n:].any()}

    def may_refuse(self, route: str) -> bool:
        allowed = self.info.get("may_refuse", False)
        return route in allowed if isinstance(allowed, list) else allowed

    def _located(self, option: Any) -> Any:
        if isinstance(option, dict):
            return {key: self._located(value) for key, value in option.items()}
        return self.folder / option if isinstance(option, Path) else option

    def _baseline(self, name: str) -> Arrays:
        if not is_present(self.folder / name):
            remedy = "Write a baseline with --record"
            if "oracle" in self.info:
                remedy = f'Restore it. For a baseline from convchain, remove "oracle" from {INFO} and use --record'
            raise ConvchainError(f"{self.folder} has no {name}. {remedy}.")
        return read_arrays(self.folder / name)


def find_cases(root: Path) -> list[Case]:
    """Each folder from `root` down with a model or a baseline in it, so that neither goes missing unseen."""
    if not (is_present(root) and root.is_dir()):
        raise ConvchainError(f"{root} is not a folder.")
    folders, seen = [], set()
    for folder, children, files in os.walk(root, onerror=_unreadable, followlinks=True):
        is_new = (real := Path(folder).resolve()) not in seen  # links may form a loop
        seen.add(real)
        children[:] = sorted(name for name in children if is_new and not name.startswith("."))
        if is_new and any(map(_marks_a_case, files)):
            folders.append(Path(folder))
    if not folders:
        raise ConvchainError(f"There is no model under {root}: no file ends in {' or '.join(SOURCE_FORMATS)}.")
    return [Case(folder) for folder in sorted(folders)]


def _suffix(name: str) -> str:
    return without_txt(Path(name)).suffix.lower()


def _marks_a_case(name: str) -> bool:
    return name in (INFO, EXPECTED) or (_suffix(name) in SOURCE_FORMATS and not name.startswith("."))


def _unreadable(error: OSError) -> None:
    raise ConvchainError(f"Cannot read {error.filename}: {error.strerror}.") from error
