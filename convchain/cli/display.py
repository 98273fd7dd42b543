"""All that the command prints. Results go to standard output; progress, notes and errors to standard error."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from convchain.progress import Progress

if TYPE_CHECKING:
    from convchain.model import Conversion

_out = Console(highlight=False)
_err = Console(highlight=False, stderr=True)


def plain(text: object, style: str = "") -> Text:
    """Names from a model must not act as markup or as terminal codes."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", str(text)), style)


def show(message: object, style: str = "") -> None:
    _out.print(plain(message, style), soft_wrap=True)


def show_note(message: str) -> None:
    _err.print(Text("Note:", "yellow"), plain(message), soft_wrap=True)


def show_error(message: str) -> None:
    _err.print(Text("Error:", "bold red"), plain(message), soft_wrap=True)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    from rich import progress

    step_name = progress.TextColumn("{task.description}", markup=False)
    columns = (progress.SpinnerColumn(), step_name, progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=_err, transient=True, disable=not _err.is_terminal) as bar:
        tasks: dict[str, progress.TaskID] = {}

        def report(step: str, done: int, total: int) -> None:
            if step not in tasks:
                for finished in tasks.values():
                    bar.update(finished, visible=False)
                tasks[step] = bar.add_task(plain(step).plain, total=total or None)
            bar.update(tasks[step], completed=done)

        yield report


def show_conversion(conversion: Conversion) -> None:
    show(f"Wrote {conversion.path} ({filesize.decimal(conversion.path.stat().st_size)}).")
    for role, types in (("input", conversion.metadata.inputs), ("output", conversion.metadata.outputs)):
        for name, tensor_type in types.items():
            show(f"  {role:6} {name}: {tensor_type}")
    show(conversion.verification, "yellow" if conversion.verification.not_run else "green")


def show_result(result: Mapping[Any, Any]) -> None:
    """Findings by photo, or arrays by name."""
    for key, value in result.items():
        if not isinstance(key, Path):
            show(f"{key}: {value.dtype}{list(value.shape)}, from {value.min():.6g} to {value.max():.6g}")
        elif not value:
            show(f"{key}: nothing found.")
        else:
            numbers = ["score", *(["left", "top", "right", "bottom"] if hasattr(value[0], "box") else [])]
            table = Table("label", *(Column(name, justify="right") for name in numbers), box=None)
            for found in value:
                edges = (f"{edge:.0f}" for edge in getattr(found, "box", ()))
                table.add_row(plain(found.label), f"{found.score:.3f}", *edges)
            show(key, "bold")
            _out.print(table)
