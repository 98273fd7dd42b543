"""The terminal. Results go to standard output; progress, notes and errors to standard error."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from convchain.system.progress import Progress, silent

_out = Console(highlight=False)
_err = Console(highlight=False, stderr=True)
_quiet = False
_GAP = "  "


def be_quiet(wanted: bool) -> bool:
    global _quiet
    _quiet |= wanted
    return wanted


def plain(text: object, style: str = "") -> Text:
    """Names from a model must not act as markup or as terminal codes."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", str(text)), style)


def show(message: object, style: str = "") -> None:
    """Data that the user asked for."""
    _out.print(plain(message, style), soft_wrap=True)


def tell(message: object, style: str = "") -> None:
    """What was done. --quiet drops it."""
    if not _quiet:
        show(message, style)


def is_quiet() -> bool:
    return _quiet


def show_note(message: str) -> None:
    _err.print(Text("Note:", "yellow"), plain(message), soft_wrap=True)


def show_error(message: str) -> None:
    _err.print(Text("Error:", "bold red"), plain(message), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str | Text]], left: int = 1) -> None:
    """Columns after `left` hold numbers. Nothing is cut, and a pipe gets one line for each row.

    On a screen that is too narrow, the widest columns of text move to lines of their own.
    """
    lines = [[plain(name, "bold") for name in header]]
    lines += [[cell if isinstance(cell, Text) else plain(cell.replace("\n", " ")) for cell in row] for row in rows]
    widths = {index: max(cell_len(line[index].plain) for line in lines) for index in range(len(header))}
    moved: list[int] = []
    for index in sorted(range(left), key=widths.__getitem__, reverse=True):
        if _has_screen() and sum(widths.values()) + len(_GAP) * (len(widths) - 1) > _out.width:
            moved.append(index)
            del widths[index]
    for line in lines:
        for index, width in widths.items():
            line[index].align("left" if index < left else "right", width)
        grid = Text(_GAP).join(line[index] for index in widths)
        parts = [line[0], grid] if 0 in moved else [grid]
        parts += [line[index] for index in sorted(moved) if index and line[index]]
        for rank, part in enumerate(parts):
            part.rstrip()
            _out.print(Text(_GAP * (rank > 0 and part is not grid)) + part, soft_wrap=not moved)


def show_fact(label: str, text: str) -> None:
    """On a screen, a long one breaks between words."""
    _out.print(plain(f"{label:12} {text}"), soft_wrap=not _has_screen())


def _has_screen() -> bool:
    return _out.is_terminal or "COLUMNS" in os.environ


@contextmanager
def progress_bar(beside_data: bool = False) -> Iterator[Progress]:
    """There is none `beside_data` that is printed to the screen meanwhile."""
    if _quiet or not _err.is_terminal or (beside_data and _out.is_terminal):
        yield silent
        return
    from rich import progress

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=_err, transient=True) as bar:
        tasks: dict[str, progress.TaskID] = {}

        def report(step: str, done: int, total: int) -> None:
            if step not in tasks:
                for finished in tasks.values():
                    bar.remove_task(finished)
                tasks.clear()
                tasks[step] = bar.add_task(plain(step).plain, total=total or None)
            bar.update(tasks[step], completed=done)

        yield report
