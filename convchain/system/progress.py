"""How long steps tell their caller what they are doing."""

from collections.abc import Callable

# Called with the step's description, the units done, and the units in all (0 if unknown).
type Progress = Callable[[str, int, int], None]


def silent(step: str, done: int, total: int) -> None:
    pass
