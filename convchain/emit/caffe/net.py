"""Names the layers and their blobs, and wires them as a person would."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from convchain.emit.caffe.arithmetic import uniform_value
from convchain.emit.caffe.layer import Fields, StockLayer, unless_default
from convchain.emit.names import Names
from convchain.ir import Graph, Node, ops
from convchain.ir.dims import static, static_volume

_WORK_IN_PLACE = ("ReLU", "PReLU", "ELU", "Sigmoid", "TanH", "Scale", "Bias", "Power")


@dataclass(frozen=True)
class LayerParameter:
    name: str
    type: str
    bottoms: Sequence[str]
    tops: Sequence[str]
    param: Fields = field(default_factory=dict)
    blobs: Sequence[np.ndarray] = ()


class Net:
    """`layers` are those of a lowered graph. Caffe's outputs are the blobs that no layer reads."""

    def __init__(self, graph: Graph) -> None:
        self.layers: list[LayerParameter] = []
        self._graph = graph
        self._layer_names = Names()
        self._blob_names = Names([*graph.inputs, *graph.outputs])
        self._named_origins: set[str] = set()
        self._slices = _slices_by_layer(graph)
        self._tops = {node: name for name, node in graph.inputs.items()}
        self._name_outputs()

        for node in graph.nodes:
            self._add(node)
        for name, node in graph.outputs.items():
            if self._tops[node] != name:
                self.layers.append(LayerParameter(self._layer_names.fresh(name), "Split", [self._tops[node]], [name]))

    def _name_outputs(self) -> None:
        """An output that is read, or has two names, gets a Split for each. The others are written under their names."""
        name_counts = Counter(self._graph.outputs.values())
        for name, node in self._graph.outputs.items():
            if not self._graph.readers[node] and name_counts[node] == 1 and node not in self._tops:
                self._tops[node] = name
                while self._is_in_place(node):
                    node = node.inputs[0]
                    self._tops[node] = name

    def _is_in_place(self, node: Node) -> bool:
        """Never on an input, a constant or a reshape, whose memory other blobs or runs rely on."""
        match node:
            case Node(StockLayer(type), [Node(StockLayer()) as x]):
                return type in _WORK_IN_PLACE and self._graph.uses(x) == 1
        return False

    def _add(self, node: Node) -> None:
        match node:
            case Node(ops.Input()):
                name = self._layer_names.fresh(self._tops[node])
                self.layers.append(LayerParameter(name, "Input", [], [self._tops[node]], {"shape": _shape(node.shape)}))
                self._silence(name, [] if self._graph.uses(node) else [self._tops[node]])
            case Node(ops.Constant(value)):
                if (fill := uniform_value(node)) is None:
                    self._wire(node, "Parameter", {"shape": _shape(node.shape)}, [value])
                else:
                    filler = {"type": "constant", "value": fill}
                    self._wire(node, "DummyData", {"shape": _shape(node.shape), "data_filler": filler})
            case Node(ops.Reshape(shape), [x]):
                keeps_batch = bool(shape) and shape[:1] == x.shape[:1]
                if keeps_batch and len(shape) == 2 <= x.rank:
                    self._wire(node, "Flatten", {})
                else:
                    self._wire(node, "Reshape", {"shape": _shape((0, *shape[1:]) if keeps_batch else shape)})
            case Node(ops.Slice(axis), [x]) if node in self._slices:
                self._cut(x, axis, self._slices[node])
            case Node(StockLayer(type, _, param, blobs)):
                self._wire(node, type, param, blobs)

    def _wire(self, node: Node, type: str, param: Fields, blobs: Sequence[np.ndarray] = ()) -> None:
        name, bottoms = self._name(node, type), [self._tops[x] for x in node.inputs]
        if node not in self._tops:
            self._tops[node] = bottoms[0] if self._is_in_place(node) else self._blob_names.fresh(name)
        self.layers.append(LayerParameter(name, type, bottoms, [self._tops[node]], param, blobs))

    def _cut(self, x: Node, axis: int, parts: list[Node]) -> None:
        name = self._name(parts[0], "Slice")
        tops: dict[int, str] = {}  # by where they start
        unused, end = [], 0
        for part in [*parts, None]:
            start, next_end = _bounds(part) if part else (static_volume([x.shape[axis]]), 0)
            if end < start:
                tops[end] = self._blob_names.fresh(f"{name}_unused")
                unused.append(tops[end])
            if part:
                tops[start] = self._tops[part] = self._tops.get(part) or self._blob_names.fresh(name)
            end = next_end
        param = {"axis": unless_default(1, axis), "slice_point": list(tops)[1:]}
        self.layers.append(LayerParameter(name, "Slice", [self._tops[x]], list(tops.values()), param))
        self._silence(name, unused)

    def _silence(self, after: str, blobs: list[str]) -> None:
        if blobs:
            self.layers.append(LayerParameter(self._layer_names.fresh(f"{after}_silence"), "Silence", blobs, []))

    def _name(self, node: Node, type: str) -> str:
        """The first layer made from a source layer takes its name. Later ones append their type."""
        if not node.inputs:
            reader = next(iter(self._graph.readers[node]), node)
            return self._layer_names.fresh(f"{reader.origin.layer}_constant".removeprefix("_"))
        origin = node.origin.layer
        name = f"{origin}_{type.lower()}" if origin in self._named_origins else origin
        self._named_origins.add(origin)
        return self._layer_names.fresh(name if origin else type.lower())


def _slices_by_layer(graph: Graph) -> dict[Node, list[Node]]:
    """Slices of one blob that do not overlap share a layer. Each such group is filed under its earliest node."""
    siblings: dict[tuple[Node, int], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, ops.Slice):
            siblings[node.inputs[0], node.op.axis].append(node)
    groups: list[list[Node]] = []
    for nodes in siblings.values():
        end = None
        for node in sorted(nodes, key=_bounds):
            if end is None or _bounds(node)[0] < end:
                groups.append([])
            groups[-1].append(node)
            end = _bounds(node)[1]
    places = {node: place for place, node in enumerate(graph.nodes)}
    return {min(group, key=places.__getitem__): group for group in groups}


def _bounds(part: Node) -> tuple[int, ...]:
    assert isinstance(part.op, ops.Slice)
    return static([part.op.start, part.op.start + part.op.length])


def _shape(dims: Sequence) -> Fields:
    return {"dim": list(dims)}
