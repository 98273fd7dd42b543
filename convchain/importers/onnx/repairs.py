"""The record of what was wrong with a file."""

from convchain.importers.imported import Note


class Repairs:
    def __init__(self) -> None:
        self._notes: dict[Note, None] = {}

    def add(self, place: object, fault: str, fix: str) -> None:
        self._notes[Note(str(place), fault, fix)] = None

    @property
    def notes(self) -> list[Note]:
        return list(self._notes)
