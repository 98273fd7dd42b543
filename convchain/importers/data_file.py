"""Darknet's `.data` file, which says where a project's class names and lists of photos are."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from convchain.errors import ConvchainError
from convchain.importers.files import locate, read_text

_ENTRY = re.compile(r"^[^\S\n]*(classes|train|valid|difficult|names|labels|backup)[^\S\n]*=(.*)", re.MULTILINE)


@dataclass(frozen=True)
class DataFile:
    path: Path
    entries: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> DataFile:
        """Of a key that is repeated, Darknet takes the first."""
        found = reversed(_ENTRY.findall(read_text(path, ".data file", errors="surrogateescape")))
        return cls(path, {key: unquoted(re.sub(r"\s[#;].*", "", value)) for key, value in found})

    @property
    def folders(self) -> list[Path]:
        """Its paths start wherever Darknet was run, which as a rule is its own folder or the one above."""
        return folder_and_parent(self.path)

    def file(self, *keys: str, remedy: str) -> Path:
        """The file that the first of these keys names."""
        if not (key := next(filter(self.entries.get, keys), None)):
            raise ConvchainError(f"{self.path} is a Darknet .data file without {keys[0]}=. {remedy}")
        if found := locate(written := self.entries[key], self.folders):
            return found
        raise ConvchainError(
            f"{self.path} has {key} = {written}, which is neither in its folder nor in the one above. {remedy}"
        )


def has_data_entries(text: str) -> bool:
    return bool(_ENTRY.search(text))


def folder_and_parent(file: Path) -> list[Path]:
    return [file.parent, Path(os.path.normpath(file.parent / ".."))]


def unquoted(path: str) -> str:
    """Windows copies a path with quotes around it."""
    path = path.strip()
    return path[1:-1] if len(path) > 1 and path[0] == path[-1] in "\"'" else path
