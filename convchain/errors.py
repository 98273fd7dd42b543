"""The exceptions that users are meant to see."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class ConvchainError(Exception):
    """A refusal. The message names the place, the cause and what to do about it."""


class MissingWeights(ConvchainError):
    """The model needs weights, and none were given or found."""


class CannotRunHere(ConvchainError):
    """The artifact may be sound, but it is for another machine."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)  # as given, so that it can be pickled on its way out of a worker process
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot run {self.path}: {self.reason}."


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


@contextmanager
def file_errors(action: str, path: Path) -> Iterator[None]:
    """Turn the operating system's complaints about `path` into refusals."""
    try:
        yield
    except OSError as error:
        raise ConvchainError(f"Cannot {action} {path}: {error.strerror or error}.") from error
