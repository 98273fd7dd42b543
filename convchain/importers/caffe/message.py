"""A block of a prototxt. With no schema to go by, a value gets its type when it is asked for."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import text_format

from convchain.errors import ConvchainError, did_you_mean
from convchain.ir import Origin

_LARGEST_FLOAT = 3.4028235e38


class Scalar(NamedTuple):
    token: str | bytes  # bytes for a quoted string
    line: int


@dataclass(frozen=True)
class Message:
    name: str
    origin: Origin
    fields: dict[str, list[Scalar | Message]] = field(default_factory=dict)

    @property
    def line(self) -> int | None:
        return self.origin.line

    def __contains__(self, key: str) -> bool:
        return key in self.fields

    def error(self, key: str | None, problem: str) -> ConvchainError:
        line = self.fields[key][-1].line if key in self.fields else self.line
        return ConvchainError(f"{replace(self.origin, line=line)}: {problem}")

    def check_fields(self, known: Collection[str]) -> None:
        for key in self.fields:
            if key not in known:
                remedy = did_you_mean(key, known) or " Remove it only if it concerns nothing but training."
                raise self.error(key, f"{self.name} has the unknown field {key}, which may change the result.{remedy}")

    def children(self, key: str) -> list[Message]:
        found = []
        for value in self.fields.get(key, ()):
            if not isinstance(value, Message):
                raise self.error(key, f"{key} must be a block in braces.")
            found.append(Message(key, Origin(self.origin.layer, self.origin.file, value.line), value.fields))
        return found

    def child(self, key: str) -> Message:
        """The block, which is empty if the file has none."""
        return self._only(key, self.children(key), Message(key, self.origin))

    def integers(self, key: str, least: int = 0) -> list[int]:
        def parse(token: str) -> int:
            if (value := text_format.ParseInteger(token, is_signed=True)) < least:
                raise ValueError(token)
            return value

        return self._parsed(key, str, parse, f"a whole number from {least} to {2**31 - 1}")

    def integer(self, key: str, default: int | None = None, least: int = 0) -> int:
        """Without a default, the field is required."""
        return self._only(key, self.integers(key, least), default)

    def numbers(self, key: str) -> list[float]:
        return self._parsed(key, str, _float32, "a finite number")

    def number(self, key: str, default: float | None = None) -> float:
        return self._only(key, self.numbers(key), default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._only(key, self._parsed(key, str, text_format.ParseBool, "true or false"), default)

    def strings(self, key: str) -> list[str]:
        return self._parsed(key, bytes, decoded, "a string in quotes")

    def string(self, key: str, default: str | None = None) -> str:
        return self._only(key, self.strings(key), default)

    def words(self, key: str) -> list[str]:
        """Enum values as they are written."""
        return self._parsed(key, str, str, "a word without quotes")

    def choice(self, key: str, names: Sequence[str], default: str | None = None) -> str:
        """An enum, by name or by its number, which is its place in `names`."""
        spellings: Mapping[str, str] = {
            spelling: name for number, name in enumerate(names) if name for spelling in (name, str(number))
        }
        expected = f"one of {', '.join(filter(None, names))}, without quotes"
        return self._only(key, self._parsed(key, str, spellings.__getitem__, expected), default)

    def dims(self, least: int = 1) -> tuple[int, ...]:
        """This block as a shape."""
        self.check_fields(["dim"])
        return tuple(self.integers("dim", least))

    def _parsed[T](self, key: str, kind: type, parse: Callable[[Any], T], expected: str) -> list[T]:
        values = []
        for value in self.fields.get(key, ()):
            token = value.token if isinstance(value, Scalar) else None
            try:
                if not isinstance(token, kind):
                    raise ValueError(token)
                values.append(parse(token))
            except ValueError, KeyError:
                found = f'"{decoded(token)}"' if isinstance(token, bytes) else token or "a block"
                place = replace(self.origin, line=value.line)
                raise ConvchainError(f"{place}: {key} must be {expected}, not {found[:60]}.") from None
        return values

    def _only[T](self, key: str, values: list[T], default: T | None) -> T:
        if len(values) > 1:
            raise self.error(key, f"{self.name} gives {key} more than once. Keep the one that was trained.")
        if values:
            return values[0]
        if default is None:
            raise self.error(None, f"{self.name} needs {key}.")
        return default


def decoded(name: bytes) -> str:
    """Caffe compares names as bytes, so those that are not UTF-8 must stay apart."""
    return name.decode(errors="backslashreplace")


def _float32(token: str) -> float:
    value = text_format.ParseFloat(token)
    if math.isnan(value) or abs(value) > _LARGEST_FLOAT:
        raise ValueError(token)
    return float(np.float32(value))
