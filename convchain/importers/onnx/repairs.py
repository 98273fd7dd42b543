"""The record of what was wrong with a file."""

from convchain.importers.imported import Note

# Advice for an ambiguous file. An edit by hand could pick the meaning that was not trained.
EXPORT_AGAIN = "The file does not say which is meant: export the model again."


class Repairs:
    def __init__(self) -> None:
        self._notes: dict[Note, None] = {}

    def add(self, place: object, fault: str, fix: str) -> None:
        self._notes[Note(str(place), fault, fix)] = None

    @property
    def notes(self) -> list[Note]:
        return list(self._notes)
