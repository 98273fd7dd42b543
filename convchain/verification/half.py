"""Which layers fp16 can hold, and the checks that it does.

On a CPU, onnxruntime computes an fp16 file in float32, which hides rounding and overflow.
"""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.artifact.precisions import PRECISIONS
from convchain.errors import ConvchainError
from convchain.ir import Graph
from convchain.ir.rewrites.precision import LARGEST_HALF, half_precision, out_of_range
from convchain.ir.signature import Arrays, Trace
from convchain.system.progress import Progress
from convchain.verification.heads import Tracer
from convchain.verification.outputs import Run, judge
from convchain.verification.results import Coverage, Mismatch
from convchain.verification.samples import Rewritten, Sample, extreme_samples

_FATAL_ONLY = 4  # errors come back as exceptions


def in_half_precision(graph: Graph, metadata: Metadata, progress: Progress) -> Rewritten:
    progress("Measuring the layers' ranges", 0, 0)
    extremes = extreme_samples(graph, metadata)
    kept_in_fp32 = out_of_range(graph, [sample.peaks for sample in extremes])
    return Rewritten(half_precision(graph, kept_in_fp32), kept_in_fp32, extremes)


def check_range(graph: Graph, metadata: Metadata, run: Run, trace: Tracer, samples: Sequence[Sample]) -> Coverage:
    """Raises Mismatch if on one of the samples a float16 tensor overflows, and that changes the outputs."""
    for sample in samples:
        node, tensors = sample.first_beyond(graph, LARGEST_HALF), trace(sample.inputs, ())
        infinite = [name for name, x in tensors or () if x.dtype == np.float16 and np.isinf(x).any()]
        if not (node if tensors is None else infinite):
            continue
        try:
            judge(graph, metadata, run(sample.inputs), sample, PRECISIONS["fp16"].tolerance)
        except Mismatch as mismatch:
            place = f"{node.origin} reaches {sample.peaks[node]:.3g}" if node else f"{infinite[0]!r} is infinite"
            cause = f"It overflows fp16, which ends at {LARGEST_HALF:,.0f}: on {_range([sample])}, {place}."
            raise Mismatch(mismatch.finding, mismatch.nodes, sample.inputs, cause) from None
    return Coverage([f"that fp16 does not overflow on {_range(samples)}"] if samples else [])


def _range(samples: Sequence[Sample]) -> str:
    ends = [float(end) for sample in samples for x in sample.inputs.values() for end in (x.min(), x.max())]
    return f"inputs from {min(ends):.5g} to {max(ends):.5g}"


def with_true_rounding(path: Path) -> RoundingSession | None:
    """None, unless `path` is an ONNX file that computes in float16."""
    if path.suffix.lower() != ".onnx":
        return None
    import onnx

    model = onnx.load(path, load_external_data=False)
    return RoundingSession(path, model) if onnx.TensorProto.FLOAT16 in _element_types(model.graph) else None


class RoundingSession:
    """Runs an ONNX file so that each tensor is stored in its declared type, as on a GPU."""

    def __init__(self, path: Path, model: Any) -> None:
        from onnx.helper import tensor_dtype_to_np_dtype

        self._path, self._model = path, model
        self._dtypes = {x.name: tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input}
        self._outputs = [value.name for value in model.graph.output]
        self._tensors = [name for node in model.graph.node for name in node.output if name]
        nodes = [each for node in model.graph.node for each in _with_stored_results(node)]
        del model.graph.node[:]
        model.graph.node.extend(nodes)

    def run(self, inputs: Arrays) -> Arrays:
        return dict(self._computed(inputs, self._outputs))

    def trace(self, inputs: Arrays, layers: Collection[str] = ()) -> Trace:
        names = [name for name in self._tensors if not layers or name in layers or name.rpartition("/")[0] in layers]
        return self._computed(inputs, names) if names else []

    def _computed(self, inputs: Arrays, names: list[str]) -> Trace:
        import onnx

        from convchain.system.onnx_runtime import onnxruntime

        del self._model.graph.output[:]
        self._model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        options, folder = onnxruntime.SessionOptions(), str(self._path.resolve().parent)
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            session = onnxruntime.InferenceSession(self._model.SerializeToString(), options, ["CPUExecutionProvider"])
            values = session.run(names, {name: np.asarray(x, self._dtypes[name], "C") for name, x in inputs.items()})
        except Exception as error:  # its errors share no narrower base class
            raise ConvchainError(f"onnxruntime cannot run {self._path} with fp16 rounding: {error}") from error
        return [(name, value) for name, value in zip(names, values, strict=True) if isinstance(value, np.ndarray)]


def _element_types(graph: Any) -> set[int]:
    casts = (attribute.i for node in graph.node if node.op_type == "Cast" for attribute in node.attribute)
    return {*casts, *(x.data_type for x in graph.initializer), *(x.type.tensor_type.elem_type for x in graph.input)}


def _with_stored_results(node: Any) -> Iterator[Any]:
    """A copy of the node, and two Identity nodes after each result.

    onnxruntime widens a lone float16 node to float32, but runs a pair as they are, and so has to round for them.
    """
    from onnx import NodeProto, helper

    copy = NodeProto()
    copy.CopyFrom(node)
    yield copy
    if node.op_type != "Constant" and "Sequence" not in node.op_type:  # Identity takes sequences only from opset 14
        for index, name in enumerate(node.output):
            if name:
                copy.output[index] = f"{name} unrounded"
                yield helper.make_node("Identity", [f"{name} unrounded"], [f"{name} rounded"])
                yield helper.make_node("Identity", [f"{name} rounded"], [name])
