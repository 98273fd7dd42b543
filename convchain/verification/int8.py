"""The two checks of an int8 ONNX file: its arithmetic, tightly, and its accuracy against fp32.

A value at a tie may round either way, and a few layers later the difference is as large as that of a fault. So each
layer of the reference starts from the file's own integers.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import PRECISIONS
from convchain.errors import ConvchainError
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.ops.quantized import HIGHEST_LEVEL, LOWEST_LEVEL
from convchain.ir.rewrites.precision import peak
from convchain.ir.signature import Arrays, Trace
from convchain.quantization.choice import Choice, choose, decibels
from convchain.quantization.layers import candidates, last_layers, quantized, tensor_names, up_to_last_layers
from convchain.quantization.photos import Photos, read_photos
from convchain.quantization.sensitivity import moments, variances
from convchain.runtime.onnx_engine import Tracing
from convchain.system.progress import Progress
from convchain.verification.checking import verify
from convchain.verification.divergence import closest
from convchain.verification.outputs import fed_at
from convchain.verification.results import Calibration, Mismatch, Verification
from convchain.verification.samples import Rewritten, Sample

_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm")

# From a batch of inputs to tensors of an artifact, among which are the results of the last layers with weights.
type LastLayers = Callable[[Arrays], Trace]


def in_int8(
    graph: Graph, metadata: Metadata, progress: Progress, calibrate: Path | None, min_snr: float, symmetric: bool | None
) -> Rewritten:
    photos = calibration_photos(graph, metadata, calibrate, progress)
    choice = choose(graph, photos.calibrating, min_snr, symmetric, progress)

    def measured(path: Path) -> Calibration:
        return measure(graph, photos, choice, min_snr, progress, _last_layers(graph, path))

    return Rewritten(quantized(graph, choice.quantization), quantization=choice.quantization, measure=measured)


def calibration_photos(graph: Graph, metadata: Metadata, calibrate: Path | None, progress: Progress) -> Photos:
    if calibrate is None:
        raise ConvchainError(
            "--precision int8 needs --calibrate, with a folder of 32 or more photos like those that the model will see."
        )
    if not candidates(graph):
        raise ConvchainError(
            "No layer of this model suits int8, which takes fp32 convolutions and dense layers before the last ones. "
            "Use --precision fp32."
        )
    return read_photos(calibrate, metadata, progress)


def _last_layers(graph: Graph, path: Path) -> LastLayers:
    """Runs the file as its users will, with onnxruntime's integer kernels."""
    tracing, layers = Tracing(path), {node.origin.layer for node in last_layers(graph)}
    return tracing.showing(sorted({*tracing.names(layers, _WITH_WEIGHTS), *graph.outputs}), optimised=True)


def measure(
    graph: Graph, photos: Photos, choice: Choice, min_snr: float, progress: Progress, run: LastLayers
) -> Calibration:
    fp32, spreads, errors = up_to_last_layers(graph), [], []
    for done, inputs in enumerate(photos.held_out):
        progress("Comparing with fp32", done, len(photos.held_out))
        expected, tensors = reference.run(fp32, inputs), run(inputs)
        spreads.append(moments(expected))
        matches = [(closest(want, tensors), want) for want in expected.values()]
        errors.append([np.square(x.value - want, dtype="f8").mean() if x else np.inf for x, want in matches])
    snr = decibels(
        float(np.nan_to_num(np.mean(np.mean(errors, axis=0) / variances(spreads)), nan=np.inf, posinf=np.inf))
    )
    return Calibration(
        int8_layers=len(choice.quantization.layers),
        layers=len(choice.quantization.layers) + len(choice.others),
        others=tuple(dict.fromkeys(node.origin.layer for node in choice.others)),
        share_of_work=choice.share_of_work,
        snr=snr,
        min_snr=min_snr,
        source=photos.source,
        calibrated_on=photos.counts[0],
        held_out=photos.counts[1],
        left_out=photos.left_out,
    )


