"""`convchain inspect`: what a model is made of and what it costs, from shapes alone."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from convchain.artifact.formats import format_of
from convchain.artifact.metadata import Metadata, shape_to_json
from convchain.errors import ConvchainError
from convchain.importers.imported import Note
from convchain.ir import Graph, Node, Origin, Shape, cost, ops
from convchain.ir.dims import substitute, volume
from convchain.ir.layers import graph_layers, results_of
from convchain.loading import load_structure
from convchain.options import Options, StrPath, flag
from convchain.runtime.runner import read_metadata

REPORT_VERSION = 1


@dataclass(frozen=True)
class LayerSummary:
    origin: Origin
    ops: Sequence[str]
    shape: Shape  # of its last tensor
    parameters: int
    macs: int
    output_bytes: int  # of the tensors that it hands on


@dataclass(frozen=True)
class Totals:
    parameters: int
    macs: int
    peak_activation_bytes: int  # if layers run in order, and each result is freed after its last reader


@dataclass(frozen=True)
class Inspection:
    """Where sizes are symbolic, the counts are for `metadata.default_sizes`."""

    metadata: Metadata
    layers: Sequence[LayerSummary] = ()  # none for an artifact that only describes itself
    totals: Totals | None = None
    notes: Sequence[Note] = ()

    def to_json(self) -> str:
        layers = [
            {**vars(layer), "origin": asdict(layer.origin), "shape": shape_to_json(layer.shape)}
            for layer in self.layers
        ]
        record = {
            "format_version": REPORT_VERSION,
            "metadata": json.loads(self.metadata.to_json()),
            "layers": layers,
            "totals": self.totals and asdict(self.totals),
            "notes": [asdict(note) for note in self.notes],
        }
        return json.dumps(record, indent=2)


def inspect(path: StrPath, weights: StrPath | None = None, **options: Any) -> Inspection:
    """Describe a model, which needs no weights for this, or a `.relay`, or a `.so`, which is not loaded.

    The options are those of `convchain.load`.
    """
    path = Path(path)
    given = list(Options.parse(weights=weights, **options).given())
    if (format := format_of(path)) and format.describe:
        if given:
            raise ConvchainError(f"{flag(given[0])} does not apply: {path} is already compiled or lowered.")
        return Inspection(read_metadata(path))
    try:
        model = load_structure(path, weights, **options)
    except ConvchainError:
        # An ONNX file with built-in NMS holds control flow, which cannot be imported. It still describes itself.
        if given or not (metadata := _own_metadata(path)):
            raise
        return Inspection(metadata, notes=[Note(path.name, "it cannot be imported", "only its metadata is shown")])
    layers, peak = _measure(model.graph, model.metadata.default_sizes)
    totals = Totals(sum(layer.parameters for layer in layers), sum(layer.macs for layer in layers), peak)
    return Inspection(model.metadata, layers, totals, model.notes)


def _own_metadata(path: Path) -> Metadata | None:
    try:
        metadata = read_metadata(path)
    except ConvchainError:
        return None
    return metadata if metadata.sources else None


def _measure(graph: Graph, sizes: Mapping[str, int]) -> tuple[list[LayerSummary], int]:
    """The layers in an order in which they can run, and the most bytes of their results that are alive at once."""
    groups = graph_layers(graph)
    handed_on = {node for nodes in groups for node in results_of(nodes, graph)} | set(graph.inputs.values())
    size_of = {node: substitute(volume(node.shape), sizes) * np.dtype(node.dtype).itemsize for node in handed_on}
    reads = [{x for node in nodes for x in node.inputs} - set(nodes) for nodes in groups]
    unread = Counter(x for read in reads for x in read) + Counter(graph.output_nodes)
    layers, counted, alive, peak = [], set[Node](), 0, 0
    for nodes, read in zip(groups, reads, strict=True):
        made = sum(size_of.get(node, 0) for node in nodes)
        alive += made
        peak = max(peak, alive)
        unread.subtract(read)
        alive -= sum(size_of.get(x, 0) for x in read if not unread[x])
        stored = {*nodes, *read} - counted
        counted |= stored
        layers.append(
            LayerSummary(
                origin=nodes[0].origin,
                ops=list(dict.fromkeys(_describe(node) for node in nodes)),
                shape=nodes[-1].shape,
                parameters=sum(map(cost.parameters, stored)),
                macs=sum(substitute(cost.multiply_adds(node), sizes) for node in nodes),
                output_bytes=made,
            )
        )
    return layers, peak


def _describe(node: Node) -> str:
    op, text = node.op, type(node.op).__name__
    if isinstance(op, ops.LeakyRelu) and not op.slope:
        return "Relu"
    if isinstance(op, ops.Convolution | ops.Pool):
        text += " " + "x".join(map(str, op.window.kernel))
        if max(strides := op.window.strides) > 1:
            text += "/" + "x".join(map(str, strides if len(set(strides)) > 1 else strides[:1]))
    return f"{text} g{op.groups}" if isinstance(op, ops.Convolution) and op.groups > 1 else text
