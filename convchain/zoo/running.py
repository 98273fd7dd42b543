"""Plans a run, and gathers its results."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from convchain.artifact.formats import FORMATS, check_format_options
from convchain.errors import ConvchainError
from convchain.importers import IMPORTERS
from convchain.options import StrPath, checked_choice
from convchain.system import processor
from convchain.system.progress import Progress, silent
from convchain.system.staging import staged
from convchain.zoo import checking
from convchain.zoo.cases import Case, find_cases
from convchain.zoo.processes import Job, run_each
from convchain.zoo.report import Report, Result

DEFAULT_ROUTES = ("reference", "onnx")


def run(
    folder: StrPath,
    to: str | Sequence[str] | None = None,
    *,
    record: bool = False,
    only: str = "",
    jobs: int | None = None,
    timeout: float = 600,
    json: StrPath | None = None,
    junit: StrPath | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Report:
    """Check each case under `folder` whose path holds `only` on each route, or with `record` write its baseline.

    `options` are those of the formats, such as `opset` or `target`. Each check has a process of its own, so a calling
    script needs `if __name__ == "__main__":`.
    """
    if record and to is not None:
        raise ConvchainError("--to does not apply with --record, which writes the reference's results. Leave it out.")
    folder, routes = Path(folder), _routes(DEFAULT_ROUTES if to is None else to)
    check_format_options(options, () if record else routes, "when checking with")
    saving = {name: {key: options.get(key) for key in format.options} for name, format in FORMATS.items()}
    if (jobs is not None and jobs < 1) or not 0 < timeout <= 1e6:
        raise ConvchainError("--jobs must be at least 1, and --timeout from 0 to a million seconds.")
    if json and junit and Path(json).resolve() == Path(junit).resolve():
        raise ConvchainError("--json and --junit name the same file. Give each its own.")

    plan: list[tuple[str, str, Job]] = []
    cases = find_cases(folder)
    for case in cases:
        name = str(case.folder.relative_to(folder)) if case.folder != folder else folder.resolve().name
        if only in name and record:
            plan.append((name, "record", partial(checking.record, case)))
        elif only in name:
            for route in ["refusal"] if _must_be_refused(case) else routes:
                plan.append((name, route, partial(checking.check, case, route, saving.get(route, {}))))
    if not plan:
        raise ConvchainError(f"No case under {folder} has {only!r} in its path.")

    with ExitStack() as stack:  # a path that cannot be written is refused before the long part
        guarded = [file for case in cases for file in case.files]
        json_file, junit_file = (path and stack.enter_context(staged(Path(path), guarded)) for path in (json, junit))
        report = _results(plan, jobs or processor.usable_cores(), timeout, _preloaded(routes), progress)
        for file, text_of in ((json_file, report.to_json), (junit_file, report.to_junit)):
            if file:
                Path(file).write_text(text_of() + "\n", encoding="utf-8")
    return report


def _routes(to: str | Sequence[str]) -> list[str]:
    words = [word.strip() for text in ([to] if isinstance(to, str) else to) for word in text.split(",")]
    return [checked_choice("to", word, ["reference", *FORMATS]) for word in dict.fromkeys(words or [""])]


def _preloaded(routes: list[str]) -> list[str]:
    """The modules that are imported once for all processes."""
    formats = [FORMATS[route] for route in routes if route in FORMATS]
    emitters = [module for format in formats for module in (format.write.partition(":")[0], *format.preload)]
    return [checking.__name__, *(f"convchain.importers.{name}" for name in IMPORTERS), *emitters]


def _must_be_refused(case: Case) -> bool:
    try:
        return "refuse" in case.info
    except ConvchainError:
        return False  # its own process reports the fault


def _results(
    plan: list[tuple[str, str, Job]], workers: int, timeout: float, preload: list[str], progress: Progress
) -> Report:
    results: dict[int, Result] = {}
    progress("Running cases", 0, len(plan))
    with closing(run_each([job for _, _, job in plan], workers, timeout, preload)) as endings:
        for index, verdict, seconds in endings:
            results[index] = Result(*plan[index][:2], **vars(verdict), seconds=seconds)
            progress("Running cases", len(results), len(plan))
    return Report([results[index] for index in sorted(results)])
