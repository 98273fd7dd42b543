"""Turns a graph into steps that read and write views. All targets with kernels of our own share this.

Maps lie channels-last. Reshapes, transposes and slices cost nothing, since they only change strides, and
neither does a concatenation, since its parts are written in place. A copy is made where that cannot be done.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from convchain.emit.tvm.planning.fusion import Group, fuse
from convchain.emit.tvm.planning.views import VIEW_OPS, View
from convchain.ir import Dim, Graph, Node, ops
from convchain.ir.dims import shape_text
from convchain.ir.graph import Op
from convchain.ir.layers import layer_results

WINDOW_OPS = (ops.Conv, ops.Pool)
# A window op reads up to this many channels wherever they lie, as the first layer reads a photo's planes.
FEW_CHANNELS = 4

# How many elements to set aside for each pixel of a map with so many channels.
Pitch = Callable[[int], int]


@dataclass(frozen=True)
class Step:
    """One kernel's work."""

    group: Group
    main_inputs: Sequence[View]
    operands: Sequence[View]  # those of the group, stretched to the shape of `out`
    out: View

    @property
    def op(self) -> Op | None:
        return self.group.main.op if self.group.main else None

    @property
    def label(self) -> str:
        node = self.group.main or self.group.root
        name = type(node.op).__name__ if self.op or self.group.elementwise else "Copy"
        return f"{node.origin.layer} {name} {shape_text(self.out.shape)}".lstrip()

    @property
    def results(self) -> list[View]:
        """The views that are walked along with the output."""
        return [self.out, *self.operands]


@dataclass(frozen=True)
class Plan:
    inputs: Mapping[str, View]
    outputs: Mapping[str, View]
    steps: Sequence[Step]
    # By the number of steps that are done: the layers' results that have just become whole.
    layer_results: Mapping[int, Sequence[tuple[str, View]]]


def plan(graph: Graph, pitch: Pitch) -> Plan:
    return _Planner(graph, pitch).plan()