def check_arithmetic(graph: Graph, metadata: Metadata, path: Path, samples: Sequence[Sample]) -> Verification:
    """Raises Mismatch unless the file computes `graph` with the scales that its metadata records."""
    model, tracing = _as_recorded(graph, metadata, path), Tracing(path)
    rounded = {node: node.op for node in model.nodes if isinstance(node.op, ops.Quantize)}
    shown = [op.name for op in rounded.values()] + list(graph.outputs)
    if missing := sorted(set(shown).difference(tracing.names())):
        raise Mismatch(f"it has no tensor {missing[0]!r}", [], {}, "It was made from other layers, or edited.")
    run, tails, outputs = tracing.showing(shown), [], {}
    for sample in samples:
        theirs = dict(run(sample.inputs))
        values = _checked_levels(model, rounded, sample.inputs, theirs)
        tail, fed = fed_at(model, values)
        tails.append(sample.inputs | fed)
        outputs[id(tails[-1])] = {name: theirs[name] for name in graph.outputs}

    def trace(inputs: Arrays, layers: Collection[str]) -> Trace:
        return tracing.showing(tracing.names(layers))({name: inputs[name] for name in graph.inputs})

    in_fp32 = replace(metadata, precision="fp32")
    try:
        found = verify(tail, in_fp32, lambda inputs: outputs[id(inputs)], [Sample.of(tail, x) for x in tails], trace)
    except Mismatch as mismatch:
        cause = "The int8 layers match, so the fault lies in the fp32 layers that follow them."
        raise Mismatch(mismatch.finding, mismatch.nodes, mismatch.inputs, cause) from None
    checked = (f"the rounding of all {len(rounded)} int8 tensors", *found.checked)
    return replace(found, reference="a model of its int8 arithmetic", checked=checked)


def _as_recorded(graph: Graph, metadata: Metadata, path: Path) -> Graph:
    chosen = metadata.quantization
    try:
        if chosen and set(tensor_names(graph).values()).issuperset(chosen.layers):
            return quantized(graph, chosen)
    except KeyError:  # a tensor without a scale
        pass
    raise other_layers(path)


def other_layers(path: Path) -> ConvchainError:
    return ConvchainError(
        f"{path} has int8 scales for other layers than this model's. Verify it against the source that it was "
        "converted from, or compare their accuracy with `convchain eval`."
    )


def _checked_levels(
    model: Graph, rounded: Mapping[Node, ops.Quantize], inputs: Arrays, theirs: Arrays
) -> dict[Node, np.ndarray]:
    """The file's values of the rounded tensors from which only fp32 follows. Raises Mismatch at the first wrong one."""
    unrounded = {reader: inputs[name] for name, node in model.inputs.items() for reader in model.readers[node]}
    values = {}
    last = set(model.output_nodes)
    for node in reversed(model.nodes):
        if node in last and node not in rounded:
            last.update(node.inputs)

    def observe(node: Node, value: np.ndarray) -> np.ndarray:
        if op := rounded.get(node):
            levels = theirs[op.name]
            steps = unrounded.pop(node) / op.scale
            exact = (steps + op.zero_point).clip(LOWEST_LEVEL, HIGHEST_LEVEL)
            error = np.abs(levels - exact).max() if levels.shape == exact.shape else np.inf
            if error > 0.5 + PRECISIONS["int8"].layer_tolerance * max(peak(steps), HIGHEST_LEVEL):
                finding = f"an int8 tensor is off by {error:.2f} steps, where rounding explains 0.5"
                if levels.shape != exact.shape:
                    finding = f"an int8 tensor is {list(levels.shape)}, not {list(exact.shape)}"
                is_own = isinstance(node.inputs[0].op, ops.QuantizedLinear)
                doubt = "" if is_own else " The fault may lie in the fp32 layers just before it."
                raise Mismatch(finding, [node], inputs, f"The first layer that diverges: {node.origin}.{doubt}")
            value = op.values_of(levels)
            if node in last:
                values[node] = value
        unrounded.update({reader: value for reader in model.readers[node] if reader in rounded})
        return value

    reference.run(Graph(model.inputs, {op.name: node for node, op in rounded.items() if node in last}), inputs, observe)
    return values
