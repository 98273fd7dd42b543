"""`convchain run`: an artifact over files of arrays or photos, with the results in a file."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convchain.errors import ConvchainError, file_errors
from convchain.ir.signature import Arrays
from convchain.options import Options
from convchain.progress import Progress, silent
from convchain.runtime import Prediction, Runner
from convchain.runtime.drawing import annotated
from convchain.runtime.photos import open_photo
from convchain.runtime.results import is_classifier
from convchain.staging import staged

Findings = dict[Path, Sequence[Prediction]]

_ARRAY_SUFFIXES = (".npy", ".npz")
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


def run_files(
    runner: Runner, files: Sequence[Path], output: Path | None, progress: Progress = silent, **options: Any
) -> Arrays | Findings:
    """Findings for photos given to a detector or classifier; otherwise, or for an .npz output, the arrays."""
    options = {name: value for name, value in options.items() if value is not None}
    suffix = output.suffix.lower() if output else None
    if suffix not in (None, ".npz", ".json", *_PICTURE_SUFFIXES):
        raise ConvchainError(f"The output must end in .npz, .json, .png or .jpg, and {output} does not.")
    gives_findings = runner.metadata.head not in (None, "raw") or is_classifier(runner.metadata)
    from_arrays = any(file.suffix.lower() in _ARRAY_SUFFIXES for file in files)
    wants_arrays = from_arrays or suffix == ".npz" or not gives_findings
    if wants_arrays and suffix not in (None, ".npz"):
        cause = "The inputs are arrays" if from_arrays else f"{runner.path} gives neither boxes nor classes"
        raise ConvchainError(f"{cause}, so the output must be an .npz file.")
    if len(files) > 1 and not from_arrays and (wants_arrays or suffix in _PICTURE_SUFFIXES):
        raise ConvchainError("Arrays or a picture are written for one photo at a time. For several, write .json.")
    if wants_arrays or is_classifier(runner.metadata):
        Options.parse(**options).refuse("conf", "iou", "max_det", because="no detections are made")
    if from_arrays:
        Options.parse(**options).refuse("size", "letterbox", because="the inputs are arrays")

    result: Any
    if wants_arrays:
        result = runner.run(_read_arrays(runner, files)) if from_arrays else runner.run_photo(files[0], **options)
    else:
        find, result = runner.classify if is_classifier(runner.metadata) else runner.detect, {}
        for done, file in enumerate(files):
            progress("Running", done, len(files))
            result[file] = find(file, **options)
    if output:
        with staged(output, [runner.path, *files]) as temporary:
            _write(temporary, result)
    return result


def _read_arrays(runner: Runner, files: Sequence[Path]) -> Arrays:
    """One .npz with the inputs by name, or an .npy for each input, in order."""
    suffixes = [file.suffix.lower() for file in files]
    if suffixes not in ([".npz"], [".npy"] * len(runner.inputs)):
        raise ConvchainError(f"Give one .npz file, or an .npy file for each of {list(runner.inputs)}, or photos.")
    arrays: Arrays = {}
    for name, file in zip(runner.inputs, files, strict=False):
        try:
            with file_errors("read", file), file.open("rb") as stream:
                stored = np.load(stream, allow_pickle=False)
                arrays.update({name: stored} if isinstance(stored, np.ndarray) else stored)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise ConvchainError(f"{file} does not hold plain NumPy arrays. Write it with numpy.save.") from error
    return arrays


def _write(path: Path, result: Any) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npz":  # numpy.savez would take an output named "file" for its own argument
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in result.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
    elif suffix == ".json":
        record = {str(file): [asdict(item) for item in found] for file, found in result.items()}
        path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    else:
        ((file, found),) = result.items()
        annotated(open_photo(file), found).save(path, Image.registered_extensions()[suffix])