class _Planner:
    def __init__(self, graph: Graph, pitch: Pitch) -> None:
        self.graph, self.pitch, self.groups = graph, pitch, fuse(graph)
        self.nodes = [node for node in graph.nodes if node in self.groups or isinstance(node.op, _LEAVES + _ARRANGERS)]
        self.natural: dict[Node, View] = {}  # where each node would lie if no reader had a wish
        self.wanted: dict[Node, View] = {}
        self.views: dict[Node, View] = {}
        self.steps: list[Step] = []

    def plan(self) -> Plan:
        for node in self.nodes:
            self.natural[node] = self._natural_view(node)

        outputs = {name: View.dense(node.shape, node.dtype) for name, node in self.graph.outputs.items()}
        for name, node in self.graph.outputs.items():
            self._wish(node, outputs[name])
        for node in reversed(self.nodes):
            for x, view in self._places_of_inputs(node):
                self._wish(x, view)

        results = set(layer_results(self.graph))
        whole: dict[int, list[tuple[str, View]]] = {}
        for node in self.nodes:
            self.views[node] = self._realise(node)
            # A layer's result in float16 may reach memory only as the float32 that a head reads.
            is_widened = node.op == ops.Cast("float32") and node.inputs[0] not in self.views
            shown = node.inputs[0] if is_widened and node not in results else node
            if shown in results and not self._is_constant(node):
                whole.setdefault(len(self.steps), []).append((shown.origin.layer, self.views[node]))
        for name, node in self.graph.outputs.items():
            self._copy(node, outputs[name])
        inputs = {name: self.natural[node] for name, node in self.graph.inputs.items()}
        return Plan(inputs, outputs, self.steps, whole)

    def _natural_view(self, node: Node) -> View:
        if isinstance(node.op, ops.Constant):
            return View.of(node.op.value)
        if isinstance(node.op, VIEW_OPS):
            return self.natural[node.inputs[0]].through(node) or self._copied_reshape(node)
        group = self.groups.get(node)
        if group and group.main and isinstance(group.main.op, WINDOW_OPS):
            return self._dense(node, inner=1)
        if group and group.main and isinstance(group.main.op, ops.MatMul):
            return self._dense(node, inner=None)
        sources = group.main_inputs[:1] or group.operands if group else node.inputs
        votes = Counter(
            inner
            for x in sources
            if x.rank == node.rank and not self._is_constant(x) and (inner := self.natural[x].inner) is not None
        )
        return self._dense(node, max(votes, key=lambda axis: (votes[axis], axis == 1), default=None))

    def _copied_reshape(self, node: Node) -> View:
        """Channels-last if that keeps the source's closest elements together."""
        inner = self.natural[node.inputs[0]].inner
        if node.rank > 2 and inner is not None and isinstance(channels := node.shape[1], int):
            view = self._dense(node, inner=1)
            source = view.back_through(node)
            if source and isinstance(stride := source.strides[inner], int) and stride < channels:
                return view
        return self._dense(node, inner=None)

    def _dense(self, node: Node, inner: int | None) -> View:
        channels = node.shape[1] if inner == 1 and node.rank > 2 else None
        return View.dense(node.shape, node.dtype, inner, self.pitch(channels) if isinstance(channels, int) else None)

    def _is_constant(self, node: Node) -> bool:
        return self.natural[node].buffer.value is not None

    def _wish(self, node: Node, view: View) -> None:
        """The first wish for a node wins, unless that layout would slow its kernel or its other readers."""
        main = self.groups[node].main if node in self.groups else None
        any_layout = self.graph.uses(node) == 1 and not (main and isinstance(main.op, WINDOW_OPS))
        if not isinstance(node.op, _LEAVES) and (any_layout or self.natural[node].inner in (None, view.inner)):
            self.wanted.setdefault(node, view)

    def _place(self, node: Node) -> View:
        """Where to write a node that needs memory of its own."""
        return self.wanted.get(node) or self.natural[node]

    def _places_of_inputs(self, node: Node) -> list[tuple[Node, View]]:
        if isinstance(node.op, ops.Concat):
            whole, axis, parts = self._place(node), node.op.axis, []
            start: Dim = 0
            for x in node.inputs:
                parts.append((x, replace(whole.sliced(axis, start, x.shape[axis]), shape=x.shape)))
                start += x.shape[axis]
            return parts
        if isinstance(node.op, VIEW_OPS):
            (x,) = node.inputs
            has_own_memory = node in self.wanted or self.natural[node].buffer is not self.natural[x].buffer
            if has_own_memory and (view := self._place(node).back_through(node)):
                return [(x, view)]
        return []

    def _realise(self, node: Node) -> View:
        if isinstance(node.op, _LEAVES):
            return self.natural[node]
        if isinstance(node.op, VIEW_OPS):
            return self._realise_view(node)
        out = self._place(node)
        if group := self.groups.get(node):
            is_window = group.main and isinstance(group.main.op, WINDOW_OPS)
            inputs = [self._channels_last(x) if is_window else self.views[x] for x in group.main_inputs]
            self.steps.append(Step(group, inputs, [self.views[x].broadcast(out.shape) for x in group.operands], out))
        for x, view in self._places_of_inputs(node):
            self._copy(x, view)
        return out

    def _realise_view(self, node: Node) -> View:
        (x,) = node.inputs
        places = self._places_of_inputs(node)
        if places and places[0][1] == self.views[x]:
            return self._place(node)
        if view := self.views[x].through(node):
            return view
        if places:
            self._copy(x, places[0][1])
            return self._place(node)
        row_major = View.dense(x.shape, x.dtype)
        self._copy(x, row_major)
        return replace(View.dense(node.shape, node.dtype), buffer=row_major.buffer)

    def _channels_last(self, x: Node) -> View:
        channels, view = x.shape[1], self.views[x]
        if view.strides[1] != 1 and not (isinstance(channels, int) and channels <= FEW_CHANNELS):
            self._copy(x, view := self._dense(x, inner=1))
            self.views[x] = view
        return view

    def _copy(self, node: Node, out: View) -> None:
        if self.views[node] != out:
            self.steps.append(Step(Group(node), [], [self.views[node]], out))


_LEAVES = (ops.Input, ops.Constant)
_ARRANGERS = (ops.Concat, *VIEW_OPS)
