"""Runs every check that applies to an artifact, and says which did not."""

from collections.abc import Iterator, Sequence

from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import PRECISIONS
from convchain.errors import some_of
from convchain.ir import Graph, Node, ops
from convchain.ir.dims import shape_text
from convchain.ir.signature import Arrays, Trace
from convchain.verification.heads import Tracer, check_head
from convchain.verification.layers import LayerCheck
from convchain.verification.outputs import Run, judge
from convchain.verification.results import Coverage, Verification
from convchain.verification.samples import Sample, is_informative, seeded_samples
from convchain.verification.ties import judge_following, rounds


def verify(
    graph: Graph,
    metadata: Metadata,
    run: Run,
    samples: Sequence[Sample] = (),
    trace: Tracer | None = None,
    rounded: Run | None = None,
    by_layer: bool = True,
    is_onnx: bool = False,
) -> Verification:
    """Raises Mismatch if `run` disagrees with `graph` on the samples, which by default are seeded.

    `trace` is for an artifact that convchain wrote, whose layers must then match too where its head hides them.
    `rounded` runs an fp16 artifact with true rounding, if `run` does not. `trace` then shows that run.
    `by_layer` is off where the caller has judged a module's integer layers itself.
    An ONNX file that rounds is judged by its trace alone. Any other artifact must itself give what its trace does.
    """
    precision = PRECISIONS[metadata.precision]
    samples, tolerance = samples or seeded_samples(graph, metadata), precision.tolerance
    coverage, results = Coverage(), []
    for sample in samples:
        moved: tuple[str, ...] = ()  # by rounding, in either run
        for each in filter(None, (run, rounded)):
            outputs = each(sample.inputs)
            if rounds(graph) and not precision.is_reduced and (tensors := trace and trace(sample.inputs, ())):
                outputs = as_traced(outputs, tensors) if is_onnx else outputs
                result = judge_following(graph, metadata, outputs, sample, tolerance, tensors, named=True)
            else:
                result = judge(graph, metadata, outputs, sample, tolerance)
            moved = result.unchecked or moved
        coverage.unchecked += moved
        check_head(graph, metadata, sample, outputs, trace, coverage)
        results.append((sample, result))
    if precision.integer_products and by_layer:
        inputs, check = samples[0].mild_inputs or samples[0].inputs, LayerCheck(graph, precision.layer_tolerance)
        check.run(inputs, trace and trace(inputs, ()))
        coverage = Coverage(coverage.checked + check.coverage.checked, coverage.unchecked + check.coverage.unchecked)
    done = [(sample, result) for sample, result in results if not result.not_run]
    if not done:
        return coverage.added_to(results[0][1])

    coverage.unchecked += [
        f"inputs of {shapes(sample, metadata)}: {no.not_run}" for sample, no in results if no.not_run
    ]
    coverage.unchecked += _fixed_extents(graph, samples)
    coverage.unchecked += _blind_spots(graph, metadata, [sample for sample, _ in done])
    errors = {name: max(result.errors[name] for _, result in done) for name in graph.outputs}
    return coverage.added_to(Verification(errors, tolerance, sum(result.ties for _, result in done)))


def as_traced(outputs: Arrays, trace: Trace) -> Arrays:
    """To trace a file, onnxruntime runs it with other kernels, which can round a tie the other way."""
    types = {name: (y.shape, y.dtype) for name, y in outputs.items()}
    return outputs | {name: x for name, x in trace if types.get(name) == (x.shape, x.dtype)}


def shapes(sample: Sample, metadata: Metadata) -> str:
    """Of the model's own inputs. A graph that was cut has more."""
    return " and ".join(shape_text(x.shape) for name, x in sample.inputs.items() if name in metadata.inputs)


def _fixed_extents(graph: Graph, samples: Sequence[Sample]) -> Iterator[str]:
    """A size that was baked in shows only at another."""
    tried = {
        str(dim): {sample.inputs[name].shape[axis] for sample in samples}
        for name, node in graph.inputs.items()
        for axis, dim in enumerate(node.shape)
        if str(dim) in graph.symbols  # a graph that was cut also has inputs whose sizes follow from these
    }
    if fixed := [f"{symbol} {min(extents)}" for symbol, extents in tried.items() if len(extents) == 1]:
        yield f"other sizes than {', '.join(fixed)}"


def _blind_spots(graph: Graph, metadata: Metadata, samples: Sequence[Sample]) -> Iterator[str]:
    """The parts of the network in which none of the samples could show a fault."""

    def is_zero(node: Node) -> bool:
        return all(sample.peaks.get(node) == 0 for sample in samples)

    for name, node in graph.inputs.items():
        if graph.readers[node] and is_zero(node):
            yield f"input {name!r}, which held only zeros"
    weighted = [node for node in graph.nodes if isinstance(node.op, ops.Linear)]
    fed = {node.origin.layer for node in weighted if not is_zero(node.inputs[0])}
    if idle := list(dict.fromkeys(node.origin.layer for node in weighted if node.origin.layer not in fed)):
        yield f"the weights of {some_of(idle)}, which only zeros reached"
    for name in graph.outputs:
        if not any(is_informative({name: sample.expected[name]}, metadata) for sample in samples):
            yield f"output {name!r}, which held nothing to compare"
