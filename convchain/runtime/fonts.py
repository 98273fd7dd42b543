"""Finds a font that has a label's letters. Pillow's own has little more than ASCII."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from PIL import ImageFont
from PIL.ImageFont import FreeTypeFont

from convchain.errors import ConvchainError, file_errors

_SUFFIXES = (".ttf", ".otf", ".ttc", ".otc")
_SIZE = 16  # at which letters are looked for
_NO_LETTER = "\U0010ffff"  # a font draws this as it draws every letter that it lacks


def read_font(path: Path) -> FreeTypeFont:
    with file_errors("read the font", path):
        path.open("rb").close()
    try:
        return FreeTypeFont(path, _SIZE)
    except OSError as error:
        raise ConvchainError(f"{path} is not a scalable font. Give --font a .ttf, .otf or .ttc file.") from error


def font_for(text: str, preferred: FreeTypeFont | None) -> FreeTypeFont | None:
    """The first that has all the letters: the preferred one, Pillow's, or one that is installed."""
    return next((font for font in _fonts(preferred) if _has_letters(font, text)), None)


def _fonts(preferred: FreeTypeFont | None) -> Iterator[FreeTypeFont]:
    yield from (font for font in (preferred, ImageFont.load_default(_SIZE)) if isinstance(font, FreeTypeFont))
    for path in installed_fonts():
        try:
            yield FreeTypeFont(path, _SIZE)
        except OSError:  # such as emoji, which come in one size
            continue


def _has_letters(font: FreeTypeFont, text: str) -> bool:
    missing = bytes(font.getmask(_NO_LETTER))
    return all(bytes(font.getmask(letter)) != missing for letter in text if not letter.isspace())


@cache
def installed_fonts() -> list[Path]:
    """Plain sans-serif ones first. Bold and italic ones have longer names."""
    shared = os.environ.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share"
    folders = [
        f"{folder}/fonts" for folder in (os.environ.get("XDG_DATA_HOME") or "~/.local/share", *shared.split(":"))
    ]
    folders += ["~/.fonts", "~/Library/Fonts", "/Library/Fonts", "/System/Library/Fonts", "C:/Windows/Fonts"]
    found = [
        Path(parent, name)
        for folder in map(os.path.expanduser, folders)
        for parent, _, names in os.walk(folder)
        for name in names
        if name.lower().endswith(_SUFFIXES)
    ]
    return sorted(
        found, key=lambda path: ("sans" not in path.name.lower(), len(path.stem.replace("-Regular", "")), path)
    )
