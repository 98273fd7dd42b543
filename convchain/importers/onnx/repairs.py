"""The record of what was wrong with a file."""

from convchain.importers.imported import Note

# For a file with two readings. An edit by hand could settle on the one that was not trained.
EXPORT_AGAIN = "The file does not say which is meant: export the model again."


class Repairs:
    def __init__(self) -> None:
        self._notes: dict[Note, None] = {}

    def add(self, place: object, fault: str, fix: str) -> None:
        self._notes[Note(str(place), fault, fix)] = None

    @property
    def notes(self) -> list[Note]:
        return list(self._notes)
