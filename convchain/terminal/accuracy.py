"""What `eval` prints. Measures are shown in percent, and their differences in points."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from convchain.terminal.display import is_quiet, show, show_error, show_note, show_table, tell

if TYPE_CHECKING:
    from convchain.tools.evaluation import Evaluation


def show_evaluation(evaluation: Evaluation, output: Path | None, as_json: bool) -> None:
    for note in evaluation.notes:
        show_note(str(note))
    if unlabelled := evaluation.unlabelled:
        show_note(
            f"No label file was found for {len(unlabelled):,} of the {evaluation.photos:,} photos, such as "
            f"{unlabelled[0]}. Such photos count as showing nothing."
        )
    if as_json:
        print(evaluation.to_json())
    else:
        _show_tables(evaluation)
        if output:
            tell(f"Wrote {output}.")
    for reason in evaluation.damaged.values():
        show_error(f"{reason} It is left out.")
    for regression in evaluation.regressions:
        show_error(regression)


def _show_tables(evaluation: Evaluation) -> None:
    """The summary comes last, where a long list of classes does not push it off the screen."""
    first = evaluation.results[0]
    if not is_quiet():
        _show_classes(evaluation)
        show("")
    columns = [_column([getattr(result, measure) for result in evaluation.results]) for measure in first.MEASURES]
    rows = zip([result.artifact for result in evaluation.results], *columns, strict=True)
    show_table(["model", *first.MEASURES.values()], rows)
    facts = [f"Photos: {evaluation.photos - len(evaluation.damaged):,}.", "Measures are in percent."]
    if conf := getattr(first, "conf", None):
        facts.insert(1, f"Objects: {sum(getattr(item, first.COUNT) for item in first.classes):,}.")
        facts.append(f"Precision and recall count scores above {conf:g}.")
    tell(" ".join(facts))


def _show_classes(evaluation: Evaluation) -> None:
    results, first = evaluation.results, evaluation.results[0]
    measure, title = first.BY_CLASS
    by_model = [{item.class_id: item for item in result.classes} for result in results]
    classes: dict[int, Any] = {class_id: item for scores in by_model[::-1] for class_id, item in scores.items()}
    rows = [
        (item.name, f"{getattr(item, first.COUNT):,}", *_column([getattr(s.get(key), measure, None) for s in by_model]))
        for key, item in sorted(classes.items())
    ]
    show(f"{title} by class", "bold")
    show_table(["class", first.COUNT, *(result.artifact for result in results)], rows)


def _column(values: list[float | None]) -> list[str]:
    """Each with its difference from the first."""
    first, *others = values
    cells = ["" if first is None else f"{100 * first:.2f}"]
    for value in others:
        change = "" if first is None or value is None else f" ({100 * (value - first):+z.2f})"
        cells.append("" if value is None else f"{100 * value:.2f}{change}")
    return cells
