"""The two checks of a CPU module in int8: its arithmetic, layer by layer, and its accuracy against fp32."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import INT8_MODULE_RMS, PRECISIONS
from convchain.artifact.quantization import Quantization
from convchain.emit.tvm import cpu, parsed_target, targets
from convchain.emit.tvm.cpu.dot_products import of_bytes
from convchain.errors import CannotRunHere
from convchain.ir import Graph, ops, reference
from convchain.ir.layers import backbone, layer_results
from convchain.ir.signature import Arrays, Trace
from convchain.quantization.layers import last_layers, up_to_last_layers
from convchain.quantization.module_choice import choose
from convchain.quantization.winograd import with_int8_winograd
from convchain.runtime.runner import Runner
from convchain.system.progress import Progress
from convchain.verification.checking import verify
from convchain.verification.heads import fed_at
from convchain.verification.int8 import LastLayers, calibration_photos, measure, other_layers
from convchain.verification.layers import LayerCheck
from convchain.verification.results import Calibration, Verification
from convchain.verification.samples import Rewritten, Sample


def in_int8(
    graph: Graph, metadata: Metadata, progress: Progress, calibrate: Path | None, min_snr: float, target: targets.Option
) -> Rewritten:
    """The graph stays as it is, and the kernels follow the metadata."""
    machine = cpu.integer_machine_of(parsed_target(target, metadata.precision))
    photos = calibration_photos(graph, metadata, calibrate, progress)
    choice = choose(graph, photos.calibrating, min_snr, machine, metadata.default_sizes, progress)

    def measured(path: Path) -> Calibration:
        shown = _last_layers(graph, path, photos.held_out[0])
        found = measure(graph, photos, choice, min_snr, progress, shown or _modelled(graph, choice.quantization))
        return replace(found, is_modelled=not shown)

    # Rounding may drop the few weak detections that noise gives, and an NMS would then have nothing to show.
    with_objects = [Sample.of(graph, photos.held_out[0])] if metadata.layout.has_nms else []
    return Rewritten(graph, extremes=with_objects, quantization=choice.quantization, measure=measured)


def _last_layers(graph: Graph, path: Path, inputs: Arrays) -> LastLayers | None:
    """None if the module cannot run here, or has fused one of them away."""
    lasts, results = last_layers(graph), layer_results(graph)
    names = {node.origin.layer for node in lasts}
    if not set(results).issuperset(lasts):
        return None
    try:
        runner = Runner(path)
    except CannotRunHere:
        return None

    def run(inputs: Arrays) -> Trace:
        return runner.trace(inputs, names) or []

    wanted = [node.origin.layer for node in results if node.origin.layer in names]
    return run if sorted(name for name, _ in run(inputs)) == sorted(wanted) else None


def _modelled(graph: Graph, chosen: Quantization) -> LastLayers:
    model = up_to_last_layers(_model(graph, chosen))
    return lambda inputs: list(reference.run(model, inputs).items())


def _model(graph: Graph, chosen: Quantization) -> Graph:
    return with_int8_winograd(graph, chosen.patches, of_bytes(chosen.dot_product)) if chosen.patches else graph


def check_arithmetic(graph: Graph, metadata: Metadata, path: Path, samples: Sequence[Sample]) -> Verification:
    """Raises Mismatch unless the module computes `graph` with the int8 layers that its metadata records."""
    chosen, names = metadata.quantization, {x.origin.layer for x in graph.nodes if isinstance(x.op, ops.Linear)}
    if not (chosen and names.issuperset(chosen.patches)):
        raise other_layers(path)
    model, runner = _model(graph, chosen), Runner(path)
    check = LayerCheck(model, PRECISIONS["int16"].tolerance, INT8_MODULE_RMS)
    # Rounding adds up from layer to layer, so the outputs are judged from the last results that the module shows.
    tails = []
    for sample in samples:
        if sample.mild_inputs:
            check.run(sample.mild_inputs, runner.trace(sample.mild_inputs))
        tail, fed = fed_at(model, check.run(sample.inputs, runner.trace(sample.inputs)))
        tails.append(sample.inputs | fed)

    def own(inputs: Arrays) -> Arrays:
        return {name: inputs[name] for name in graph.inputs}

    def trace(inputs: Arrays, layers: Collection[str]) -> Trace | None:
        return runner.trace(own(inputs), layers)

    rest = replace(metadata, precision="int16" if backbone(tail) else "fp32")
    tail_samples = [Sample.of(tail, x) for x in tails]
    found = verify(tail, rest, lambda inputs: runner.run(own(inputs)), tail_samples, trace, by_layer=False)
    return replace(check.coverage.added_to(found), reference="a model of its int8 arithmetic")
