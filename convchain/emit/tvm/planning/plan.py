"""Turns a graph into steps that read and write views. All targets with kernels of our own share this.

Feature maps are stored channels-last. Reshapes, transposes and slices cost nothing, since they only change strides,
and neither does a concatenation, since its parts are written in place. Planning has three phases:

1. Forward, each node gets a default view: the one that suits the kernel that writes it.
2. Backward, outputs, concatenations and reshapes give their inputs a preferred view: the place that spares a copy.
3. Forward, each group becomes a step that writes to its preferred view, or else to its default one. A copy is added
   wherever a tensor then is not where its reader needs it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from convchain.emit.tvm.planning.fusion import PLACED_OPS, Group, HasKernel, fuse
from convchain.emit.tvm.planning.views import VIEW_OPS, View
from convchain.ir import Dim, Graph, Node, ops
from convchain.ir.dims import shape_text
from convchain.ir.graph import Op
from convchain.ir.layers import layer_results

_LEAVES = (ops.Input, ops.Constant)
# A window op takes up to this many channels in any layout, so that the first layer reads a photo's planes in place.
FEW_CHANNELS = 4

# The stride between pixels, in elements, for a feature map with so many channels.
type Pitch = Callable[[int], int]


@dataclass(frozen=True)
class Step:
    """One kernel's work."""

    group: Group
    main_inputs: Sequence[View]
    operands: Sequence[View]  # those of the group, broadcast to the shape of `out`
    out: View

    @property
    def op(self) -> Op | None:
        """That of the first stage, which reads `main_inputs`."""
        return self.group.first.op if self.group.first else None

    @property
    def label(self) -> str:
        node = self.group.first or self.group.root
        name = self.group.name if self.op or self.group.elementwise else "Copy"
        return f"{node.origin.layer} {name} {shape_text(self.out.shape)}".lstrip()

    @property
    def results(self) -> list[View]:
        """The views of the epilogue, which share the output's coordinates."""
        return [self.out, *self.operands]


@dataclass(frozen=True)
class Plan:
    inputs: Mapping[str, View]
    outputs: Mapping[str, View]
    steps: Sequence[Step]
    # By the number of steps that are done: the layers' results that have just been completed.
    layer_results: Mapping[int, Sequence[tuple[str, View]]]


def plan(graph: Graph, pitch: Pitch, has_kernel: HasKernel | None = None) -> Plan:
    planner = _Planner(graph, pitch, fuse(graph, has_kernel))
    planner.assign_default_views()
    planner.propagate_preferred_views()
    return planner.write_steps()


