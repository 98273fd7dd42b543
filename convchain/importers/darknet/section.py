"""A section's values, read the way the chosen fork reads them."""

import difflib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import takewhile

from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.darknet.cfg import MAX_COUNT, Block, Entry
from convchain.importers.imported import Note
from convchain.ir import Origin

PICK_A_FORK = "name the fork that trained the model with --dialect alexeyab, pjreddie or hank"

_INTEGER = re.compile(r"[+-]?[0-9]+")
_FLOAT = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_OTHER_C_FLOAT = re.compile(r"[+-]?(0x\.?[0-9a-f]|inf|nan)", re.IGNORECASE)
_LARGEST_INTEGER = 2**31 - 1
_LARGEST_FLOAT = 3.4e38

# To hank's fork, every other character separates the items of a list.
_HANK_INTEGER = re.compile(r"[-0-9]+")
_HANK_FLOAT = re.compile(r"[-.0-9]+")
_NUMBERS_WITHOUT_COMMA = re.compile(r"[0-9.]{1,20}[\s;]+-?[0-9.]{1,20}")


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

    def select(self, read: Collection[str], foreign: Collection[str], inert: Collection[str], fork: str) -> None:
        """Keep the keys that `fork` does `read`. Report `foreign` ones, which only others read, and unknown ones."""
        for entry in self.block.entries:
            if entry.key in read:
                self._keep(entry)
            elif entry.key in foreign and self.dialect == "hank":
                raise self._error_at(
                    entry, f"hank stops at {entry.key}, which only pjreddie's fork reads. Leave out --dialect."
                )
            elif entry.key in foreign:
                self.note(entry, f"{fork} does not read {entry.key}", "ignored")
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
        value = default if raw is None else self._integer(key, without_comment(raw))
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
        return default if raw is None else self._float(key, without_comment(raw))

    def integers(self, key: str, *, comment_ends_list: bool = False) -> list[int]:
        return [self._integer(key, item) for item in self._items(key, _HANK_INTEGER, comment_ends_list)]

    def numbers(self, key: str, most: int, *, comment_ends_list: bool = False) -> tuple[list[float], int]:
        """The first `most` items, and how many more there are. Darknet never uses those."""
        items = self._items(key, _HANK_FLOAT, comment_ends_list, most)
        surplus = sum(1 for item in items[most:] if _FLOAT.match(item))
        return [self._float(key, item) for item in items[:most]], surplus

    def text(self, key: str) -> str:
        """The value without its comment."""
        return without_comment(self._raw(key) or "")

    def path(self, key: str) -> str:
        return (self._raw(key) or "").partition("#")[0].rstrip()

    def word(self, key: str, default: str, choices: Collection[str], unknown: str | None = None) -> str:
        """One of `choices`. The older forks take anything else, a comment included, to mean `unknown`."""
        raw = self._raw(key)
        if raw is None:
            return default
        plain = without_comment(raw)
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
        if unknown:
            remedy += f" But if AlexeyAB's or pjreddie's Darknet trained it so, it used {key}={unknown}: write that."
        raise self.error(key, f"{key}={_shown(raw)} is unknown.{remedy}")

    def _raw(self, key: str) -> str | None:
        entry = self._entries.get(key)
        if entry and self.dialect == "hank":
            return entry.written
        return entry.value if entry else None

    def _place(self, entry: Entry | None) -> Origin:
        return replace(self.origin, line=entry.line) if entry else self.origin

    def _error_at(self, entry: Entry | None, problem: str) -> ConvchainError:
        return ConvchainError(f"{self._place(entry)}: {problem}")

    def _keep(self, entry: Entry) -> None:
        first = self._entries.get(entry.key)
        if entry.value == "" or (entry.value is None and self.dialect == "hank"):
            self.note(entry, f"{entry.key} has no value", "ignored")
        elif entry.value is None and not self.dialect:
            raise self._error_at(
                entry, f"{entry.key} has no value. Write the one that the model was trained with, or {PICK_A_FORK}."
            )
        elif first is None:
            self._entries[entry.key] = entry
        elif without_comment(first.value or "") != without_comment(entry.value or ""):
            if self.dialect in (None, "hank"):
                raise self._error_at(
                    entry,
                    f"{entry.key} is given twice, as {_shown(first.value)} and as {_shown(entry.value)}. "
                    "AlexeyAB's and pjreddie's Darknet use the first, and hank's stops. "
                    f"Keep only the one that the model was trained with, or {PICK_A_FORK}.",
                )
            self.note(entry, f"{entry.key} is given again", f"line {first.line} wins")

    def _report_unknown(self, entry: Entry, read: Collection[str]) -> None:
        stem = re.search(r"[a-z_]+", entry.key[:80].lower())  # `stride: 2` has become `stride:2`
        close = difflib.get_close_matches(stem[0], list(read), n=1, cutoff=0.8) if stem else []
        if close and (not self.dialect or (self.dialect == "hank" and entry.value)):
            raise self._error_at(
                entry,
                f"Darknet ignores {entry.key[:80]!r}, or in hank's fork stops there. Did you mean {close[0]}=...? "
                f"But if Darknet trained the model with this line, remove it, or {PICK_A_FORK}.",
            )
        self.note(entry, f"[{self.block.name}] has no key {entry.key[:80]!r}", "ignored")

    def _items(self, key: str, hank_item: re.Pattern, comment_ends_list: bool, most: int | None = None) -> list[str]:
        """The items of a list, of which the first `most` are used."""
        raw = self._raw(key)
        if raw is None:
            return []
        if self.dialect == "hank":
            return list(takewhile(_FLOAT.match, hank_item.findall(raw.partition("#")[0])))
        if comment_ends_list and self.dialect != "pjreddie":
            raw = raw.partition("#")[0]
        items = [without_comment(item) for item in raw.split(",")]
        used = items[:most]
        if found := _NUMBERS_WITHOUT_COMMA.search(self._entries[key].written.partition("#")[0]):
            misread = without_comment(found[0].replace(" ", "").replace("\t", ""))
            self._report_misreading(
                key, f"{found[0][:80]!r} has no comma, and is read as {misread[:80]!r}", "Add the comma"
            )
        elif len(used) > without_comment(raw).count(",") + 1:
            self._report_misreading(key, "a comma in the comment adds an item", "Remove the comment")
        elif "" in used:
            self._report_misreading(key, "a stray comma adds an item, 0,", "Remove the comma")
        return items

    def _report_misreading(self, key: str, misreading: str, repair: str) -> None:
        """For a list that only hank's fork reads as a person does."""
        finding = f"in {key}, {misreading} in AlexeyAB's and pjreddie's Darknet"
        if not self.dialect:
            raise self.error(key, f"{finding}, but not in hank's. {repair} if neither trained it so, or {PICK_A_FORK}.")
        self.note(key, finding, "convchain does the same")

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
            raise self.error(key, f"{finding}. Write the number that the model was trained with, or {PICK_A_FORK}.")
        self.note(key, finding, "so does convchain")


def without_comment(text: str) -> str:
    return re.split("[#;]", text, maxsplit=1)[0].rstrip()


def _shown(text: str | None) -> str:
    """For a message: short, and with invisible characters escaped."""
    return repr((text or "")[:80])[1:-1]
