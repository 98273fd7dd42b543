"""Findings as JSON. They wait in temporary files, so memory stays flat, and a failed run prints no half of a record."""

import json
import shutil
import tempfile
from abc import abstractmethod
from pathlib import Path
from typing import Any, TextIO

from convchain.tools.running.coco_ids import CocoIds
from convchain.tools.running.findings import Findings, clipped_boxes
from convchain.tools.running.writers import Writer

RESULTS_VERSION = 1


class _Spool:
    """The members of a JSON object or list, one on each line."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("w+", encoding="ascii")  # noqa: SIM115  (see `close`)
        self._separator = "\n"

    def add(self, value: Any, key: object = None) -> None:
        self._write(json.dumps(value), key, then=",\n")

    def begin_list(self, key: object) -> None:
        self._write("[", key, then="\n")

    def end_list(self) -> None:
        self._file.write("]")

    def _write(self, text: str, key: object, then: str) -> None:
        self._file.write(self._separator + (text if key is None else f"{json.dumps(str(key))}: {text}"))
        self._separator = then

    def copy_to(self, stream: TextIO) -> None:
        self._file.seek(0)
        shutil.copyfileobj(self._file, stream)

    def close(self) -> None:
        self._file.close()


class _JsonWriter(Writer):
    def __init__(self, target: Path | TextIO) -> None:
        self._target = target

    def finish(self) -> None:
        if isinstance(self._target, Path):
            with self._target.open("w", encoding="ascii") as file:
                self._write_to(file)
        else:
            self._write_to(self._target)

    @abstractmethod
    def _write_to(self, stream: TextIO) -> None: ...


class ResultsWriter(_JsonWriter):
    """Our own record: see docs/commands.md. `errors` fills while the run goes on."""

    def __init__(self, target: Path | TextIO, errors: dict[Path, str]) -> None:
        super().__init__(target)
        self._errors, self._has_video = errors, False
        self._parts = {name: _Spool() for name in ("photos", "videos", "sizes", "errors")}

    def add(self, findings: Findings) -> None:
        path, frame, videos = findings.source.path, findings.frame, self._parts["videos"]
        found = list(map(vars, findings.found))
        if not (frame and frame.number):
            self._parts["sizes"].add(dict(zip(("width", "height"), findings.size, strict=True)), path)
        if not frame:
            self._parts["photos"].add(found, path)
            return
        if frame.number == 0:
            self._end_video()
            videos.begin_list(path)
            self._has_video = True
        videos.add({"frame": frame.number, "seconds": round(frame.seconds, 6), "found": found})

    def _end_video(self) -> None:
        if self._has_video:
            self._parts["videos"].end_list()

    def _write_to(self, stream: TextIO) -> None:
        self._end_video()
        for path, message in self._errors.items():
            self._parts["errors"].add(message, path)
        stream.write(f'{{"format_version": {RESULTS_VERSION}')
        for name, part in self._parts.items():
            stream.write(f',\n"{name}": {{')
            part.copy_to(stream)
            stream.write("}")
        stream.write("}\n")

    def close(self) -> None:
        for part in self._parts.values():
            part.close()


class CocoWriter(_JsonWriter):
    """COCO's list of results. Nothing is rounded, since that could change which box matches an object."""

    def __init__(self, target: Path | TextIO, ids: CocoIds) -> None:
        super().__init__(target)
        self._ids, self._records = ids, _Spool()

    def add(self, findings: Findings) -> None:
        image_id = self._ids.images[findings.source.path]
        if findings.frame:
            image_id = findings.frame.name(str(image_id))
        for found, (left, top, right, bottom) in clipped_boxes(findings):
            if (category_id := self._ids.category(found.class_id)) is not None:
                box = [left, top, right - left, bottom - top]
                self._records.add({"image_id": image_id, "category_id": category_id, "bbox": box, "score": found.score})

    def _write_to(self, stream: TextIO) -> None:
        stream.write("[")
        self._records.copy_to(stream)
        stream.write("]\n")

    def close(self) -> None:
        self._records.close()
