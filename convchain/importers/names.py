"""Class names, from each kind of file that people keep them in."""

import ast
import re
from collections.abc import Sequence
from pathlib import Path

from convchain.errors import ConvchainError
from convchain.importers.data_file import DataFile, has_data_entries
from convchain.importers.files import read_text
from convchain.importers.imported import Note
from convchain.options import Options

MAX_LABEL = 1 << 20

_LABEL_MAP = re.compile(r"^\s*item\s*:?\s*\{", re.MULTILINE)
_SYNSET = re.compile(r"n\d{8}[\s:,]+(\S.*)")
_LITERAL = re.compile(r"""\s*(\[\s*u?["']|\{\s*["']?\d+["']?\s*:)""")
_BACKGROUND = re.compile(r"[\W_]*(background|none.of.the.above|dummy)[\W_]*", re.IGNORECASE)
# Refused by suffix, since every line of such a file would parse as a class name.
_OTHER_SUFFIXES = (".cfg", ".json", ".prototxt", ".py", ".xml", ".yaml", ".yml")


def read_names(path: Path) -> tuple[tuple[str, ...], list[Path]]:
    """The names in a list, a synset list, a label map or a Darknet `.data` file; and the files that were read."""
    text = read_text(path, "names file")
    if not has_data_entries(text):
        return _parsed(text, path), [path]
    listed = DataFile.read(path).file("names", "labels", remedy="Give the list of names with --names.")
    return _parsed(read_text(listed, "names file"), listed), [path, listed]


def names_source(options: Options) -> Path | tuple[str, ...] | None:
    """Where the user said that the names are."""
    if options.data and not has_data_entries(read_text(options.data, ".data file")):
        raise ConvchainError(
            f"{options.data} is no Darknet .data file, which has lines such as `names = obj.names`. "
            "Give a list of class names with --names."
        )
    return options.names or options.data


def one_for_each_class(
    names: Sequence[str], classes: int, has_background: bool, source: str, notes: list[Note]
) -> tuple[str, ...]:
    """Lists for an SSD begin with the background, and those for other models do not."""
    finding = f"it has {len(names)} names for {classes} classes"
    if has_background and len(names) == classes - 1 and not _BACKGROUND.fullmatch(names[0]):
        raise ConvchainError(f"{source}: {finding}. One class is the background: name it too, as a rule first.")
    if len(names) < classes:
        raise ConvchainError(f"{source}: {finding}. Complete it, or give another file with --names.")
    if len(names) == classes + 1 and not has_background and _BACKGROUND.fullmatch(names[0]):
        notes.append(Note(source, finding, f"{names[0]} is left out"))
        return tuple(names[1:])
    if len(names) > classes:
        notes.append(Note(source, finding, f"the first {classes} are used"))
    return tuple(names[:classes])


def _parsed(text: str, path: Path) -> tuple[str, ...]:
    if not text.strip():
        raise ConvchainError(f"{path} is empty. Put one class name on each line, or remove the file.")
    if _LABEL_MAP.search(text):
        return _label_map(text, path)
    if path.suffix.lower() in _OTHER_SUFFIXES or has_data_entries(text):
        raise ConvchainError(f"{path} is no list of names. Give --names a text file with one class name on each line.")
    if _LITERAL.match(text):
        return _literal(text, path)
    lines = [line.strip() for line in text.rstrip().split("\n")]
    for number, line in enumerate(lines, start=1):
        _check_name(line, f"{path}, line {number}")
        if not line:
            raise ConvchainError(
                f"{path}, line {number}: a blank line would shift the classes after it. Remove it, or name the class."
            )
    return tuple(synset[1] if (synset := _SYNSET.fullmatch(line)) else line for line in lines)


def _literal(text: str, path: Path) -> tuple[str, ...]:
    """`["a", "b"]` or `{0: "a", 1: "b"}`, as ImageNet's names are often passed around in a `.txt`."""
    try:
        names = ast.literal_eval(text.strip())
        if isinstance(names, dict):
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number[number] for number in range(len(names))]
    except SyntaxError, ValueError, TypeError, KeyError, MemoryError, RecursionError:
        names = None
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ConvchainError(
            f"{path} begins like a Python list or dict, but gives no name for each class from 0. "
            "Put one class name on each line."
        )
    for name in names:
        _check_name(name, str(path))
    return tuple(names)


def _label_map(text: str, path: Path) -> tuple[str, ...]:
    """SSD's, or TensorFlow's, which says `id` for `label`. A label without an item keeps its number."""
    from convchain.importers.caffe.prototxt import parse

    names: dict[int, str] = {}
    for item in parse(text, path.name).children("item"):
        label = item.integer("id" if "id" in item else "label", least=0)
        name = item.string("display_name", "") or item.string("name")
        _check_name(name, str(item.origin))
        if label > MAX_LABEL:
            raise item.error(None, f"the label {label} is above the limit of {MAX_LABEL:,}.")
        if names.setdefault(label, name) != name:
            raise item.error(None, f"the label {label} is both {names[label]} and {name}. Give both one display_name.")
    names.setdefault(0, "background")
    return tuple(names.get(label, str(label)) for label in range(max(names) + 1))


def _check_name(name: str, place: str) -> None:
    if "\ufffd" in name:
        raise ConvchainError(f"{place}: this is not UTF-8. Save the file as UTF-8.")
