"""One run, from its arguments to its outputs."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TextIO

from convchain.errors import ConvchainError, some_of
from convchain.importers.imported import Note
from convchain.ir.signature import Arrays
from convchain.options import NMS_OPTIONS, PHOTO_OPTIONS, Options
from convchain.runtime import Runner
from convchain.runtime.drawing import Annotator
from convchain.runtime.results import is_classifier
from convchain.system import processor
from convchain.system.arrays import ARRAY_SUFFIXES, read_inputs, write_arrays
from convchain.system.progress import Progress, silent
from convchain.tools.running import pipeline
from convchain.tools.running.findings import Findings, FindMany, findings_of
from convchain.tools.running.outputs import ARRAYS, PICTURES, Context, Kind, check_room, staged_output
from convchain.tools.running.sources import Source, annotations_among, sources_of


@dataclass
class Summary:
    notes: list[Note] = field(default_factory=list)
    errors: dict[Path, str] = field(default_factory=dict)  # of the files that could not be read, or only in part
    counts: Counter[str] = field(default_factory=Counter)  # of each "result", "photo" and "frame"
    last: Findings | None = None
    arrays: Arrays | None = None  # the network's own outputs, if those were wanted

    def add(self, findings: Findings) -> None:
        self.counts.update({"result": len(findings.found), "frame" if findings.frame else "photo": 1})
        self.last = findings


@dataclass(frozen=True)
class Job:
    """A detector or classifier gives findings for photos and videos. All else gives arrays."""

    inputs: Sequence[Path]
    outputs: Mapping[Path, Kind]
    options: Options = field(default_factory=Options)
    font: Path | None = None
    threads: int | None = None
    stdout: TextIO = field(default_factory=lambda: sys.stdout)
    show: Callable[[Findings], None] | None = None  # gets the findings of each photo and frame as they come

    def run(self, runner: Runner, progress: Progress = silent) -> Summary:
        summary = Summary()
        annotations = annotations_among(self.inputs)
        sources = sources_of(annotations.photos if annotations else self.inputs, self._paths(PICTURES), summary.notes)
        makes_findings = self._check(runner, sources)
        runner, read = self._overridden(runner, summary.notes)
        inputs = [runner.path, *read, *self.inputs, *(source.path for source in sources)]
        with ExitStack() as stack:
            # Folders come first, since another output may lie in a new one.
            in_order = sorted(self.outputs.items(), key=lambda item: not item[1].name_of)
            places = {path: stack.enter_context(staged_output(path, kind, sources, inputs)) for path, kind in in_order}
            if self._paths(ARRAYS) or not makes_findings:
                summary.arrays = self._arrays(runner, sources[0].path)
                for path in self._paths(ARRAYS):
                    write_arrays(places[path], summary.arrays)
            if makes_findings:
                context = Context(runner, sources, annotations, self.stdout, summary.errors, summary.notes)
                self._find(context, places, summary, progress)
        return summary

    def _overridden(self, runner: Runner, notes: list[Note]) -> tuple[Runner, list[Path]]:
        """With the photo options, and the files that those name."""
        if self.options.given().keys().isdisjoint(PHOTO_OPTIONS):
            return runner, []
        from convchain.loading import with_photo_options  # which brings in all that conversions need

        metadata, read = with_photo_options(runner.metadata, self.options, notes)
        return runner.with_metadata(metadata), read

    def _paths(self, kind: Kind) -> list[Path]:
        return [path for path in self.outputs if self.outputs[path] is kind]

    @property
    def _takes_arrays(self) -> bool:
        return any(path.suffix.lower() in ARRAY_SUFFIXES for path in self.inputs)

    @property
    def _draws(self) -> bool:
        return any(kind.draws for kind in self.outputs.values())

    def _check(self, runner: Runner, sources: Sequence[Source]) -> bool:
        """Refuses what cannot be done or would have no effect. Returns whether findings are made."""
        kinds, has_boxes = set(self.outputs.values()), bool(runner.metadata.layout.outputs)
        can_find = (has_boxes or is_classifier(runner.metadata)) and not self._takes_arrays
        cause = "The inputs are arrays" if self._takes_arrays else f"{runner.path} gives neither boxes nor classes"
        if not can_find and kinds - {ARRAYS}:
            raise ConvchainError(f"{cause}, so the output must be an .npz file.")
        if self._takes_arrays:
            self.options.refuse("size", *PHOTO_OPTIONS, because="the inputs are arrays")
        elif not can_find and (len(sources) > 1 or sources[0].is_video):
            raise ConvchainError(f"{cause}, and its arrays are given for one photo. Run each photo by itself.")
        else:
            check_room(self.outputs, sources)
        makes_findings = can_find and kinds != {ARRAYS}
        if not (makes_findings and has_boxes):
            self.options.refuse(*NMS_OPTIONS, because="no detections are made")
        if not makes_findings:
            self.options.refuse("names", "data", because="only arrays are written")
        if not has_boxes and (kind := next((kind for kind in kinds if kind.needs_boxes), None)):
            raise ConvchainError(f"--format {kind.format} holds boxes, and {runner.path} is a classifier. Use JSON.")
        if self.font and not self._draws:
            raise ConvchainError("--font does not apply: no picture or video is written.")
        return makes_findings

    def _arrays(self, runner: Runner, photo: Path) -> Arrays:
        if self._takes_arrays:
            return runner.run(read_inputs(list(runner.inputs), self.inputs))
        return runner.run_photo(photo, size=self.options.size)

    def _find(self, context: Context, places: Mapping[Path, Path], summary: Summary, progress: Progress) -> None:
        annotator = Annotator(self.font) if self._draws else None
        stream = findings_of(context.sources, self._finder(context.runner), summary.errors, progress)
        with closing(stream), ExitStack() as stack:
            writers = {
                path: stack.enter_context(closing(kind.open(places[path], context)))
                for path, kind in self.outputs.items()
                if kind.open
            }
            threads = self.threads or processor.usable_cores()
            for findings in stack.enter_context(closing(pipeline.written(stream, writers, annotator, threads))):
                summary.add(findings)
                if self.show:
                    self.show(findings)
            if not summary.last:  # so that an earlier output stays
                first, *others = summary.errors.values()
                raise ConvchainError(
                    first + f" None of the {len(summary.errors):,} files could be read." * bool(others)
                )
            pipeline.finish(writers)
        if annotator and (labels := annotator.labels_without_font):
            finding = f"no font here has the letters of {some_of(labels)}"
            summary.notes.append(Note("Labels", finding, "their class numbers are drawn. Give a font with --font"))

    def _finder(self, runner: Runner) -> FindMany:
        find_many = runner.classify_many if is_classifier(runner.metadata) else runner.detect_many
        options = {name: value for name, value in self.options.given().items() if name not in PHOTO_OPTIONS}
        return partial(find_many, keep_pixels=self._draws, **options)
