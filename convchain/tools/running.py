"""`convchain run`: an artifact over files of arrays or photos, with the results in a file or a folder."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convchain.errors import ConvchainError, file_errors
from convchain.ir.signature import Arrays
from convchain.options import NMS_OPTIONS, Options
from convchain.runtime import Prediction, Runner
from convchain.runtime.drawing import annotated
from convchain.runtime.photos import PHOTO_SUFFIXES, opened_photo
from convchain.runtime.results import is_classifier
from convchain.runtime.runner import photo_pixels
from convchain.system.arrays import ARRAY_SUFFIXES, read_inputs, write_arrays
from convchain.system.progress import Progress, silent
from convchain.system.staging import staged

Findings = dict[Path, Sequence[Prediction]]

RESULTS_VERSION = 1

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
_FOLDER = ""  # in place of a suffix


def run_files(
    runner: Runner, paths: Sequence[Path], output: Path | None, progress: Progress = silent, **options: Any
) -> Arrays | Findings:
    """Findings for photos given to a detector or classifier; otherwise, or for an .npz output, the arrays.

    A folder among `paths` stands for the photos in it. An `output` without a suffix is a folder for pictures.
    """
    options = {name: value for name, value in options.items() if value is not None}
    files = [file for path in paths for file in _photos_in(path)]
    kind = None if output is None else _FOLDER if output.is_dir() else output.suffix.lower()
    if kind not in (None, _FOLDER, ".npz", ".json", *_PICTURE_SUFFIXES):
        raise ConvchainError(f"The output must be a folder or end in .npz, .json, .png or .jpg, and {output} does not.")
    gives_findings = runner.metadata.layout.outputs or is_classifier(runner.metadata)
    from_arrays = any(file.suffix.lower() in ARRAY_SUFFIXES for file in files)
    wants_arrays = from_arrays or kind == ".npz" or not gives_findings
    if wants_arrays and kind not in (None, ".npz"):
        cause = "The inputs are arrays" if from_arrays else f"{runner.path} gives neither boxes nor classes"
        raise ConvchainError(f"{cause}, so the output must be an .npz file.")
    if len(files) > 1 and not from_arrays and (wants_arrays or kind in _PICTURE_SUFFIXES):
        raise ConvchainError("Arrays or a picture are written for one photo. For several, give -o a .json or a folder.")
    if wants_arrays or is_classifier(runner.metadata):
        Options.parse(**options).refuse(*NMS_OPTIONS, because="no detections are made")
    if from_arrays:
        Options.parse(**options).refuse("size", "letterbox", because="the inputs are arrays")
    if not wants_arrays:
        return _run_photos(runner, files, output, kind, progress, options)

    arrays = (
        runner.run(read_inputs(list(runner.inputs), files)) if from_arrays else runner.run_photo(files[0], **options)
    )
    if output:
        with staged(output, [runner.path, *files]) as temporary:
            write_arrays(temporary, arrays)
    return arrays


def _run_photos(
    runner: Runner, files: list[Path], output: Path | None, kind: str | None, progress: Progress, options: dict
) -> Findings:
    for file in files:  # a stray file should not end a long run late
        with opened_photo(file):
            pass
    find = runner.classify if is_classifier(runner.metadata) else runner.detect
    findings: Findings = {}
    with ExitStack() as stack:
        pictures = {}
        if output and kind == _FOLDER:
            pictures = _picture_names(files)
            stack.enter_context(_folder(output))
            output = output / pictures[files[0]]
        elif output and kind in _PICTURE_SUFFIXES:
            pictures = {files[0]: output.name}
        temporary = output and stack.enter_context(staged(output, [runner.path, *files]))
        photos_read = _read_ahead(partial(photo_pixels, runner.metadata), files)
        for done, (file, pixels) in enumerate(zip(files, photos_read, strict=True)):
            progress("Running", done, len(files))
            findings[file] = find(pixels, **options)
            if temporary and pictures:
                _save(annotated(pixels[..., :3], findings[file]), temporary.with_name(pictures[file]))
        if temporary and kind == ".json":
            photos = {str(file): [asdict(item) for item in found] for file, found in findings.items()}
            record = {"format_version": RESULTS_VERSION, "photos": photos}
            temporary.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return findings


def _photos_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    with file_errors("read", path):
        found = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in PHOTO_SUFFIXES and file.is_file())
    if not found:
        raise ConvchainError(f"{path} holds no photos: no file directly in it ends in {', '.join(PHOTO_SUFFIXES)}.")
    return found


def _read_ahead(read_photo: Callable[[Path], np.ndarray], files: list[Path]) -> Iterator[np.ndarray]:
    """Each photo's pixels. The next is decoded while the network runs."""
    with ThreadPoolExecutor(1) as pool:
        current = pool.submit(read_photo, files[0])
        for file in files[1:]:
            following = pool.submit(read_photo, file)
            yield current.result()
            current = following
        yield current.result()


def _picture_names(files: list[Path]) -> dict[Path, str]:
    names = {file: file.name + ".png" * (file.suffix.lower() not in _PICTURE_SUFFIXES) for file in files}
    ((name, count),) = Counter(names.values()).most_common(1)
    if count > 1:
        raise ConvchainError(f"{count} photos would be written as {name}. Run their folders one at a time.")
    return names


@contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Make the folder if need be, and in that case remove it again on a failure."""
    is_new = not path.exists()
    with file_errors("make the folder", path):
        path.mkdir(exist_ok=True)
    try:
        yield
    except BaseException:
        if is_new:
            with suppress(OSError):  # a signal that comes after the pictures have moved in
                path.rmdir()
        raise


def _save(picture: Image.Image, path: Path) -> None:
    # Pillow's own settings blur the labels in a JPEG, and compress a PNG for longer than the network runs.
    picture.save(path, quality=92, compress_level=1)
