"""Assembles and saves the ONNX model."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, helper

from convchain.artifact import ultralytics
from convchain.artifact.metadata import ONNX_KEY, Metadata
from convchain.emit.onnx import nms, qdq, recurrent  # noqa: F401  (they register emitters)
from convchain.emit.onnx.operators import emit_nodes, lowest_opset
from convchain.emit.onnx.size_check import check_sizes
from convchain.emit.onnx.writer import Writer, element_type, value_info
from convchain.errors import ConvchainError
from convchain.ir import Graph, Node
from convchain.ir.dims import is_static
from convchain.ir.rewrites import decompose
from convchain.version import VERSION

LOWEST_OPSET = 11
DEFAULT_OPSET = 13
_LOADED_BY_EVERY_ONNXRUNTIME = 21

# Protobuf stops at 2 GiB, nodes included. Above this, large tensors go to a file beside the model.
MAX_INLINE_BYTES = (2 << 30) - (64 << 20)
_SMALLEST_EXTERNAL_BYTES = 1024
_PAGE = 4096

type _Chunk = bytes | np.ndarray


def write(graph: Graph, metadata: Metadata, path: Path, opset: int | None = None) -> None:
    """Write `path`, and for a model over 2 GB also `path` + ".data"."""
    chosen = _chosen_opset(graph, opset)
    if any(lowest_opset(node) > chosen for node in graph.nodes):
        graph = decompose(graph, lambda node: lowest_opset(node) > chosen)
    w = Writer(graph, chosen)
    check_sizes(w, graph)
    tensors = emit_nodes(w, list(graph.outputs.values()), w.inputs)
    renamed = _name_results(w, graph, tensors)

    model = _empty_model(w.opset)
    helper.set_model_props(model, {ONNX_KEY: metadata.to_json(), **ultralytics.keys_for(metadata)})
    model.graph.name = path.stem
    model.graph.node.extend(w.nodes)
    model.graph.input.extend(value_info(name, node.type) for name, node in graph.inputs.items())
    model.graph.output.extend(value_info(name, node.type) for name, node in graph.outputs.items())
    model.graph.value_info.extend(
        value_info(name, node.type)
        for node in graph.nodes
        if node.inputs and is_static(node.shape)
        if (name := renamed.get(tensors[node], tensors[node])) not in graph.outputs
    )
    _save(model, w.initializers, path)


def _chosen_opset(graph: Graph, opset: int | None) -> int:
    if opset is None:
        return int(max(filter(math.isfinite, [DEFAULT_OPSET, *map(lowest_opset, graph.nodes)])))
    if not isinstance(opset, int) or opset < LOWEST_OPSET:
        raise ConvchainError(f"--opset must be {LOWEST_OPSET} or more, not {opset!r}.")
    if opset > _LOADED_BY_EVERY_ONNXRUNTIME and opset > (newest := _newest_opset()):
        raise ConvchainError(f"--opset {opset} is too new: the installed onnx and onnxruntime go up to {newest}.")
    return opset


def _newest_opset() -> int:
    from convchain.system.onnx_runtime import onnxruntime

    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    for opset in range(onnx.defs.onnx_opset_version(), _LOADED_BY_EVERY_ONNXRUNTIME, -1):
        probe = _empty_model(opset)
        probe.graph.CopyFrom(helper.make_graph([], "probe", [value], [value]))
        try:
            onnxruntime.InferenceSession(probe.SerializeToString(), providers=["CPUExecutionProvider"])
        except Exception:  # its errors share no narrower base class
            continue
        return opset
    return _LOADED_BY_EVERY_ONNXRUNTIME


def _empty_model(opset: int) -> ModelProto:
    imports = [helper.make_opsetid("", opset)]
    return ModelProto(
        ir_version=helper.find_min_ir_version_for(imports),
        opset_import=imports,
        producer_name="convchain",
        producer_version=VERSION,
    )


def _name_results(w: Writer, graph: Graph, tensors: dict[Node, str]) -> dict[str, str]:
    """Renames the outputs, and each layer's result after its layer. Returns a map from old names to new."""
    renamed: dict[str, str] = {}
    for name, node in graph.outputs.items():
        computed = node.inputs and tensors[node] not in renamed
        renamed[tensors[node] if computed else w.add("Identity", tensors[node])] = name
    results = {node.origin.layer: tensors[node] for node in graph.nodes if node.inputs and node.origin.layer}
    for layer, tensor in results.items():
        if tensor not in renamed:
            renamed[tensor] = w.names.fresh(layer)
    for proto in w.nodes:
        proto.input[:] = [renamed.get(name, name) for name in proto.input]
        proto.output[:] = [renamed.get(name, name) for name in proto.output]
    return renamed


def _save(model: ModelProto, initializers: dict[str, np.ndarray], path: Path) -> None:
    split = sum(array.nbytes for array in initializers.values()) > MAX_INLINE_BYTES
    data_path = path.with_name(f"{path.name}.data")
    graph: list[_Chunk] = [model.graph.SerializeToString()]
    for name, array in initializers.items():
        tensor = TensorProto(name=name, data_type=element_type(array.dtype.name), dims=array.shape)
        if not split or array.nbytes < _SMALLEST_EXTERNAL_BYTES:
            values = _field(TensorProto.RAW_DATA_FIELD_NUMBER, [array])
            graph += _field(GraphProto.INITIALIZER_FIELD_NUMBER, [tensor.SerializeToString(), *values])
            continue
        with data_path.open("ab") as data:
            data.write(bytes(-data.tell() % _PAGE))  # so that runtimes can map each tensor
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {
                "location": data_path.name,
                "offset": data.tell(),
                "length": array.nbytes,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write(np.ascontiguousarray(array).data)
        graph += _field(GraphProto.INITIALIZER_FIELD_NUMBER, [tensor.SerializeToString()])
    model.ClearField("graph")
    with path.open("wb") as file:
        for chunk in [model.SerializeToString(), *_field(ModelProto.GRAPH_FIELD_NUMBER, graph)]:
            file.write(chunk if isinstance(chunk, bytes) else np.ascontiguousarray(chunk).data)


def _field(number: int, chunks: list[_Chunk]) -> list[_Chunk]:
    """The chunks as one length-delimited field. Through protobuf's classes, each weight would be copied four times."""
    header, length = [number << 3 | 2], sum(len(x) if isinstance(x, bytes) else x.nbytes for x in chunks)
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return [bytes([*header, length]), *chunks]
