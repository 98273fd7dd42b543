"""The cfg's text: sections of keys and values."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from convchain.errors import ConvchainError
from convchain.importers.files import MAX_LAYERS, read_text
from convchain.importers.imported import Note

MAX_COUNT = 1 << 20  # of channels, classes and the like

_BLANKS = str.maketrans("", "", " \t")


@dataclass(frozen=True)
class Entry:
    key: str
    value: str | None  # None for a line without `=`
    line: int
    written: str  # the value with its inner blanks, which only hank's fork keeps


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
            blocks[-1].entries.append(Entry(key, value if equals else None, number, raw.partition("=")[2].strip()))
    if not blocks or blocks[0].name not in ("net", "network"):
        raise ConvchainError(f"{path} is not a Darknet cfg: its first section must be [net].")
    if not 1 < len(blocks) <= MAX_LAYERS + 1:
        raise ConvchainError(f"{path} has {len(blocks) - 1} layers; convchain takes 1 to {MAX_LAYERS:,}.")
    return blocks, notes
