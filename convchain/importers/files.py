"""Opening model files, and recognising what people mistake for them."""

import re
from pathlib import Path

from convchain.errors import ConvchainError, MissingWeights, file_errors
from convchain.options import Options

MAX_TEXT_BYTES = 64 << 20
MAX_WEIGHT_BYTES = 16 << 30
MAX_LAYERS = 100_000

_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": "a web page (HTML). Download the file again",
    rb"PK\x03\x04": "a zip archive or a PyTorch checkpoint. Unpack it, or export it to ONNX",
    rb"\x1f\x8b\x08": "a gzip archive. Unpack it",
    rb"\x89HDF\r\n": "an HDF5 file, which convchain does not read",
}


def checked_size(path: Path, limit: int) -> int:
    """The file's size. Refuses a file that is missing, too large, or evidently something else."""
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
    beside = model.with_suffix(suffix)
    return options.weights or (beside if beside.exists() else None)


def missing_weights(model: Path, suffix: str) -> MissingWeights:
    return MissingWeights(
        f"{model} needs weights, and there is no {model.with_suffix(suffix).name} beside it. "
        "Give the weights file after the model, or try the network out with --random-weights."
    )


def read_names(path: Path) -> tuple[str, ...]:
    """Class names, one to a line."""
    text = read_text(path, "names file")
    if not text.strip():
        raise ConvchainError(f"{path} is empty. Put one class name on each line, or remove the file.")
    lines = [line.strip() for line in text.rstrip().split("\n")]
    for number, line in enumerate(lines, start=1):
        if "\ufffd" in line:
            raise ConvchainError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.")
        if not line:
            raise ConvchainError(
                f"{path}, line {number}: a blank line would shift the classes after it. Remove it, or name the class."
            )
    return tuple(lines)