class _Planner:
    def __init__(self, graph: Graph, pitch: Pitch, groups: Mapping[Node, Group]) -> None:
        self.graph, self.pitch, self.groups = graph, pitch, groups
        self.nodes = [node for node in graph.nodes if node in groups or isinstance(node.op, PLACED_OPS)]
        self.outputs = {name: View.dense(node.shape, node.dtype) for name, node in graph.outputs.items()}
        self.default: dict[Node, View] = {}
        self.preferred: dict[Node, View] = {}
        self.views: dict[Node, View] = {}  # where each node is, after the steps so far
        self.steps: list[Step] = []

    def assign_default_views(self) -> None:
        for node in self.nodes:
            self.default[node] = self._default_view(node)

    def propagate_preferred_views(self) -> None:
        for name, node in self.graph.outputs.items():
            self._prefer(node, self.outputs[name])
        for node in reversed(self.nodes):
            for x, view in self._in_place_inputs(node):
                self._prefer(x, view)

    def write_steps(self) -> Plan:
        results = set(layer_results(self.graph))
        complete: dict[int, list[tuple[str, View]]] = {}
        for node in self.nodes:
            self.views[node] = self._materialise(node)
            # A layer's result in float16 may reach memory only as the float32 that a head reads.
            is_widened = node.op == ops.Cast("float32") and node.inputs[0] not in self.views
            shown = node.inputs[0] if is_widened and node not in results else node
            if shown in results and not self._is_constant(node):
                complete.setdefault(len(self.steps), []).append((shown.origin.layer, self.views[node]))
        for name, node in self.graph.outputs.items():
            self._copy(node, self.outputs[name])
        inputs = {name: self.default[node] for name, node in self.graph.inputs.items()}
        return Plan(inputs, self.outputs, self.steps, complete)

    def _default_view(self, node: Node) -> View:
        if isinstance(node.op, ops.Constant):
            return View.of(node.op.value)
        if isinstance(node.op, VIEW_OPS):
            return self.default[node.inputs[0]].through(node) or self._copied_reshape(node)
        group = self.groups.get(node)
        if group and group.has_window:
            return self._dense(node, inner=1)
        if group and group.main and isinstance(group.main.op, ops.MatMul):
            return self._dense(node, inner=None)
        # Any other node keeps the innermost axis that most of its inputs have. A tie goes to the channels.
        sources = group.main_inputs[:1] or group.operands if group else node.inputs
        votes = Counter(
            inner
            for x in sources
            if x.rank == node.rank and not self._is_constant(x) and (inner := self.default[x].inner) is not None
        )
        return self._dense(node, max(votes, key=lambda axis: (votes[axis], axis == 1), default=None))

    def _copied_reshape(self, node: Node) -> View:
        """For a reshape that strides cannot express: channels-last if the source's innermost axis stays in a pixel."""
        inner = self.default[node.inputs[0]].inner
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
        return self.default[node].buffer.value is not None

    def _prefer(self, node: Node, view: View) -> None:
        """The first preference wins. It may not change the innermost axis of a window op, or of a shared node."""
        any_layout = self.graph.uses(node) == 1 and not (node in self.groups and self.groups[node].has_window)
        if not isinstance(node.op, _LEAVES) and (any_layout or self.default[node].inner in (None, view.inner)):
            self.preferred.setdefault(node, view)

    def _destination(self, node: Node) -> View:
        """Where to write a node that needs memory of its own."""
        return self.preferred.get(node) or self.default[node]

    def _in_place_inputs(self, node: Node) -> list[tuple[Node, View]]:
        """Where the inputs of a concatenation or a view op must be written for it to need no kernel."""
        if isinstance(node.op, ops.Concat):
            whole, axis, parts = self._destination(node), node.op.axis, []
            start: Dim = 0
            for x in node.inputs:
                parts.append((x, replace(whole.sliced(axis, start, x.shape[axis]), shape=x.shape)))
                start += x.shape[axis]
            return parts
        if isinstance(node.op, VIEW_OPS):
            (x,) = node.inputs
            has_own_memory = node in self.preferred or self.default[node].buffer is not self.default[x].buffer
            if has_own_memory and (view := self._destination(node).back_through(node)):
                return [(x, view)]
        return []

    def _materialise(self, node: Node) -> View:
        """Adds the steps that bring the node into memory, and returns where it is."""
        if isinstance(node.op, _LEAVES):
            return self.default[node]
        if isinstance(node.op, VIEW_OPS):
            return self._materialise_view(node)
        out = self._destination(node)
        if group := self.groups.get(node):
            inputs = [self._channels_last(x) if group.has_window else self.views[x] for x in group.main_inputs]
            self.steps.append(Step(group, inputs, [self.views[x].broadcast(out.shape) for x in group.operands], out))
        for x, view in self._in_place_inputs(node):
            self._copy(x, view)
        return out

    def _materialise_view(self, node: Node) -> View:
        (x,) = node.inputs
        places = self._in_place_inputs(node)
        if places and places[0][1] == self.views[x]:
            return self._destination(node)
        if view := self.views[x].through(node):
            return view
        if places:
            self._copy(x, places[0][1])
            return self._destination(node)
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
