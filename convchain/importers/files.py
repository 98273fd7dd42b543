"""Opening model files, and recognising what people mistake for them."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from convchain.errors import ConvchainError, MissingWeights, file_errors
from convchain.options import Options
from convchain.system.paths import is_present

MAX_TEXT_BYTES = 64 << 20
MAX_WEIGHT_BYTES = 16 << 30
MAX_LAYERS = 100_000

_MOST_FOLDERS = 64
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": "a web page (HTML). Download the file again",
    rb"PK\x03\x04": "a zip archive or a PyTorch checkpoint. Unpack it, or export it to ONNX",
    rb"\x1f\x8b\x08": "a gzip archive. Unpack it",
    rb"\x89HDF\r\n": "an HDF5 file, which convchain does not read",
}


def checked_size(path: Path, limit: int) -> int:
    """The file's size. Refuses a file that is missing, too large, or evidently something else."""
    _check_link(path, ConvchainError)
    with file_errors("read", path):
        if path.exists() and not path.is_file():
            raise ConvchainError(f"{path} is not a file.")
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(256)
    for pattern, description in _IMPOSTORS.items():
        if re.match(pattern, start):
            raise ConvchainError(f"{path} is {description}.")
    if size > limit:
        raise ConvchainError(f"{path} has {size:,} bytes; the limit for such a file is {limit:,}.")
    return size


def read_text(path: Path, kind: str, errors: str = "replace") -> str:
    """The text, with LF line ends. Bytes that are not UTF-8, as in old comments, are left to `errors`."""
    checked_size(path, MAX_TEXT_BYTES)
    with file_errors("read", path):
        text = path.read_text(encoding="utf-8-sig", errors=errors)
    if "\0" in text:
        raise ConvchainError(
            f"{path} is binary or UTF-16, but a {kind} is UTF-8 text. "
            "If the arguments are swapped, put the text file first; otherwise save it as UTF-8."
        )
    return text


def find_weights(model: Path, suffix: str, options: Options) -> Path | None:
    """The weights that the user gave, else the file beside the model with its stem, if there is one."""
    if options.random_weights:
        options.refuse("weights", "allow_extra_weights", because="--random-weights reads no weights file")
        return None
    if options.weights:
        return options.weights
    _check_link(default := beside(model, suffix), MissingWeights)
    return default if is_present(default) else None


def _check_link(path: Path, refusal: type[ConvchainError]) -> None:
    if path.is_symlink() and not is_present(path, follow_links=True):
        raise refusal(f"{path} is a link to {path.readlink()}, which is missing. Restore that, or remove the link.")


def missing_weights(model: Path, suffix: str) -> MissingWeights:
    return MissingWeights(
        f"{model} needs weights, and there is no {beside(model, suffix).name} beside it. "
        "Give the weights file after the model, or try the network out with --random-weights."
    )


def beside(model: Path, suffix: str) -> Path:
    """The file in the model's folder with its stem."""
    return without_txt(model).with_suffix(suffix)


def without_txt(model: Path) -> Path:
    """Browsers and Notepad save `deploy.prototxt` as `deploy.prototxt.txt`."""
    return model.with_suffix("") if model.suffix.lower() == ".txt" and len(model.suffixes) > 1 else model


def locate(written: str, folders: Sequence[Path]) -> Path | None:
    """Resolves a path from another machine, by its longest suffix that exists under one of the folders."""
    return first_file(places(portable(written), folders), written)


def first_file(candidates: Iterable[Path], written: str) -> Path | None:
    """The first that is there, readable or not. An absolute path as `written` may be another user's, and closed."""
    for path in candidates:
        is_foreign = path.is_absolute() and path == Path(portable(written))
        if path.is_file() if is_foreign else is_present(path) and not path.is_dir():
            return path
    return None


def portable(written: str) -> PurePosixPath:
    """A path as Windows or Linux wrote it. Its bytes name the file, whatever the locale."""
    return PurePosixPath(os.fsdecode(written.replace("\\", "/").encode(errors="surrogateescape")))


def places(path: PurePosixPath, folders: Sequence[Path]) -> Iterator[Path]:
    """Each suffix of the path under each of the folders, longest first."""
    parts = path.parts[-_MOST_FOLDERS:]
    return (folder.joinpath(*parts[start:]) for start in range(len(parts)) for folder in folders)
