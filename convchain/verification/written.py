"""Verifies a file that convchain has just written, in the way that its precision asks for."""

from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name

from convchain.artifact.formats import format_name
from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import PRECISIONS
from convchain.ir import Graph
from convchain.verification.checking import verify
from convchain.verification.half import check_range, with_true_rounding
from convchain.verification.reading_back import read_back
from convchain.verification.results import Verification
from convchain.verification.samples import Sample


def verify_written(
    graph: Graph, metadata: Metadata, path: Path, samples: Callable[[], list[Sample]], extremes: Sequence[Sample] = ()
) -> Verification:
    """Raises Mismatch, or CannotRunHere. `extremes` are those of the precision's rewrite."""
    precision = PRECISIONS[metadata.precision].in_format(format_name(path))
    if precision.check:
        return resolve_name(precision.check)(graph, metadata, path, [*samples(), *extremes])
    opened, rounding = read_back(path), with_true_rounding(path) if precision.is_reduced else None
    exact, rounded = rounding or opened, rounding.run if rounding else None
    coverage = check_range(graph, metadata, exact.run, exact.trace, extremes)
    is_onnx = format_name(path) == "onnx"
    return coverage.added_to(verify(graph, metadata, opened.run, samples(), exact.trace, rounded, is_onnx=is_onnx))
