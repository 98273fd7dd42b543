"""Plans a run, and gathers its results."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from convchain.artifact.formats import FORMATS, check_format_options
from convchain.artifact.precisions import PRECISIONS, check_is_held, parsed_precision_options, precision_options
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
    precision: str = "fp32",
    progress: Progress = silent,
    **options: Any,
) -> Report:
    """Check each case under `folder` whose path holds `only` on each route, or with `record` write its baseline.

    `options` are those of the formats and the precision, such as `target` or `calibrate`. Each check has a process of
    its own, so a calling script needs `if __name__ == "__main__":`.
    """
    holders = PRECISIONS[checked_choice("precision", precision, PRECISIONS)].formats
    if record and (to is not None or precision != "fp32"):
        unused = "--precision" if to is None else "--to"
        raise ConvchainError(
            f"{unused} does not apply with --record, which writes the reference's results. Leave it out."
        )
    usual = ("reference", holders[0]) if holders else DEFAULT_ROUTES
    folder, routes = Path(folder), _routes(usual if to is None else to)
    saving = _saving([] if record else routes, precision, options)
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


def _saving(routes: list[str], precision: str, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The keywords of `Model.save` for each format among the routes. Refuses what one of them cannot take."""
    own = {name: value for name, value in options.items() if name in precision_options()}
    check_format_options({name: x for name, x in options.items() if name not in own}, routes, "when checking with")
    formats = [route for route in routes if route in FORMATS]
    if not formats and (precision != "fp32" or own):
        raise ConvchainError("A precision and its options apply only when checking a format. Name one with --to.")
    for to in formats:
        check_is_held(precision, to)
        parsed_precision_options(own, precision, to)
    return {
        to: {"precision": precision} | own | {key: options.get(key) for key in FORMATS[to].options} for to in formats
    }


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
