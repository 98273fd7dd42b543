"""The exceptions that users are meant to see."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

# Layers and activations in their own right, though one letter away from another.
_NO_TYPOS = frozenset(["silu", "selu", "serlu", "srelu", "rrelu", "relux", "splice", "spline", "lstmp", "tan", "smish"])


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


def some_of(items: Sequence[object], most: int = 3) -> str:
    """A list for a message: `a, b, c and 4 more`."""
    rest = len(items) - most
    return ", ".join(map(str, items[:most])) + f" and {rest:,} more" * (rest > 0)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, if `word` is a misspelling of one choice.

    Names that merely look alike get none: whoever wrote Clip in place of Flip would get another model.
    """
    letters = _letters(word)
    others = {choice: _letters(choice) for choice in choices if choice != word and _indices(choice) == _indices(word)}
    meant = [choice for choice in others if others[choice] == letters]
    meant = meant or [choice for choice in others if _is_typo(letters, others[choice])]
    return f" Did you mean {meant[0]}?" if len(meant) == 1 else ""


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _indices(name: str) -> list[str]:
    """What tells the members of a family apart: the 3 of conv3, or the h of pad_h."""
    return re.findall(r"\d+|(?<=_)[a-z]$", name.lower())


def _is_typo(word: str, name: str) -> bool:
    """Whether one letter is missing, extra or wrong, or two are swapped."""
    start = _shared_length(word, name)
    end = _shared_length(word[start:][::-1], name[start:][::-1])
    typed, right = word[start : len(word) - end], name[start : len(name) - end]
    if len(typed) == 2 and typed == right[::-1]:
        return True
    # A letter in front makes a variant (CReLU), and short names lie close together (LRN and LCN, Clip and Flip).
    is_another_name = len(name) < 4 or (start == 0 and (not right or len(name) < 6)) or word in _NO_TYPOS
    return len(typed) <= 1 and len(right) <= 1 and not is_another_name


def _shared_length(a: str, b: str) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@contextmanager
def file_errors(action: str, path: Path) -> Iterator[None]:
    """Turn the operating system's complaints about `path` into refusals."""
    try:
        yield
    except OSError as error:
        raise ConvchainError(f"Cannot {action} {path}: {error.strerror or error}.") from error
