"""The cfg's text: sections of keys and values, read the way the chosen fork reads them."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.files import MAX_LAYERS, read_text
from convchain.importers.imported import Note
from convchain.ir import Origin

PICK_A_FORK = "name the fork that trained the model with --dialect alexeyab, pjreddie or hank"

MAX_COUNT = 1 << 20

_INTEGER = re.compile(r"[+-]?[0-9]+")
_FLOAT = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_OTHER_C_FLOAT = re.compile(r"[+-]?(0x\.?[0-9a-f]|inf|nan)", re.IGNORECASE)
_BLANKS = str.maketrans("", "", " \t")
_LARGEST_INTEGER = 2**31 - 1
_LARGEST_FLOAT = 3.4e38


@dataclass(frozen=True)
class Entry:
    key: str
    value: str | None  # None for a line without `=`
    line: int


@dataclass(frozen=True)
class Block:
    """A section as it stands in the file."""

    name: str
    line: int
    entries: list[Entry] = field(default_factory=list)


def parse(path: Path) -> tuple[list[Block], list[Note]]:
    blocks: list[Block] = []
    notes = []
    for number, raw in enumerate(read_text(path, "Darknet cfg").split("\n"), start=1):
        line = "".join(raw.split())
        if not line or line[0] in "#;":
            continue
        header = re.fullmatch(r"\[([^\]]*)\]([#;].*)?", line)
        if header:
            blocks.append(Block(header[1].lower(), number))
        elif not blocks:
            notes.append(Note(f"{path.name}, line {number}", "this stands above the first section", "ignored"))
        elif line[0] == "[":
            raise ConvchainError(f"{path.name}, line {number}: {raw.strip()[:80]!r} is not of the form [name].")
        else:
            # Darknet deletes spaces and tabs wherever they stand, but a no-break space changes what it reads.
            key, equals, value = raw.translate(_BLANKS).partition("=")
            blocks[-1].entries.append(Entry(key, value if equals else None, number))
    if not blocks or blocks[0].name not in ("net", "network"):
        raise ConvchainError(f"{path} is not a Darknet cfg: its first section must be [net].")
    if not 1 < len(blocks) <= MAX_LAYERS + 1:
        raise ConvchainError(f"{path} has {len(blocks) - 1} layers; convchain takes 1 to {MAX_LAYERS:,}.")
    return blocks, notes


@dataclass
class Section:
    """Typed access to a block's values.

    Without a dialect, only values that mean the same to a person and to every fork are accepted.
    """

    block: Block
    origin: Origin
    dialect: str | None
    notes: list[Note]
    _entries: dict[str, Entry] = field(default_factory=dict)

    def select(self, read: Collection[str], foreign: Collection[str], inert: Collection[str]) -> None:
        """Keep the keys in `read`. Report `foreign` ones, which only other forks read, and unknown ones."""
        for entry in self.block.entries:
            if entry.key in read:
                self._keep(entry)
            elif entry.key in foreign:
                self.note(entry, f"{self.dialect} does not read {entry.key}", "ignored")
            elif entry.key.lower() not in inert or entry.key.lower() in read:
                self._report_unknown(entry, read)

    def __contains__(self, key: str) -> bool:
        return self._raw(key) is not None

    def error(self, key: str | None, problem: str) -> ConvchainError:
        return self._error_at(self._entries.get(key or ""), problem)

    def note(self, entry: Entry | str, finding: str, action: str) -> None:
        found = self._entries.get(entry) if isinstance(entry, str) else entry
        self.notes.append(Note(str(self._place(found)), finding, action))

    def integer(self, key: str, default: int, least: int | None = None) -> int:
        raw = self._raw(key)
        value = default if raw is None else self._integer(key, _without_comment(raw))
        if least is not None and value < least:
            raise self.error(key, f"{key} is {value}, but must be at least {least}.")
        return value

    def count(self, key: str, default: int) -> int:
        """A number of channels, classes or the like, which sizes an array."""
        value = self.integer(key, default, least=1)
        if value > MAX_COUNT:
            raise self.error(key, f"{key}={value} is above the limit of {MAX_COUNT:,}.")
        return value

    def flag(self, key: str) -> bool:
        return self.integer(key, 0) != 0

    def number(self, key: str, default: float) -> float:
        raw = self._raw(key)
        return default if raw is None else self._float(key, _without_comment(raw))

    def integers(self, key: str, *, comment_ends_list: bool = False) -> list[int]:
        return [self._integer(key, item) for item in self._items(key, comment_ends_list)]

    def numbers(self, key: str, most: int, *, comment_ends_list: bool = False) -> list[float]:
        """The first `most` items. Darknet never looks at the rest."""
        return [self._float(key, item) for item in self._items(key, comment_ends_list, most)]

    def path(self, key: str) -> str:
        return (self._raw(key) or "").partition("#")[0]

    def word(self, key: str, default: str, choices: Collection[str], unknown: str | None = None) -> str:
        """One of `choices`. The older forks take anything else, a comment included, to mean `unknown`."""
        raw = self._raw(key)
        if raw is None:
            return default
        plain = _without_comment(raw)
        if raw in choices or (plain in choices and (self.dialect == "hank" or unknown in (None, plain))):
            return plain
        if unknown and self.dialect in ("alexeyab", "pjreddie"):
            self.note(key, f"{self.dialect} does not know {key}={_shown(raw)}", f"it uses {unknown}")
            return unknown
        if plain in choices:
            culprit = "comment" if raw[len(plain)] in "#;" else f"invisible character {raw[len(plain)]!r}"
            raise self.error(
                key,
                f"the {culprit} after {key}={plain} makes it {unknown} in two Darknet forks, but not in the "
                f"third. Remove it if the model was trained with {plain}, or {PICK_A_FORK}.",
            )
        remedy = did_you_mean(plain[:80], choices) or f" The choices are {', '.join(choices)}."
        if unknown and not self.dialect:
            remedy += f" Two Darknet forks silently use {unknown}; if one of them did, {PICK_A_FORK}."
        raise self.error(key, f"{key}={_shown(raw)} is unknown.{remedy}")

    def _raw(self, key: str) -> str | None:
        return self._entries[key].value if key in self._entries else None

    def _place(self, entry: Entry | None) -> Origin:
        return replace(self.origin, line=entry.line) if entry else self.origin

    def _error_at(self, entry: Entry | None, problem: str) -> ConvchainError:
        return ConvchainError(f"{self._place(entry)}: {problem}")

    def _keep(self, entry: Entry) -> None:
        first = self._entries.get(entry.key)
        if entry.value == "":
            self.note(entry, f"{entry.key} has no value", "ignored")
        elif entry.value is None and self.dialect in (None, "hank"):
            raise self._error_at(entry, f"{entry.key} has no value. Write {entry.key}=..., or {PICK_A_FORK}.")
        elif first is None:
            self._entries[entry.key] = entry
        elif _without_comment(first.value or "") != _without_comment(entry.value or ""):
            if self.dialect in (None, "hank"):
                raise self._error_at(
                    entry,
                    f"{entry.key} is given twice, as {_shown(first.value)} and as {_shown(entry.value)}. "
                    f"Two Darknet forks use the first and the third stops. Remove one, or {PICK_A_FORK}.",
                )
            self.note(entry, f"{entry.key} is given again", f"line {first.line} wins")

    def _report_unknown(self, entry: Entry, read: Collection[str]) -> None:
        stem = re.search(r"[a-z_]+", entry.key[:80].lower())  # `stride: 2` has become `stride:2`
        close = difflib.get_close_matches(stem[0], list(read), n=1, cutoff=0.8) if stem else []
        if close and not self.dialect:
            raise self._error_at(
                entry,
                f"Darknet ignores {entry.key[:80]!r}. Did you mean {close[0]}=...? "
                f"Correct or remove the line, or to ignore it as Darknet did, {PICK_A_FORK}.",
            )
        self.note(entry, f"[{self.block.name}] has no key {entry.key[:80]!r}", "ignored")

    def _items(self, key: str, comment_ends_list: bool, most: int | None = None) -> list[str]:
        raw = self._raw(key)
        if raw is None:
            return []
        if self.dialect == "hank" or (comment_ends_list and self.dialect != "pjreddie"):
            raw = raw.partition("#")[0]
        items = raw.split(",")[:most]
        if not self.dialect and len(items) > _without_comment(raw).count(",") + 1:
            raise self.error(
                key,
                f"Darknet counts the comma in the comment after {key} as another item. "
                f"Remove the comment if that was not meant, or {PICK_A_FORK}.",
            )
        return [_without_comment(item) for item in items]

    def _integer(self, key: str, text: str) -> int:
        digits = _INTEGER.match(text)
        value = float(digits[0]) if digits else 0.0
        self._check_number(key, text, value, bool(_FLOAT.fullmatch(text)) and float(text) == value)
        if abs(value) > _LARGEST_INTEGER:
            raise self.error(key, f"{key}={_shown(text)} is too large.")
        return int(value)

    def _float(self, key: str, text: str) -> float:
        if _OTHER_C_FLOAT.match(text):
            raise self.error(key, f"{key}={_shown(text)} must be a finite decimal number.")
        digits = _FLOAT.match(text)
        value = float(digits[0]) if digits else 0.0
        self._check_number(key, text, value, bool(_FLOAT.fullmatch(text.removesuffix("f"))))
        if not math.fabs(value) < _LARGEST_FLOAT:
            raise self.error(key, f"{key}={_shown(text)} is too large.")
        return value

    def _check_number(self, key: str, text: str, value: float, is_plain: bool) -> None:
        if is_plain:
            return
        finding = f"in {key}={_shown(self._raw(key))}, Darknet reads {text[:80]!r} as {value:g}"
        if self.dialect in (None, "hank"):
            raise self.error(key, f"{finding}. Write the number that you mean, or {PICK_A_FORK}.")
        self.note(key, finding, "so does convchain")


def _without_comment(text: str) -> str:
    return re.split("[#;]", text, maxsplit=1)[0].rstrip()


def _shown(text: str | None) -> str:
    """For a message: short, and with invisible characters spelled out."""
    return repr((text or "")[:80])[1:-1]
