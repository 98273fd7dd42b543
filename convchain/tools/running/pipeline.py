"""Passes a stream of findings through drawing to the writers. Reading, drawing and writing all overlap."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from operator import methodcaller
from pathlib import Path

from convchain.errors import file_errors
from convchain.runtime.drawing import Annotator
from convchain.system.parallel import parallel_map
from convchain.tools.running.findings import Findings
from convchain.tools.running.writers import Writer


def written(
    stream: Iterable[Findings], writers: Mapping[Path, Writer], annotator: Annotator | None, threads: int
) -> Generator[Findings]:
    """Each of the findings, once every writer has it."""

    def draw(findings: Findings) -> Findings:
        if annotator and findings.pixels is not None:
            picture = annotator.annotated(findings.pixels[..., :3], findings.found)
            findings = replace(findings, pixels=None, picture=picture)
            _for_each(writers, methodcaller("add_in_any_order", findings))
        return findings

    with closing(parallel_map(draw, stream, threads) if annotator else (item for item in stream)) as drawn:
        for findings in drawn:
            _for_each(writers, methodcaller("add", findings))
            yield findings


def finish(writers: Mapping[Path, Writer]) -> None:
    _for_each(writers, methodcaller("finish"))


def _for_each(writers: Mapping[Path, Writer], step: Callable[[Writer], None]) -> None:
    """A failure names the output, not its temporary place."""
    for path, writer in writers.items():
        with file_errors("write", path):
            step(writer)
