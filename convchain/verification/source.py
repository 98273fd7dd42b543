"""Holds the import of an ONNX file against onnxruntime.

The reference and the artifact share the import, so only the source itself can show a fault in that.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import PRECISIONS
from convchain.errors import ConvchainError
from convchain.ir import Graph
from convchain.ir.rewrites import simplify
from convchain.ir.signature import Arrays, Trace, checked_inputs
from convchain.options import Options
from convchain.runtime.runner import Runner
from convchain.verification.checking import as_traced, shapes
from convchain.verification.outputs import judge
from convchain.verification.results import Coverage
from convchain.verification.samples import Sample, seeded_samples
from convchain.verification.ties import judge_following

_ROUNDING = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Round")
_BYTE_PRODUCTS = ("QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger")


def check_import(source: Path, graph: Graph, metadata: Metadata, samples: Sequence[Sample]) -> Coverage:
    """For a well-formed source. Raises Mismatch if onnxruntime computes something else from it."""
    try:
        runner, trace = Runner(source), _exact_trace(source)
    except ConvchainError as error:
        return Coverage(unchecked=[f"the import, since {_reason(error)}"])
    obstacles, tolerance = {}, PRECISIONS["fp32"].tolerance
    for sample in samples:
        try:
            outputs = _outputs(runner, sample.inputs, list(graph.outputs), "outputs" in metadata.options)
            tensors = trace(sample.inputs) if trace else []
        except ConvchainError as error:
            obstacle = _reason(error) if _takes(runner, sample.inputs) else f"{source.name} declares other inputs"
        else:
            judged = partial(judge_following, trace=tensors, named=False) if tensors else judge
            obstacle = judged(graph, metadata, as_traced(outputs, tensors), sample, tolerance).not_run or ""
        obstacles[shapes(sample, metadata)] = obstacle
    checked = [f"the import against onnxruntime, at {size}" for size, why in obstacles.items() if not why]
    return Coverage(checked, [f"the import at {size}, since {why}" for size, why in obstacles.items() if why])


def check_import_as_declared(source: Path, graph: Graph, metadata: Metadata, samples: Sequence[Sample]) -> Coverage:
    """For a source that was cut, resized or repaired: reads it again at the shapes that it declares."""
    from convchain.importers import onnx

    options = Options.parse(**metadata.options)
    is_resized = bool(options.size or options.batch or options.input_shapes)
    needed_repairs = Coverage(unchecked=["the import, since onnxruntime is no judge of a file that needed repairs"])
    if not (is_resized or options.outputs):
        return needed_repairs
    try:
        imported = onnx.read(source, Options(outputs=options.outputs))
    except ConvchainError as error:
        return Coverage(unchecked=[f"the import, since at its declared shapes {_reason(error)}"])
    if not imported.well_formed:
        return needed_repairs
    coverage = check_import(source, graph, metadata, samples)
    if not coverage.checked and is_resized:
        graph, metadata = simplify(imported.graph), replace(metadata, default_sizes=imported.metadata.default_sizes)
        coverage.checked += check_import(source, graph, metadata, seeded_samples(graph, metadata)[:1]).checked
    return coverage


def _exact_trace(source: Path) -> Callable[[Arrays], Trace] | None:
    """For a file that is quantised, or that rounds."""
    from convchain.runtime.onnx_engine import Tracing

    tracing = Tracing(source)
    if not tracing.names(operators=_ROUNDING + _BYTE_PRODUCTS):
        return None
    try:
        return tracing.showing(tracing.names(), exact_integers=True)
    except ConvchainError:  # the exact kernels take no signed inputs, but on those the usual ones do not overflow
        return tracing.showing(tracing.names())


def _outputs(runner: Runner, inputs: Arrays, names: list[str], is_cut: bool) -> Arrays:
    if not is_cut:
        return dict(zip(names, runner.run(inputs).values(), strict=True))
    tensors = dict(runner.trace(inputs, names) or ())
    if lacking := [name for name in names if name not in tensors]:
        raise ConvchainError(f"onnxruntime shows no tensor {lacking[0]!r}")
    return tensors


def _takes(runner: Runner, inputs: Arrays) -> bool:
    try:
        checked_inputs(inputs, runner.inputs, runner.metadata.size_rules)
    except ConvchainError:
        return False
    return True


def _reason(error: ConvchainError) -> str:
    return str(error).partition("\n")[0].rstrip(". ")
