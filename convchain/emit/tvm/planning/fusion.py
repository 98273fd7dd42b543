"""Decides which nodes are computed together, so that the tensors between them never reach memory."""

from collections.abc import Callable
from dataclasses import dataclass, field

from convchain.emit.tvm.planning.views import VIEW_OPS
from convchain.ir import Graph, Node, ops

WINDOW_OPS = (ops.Conv, ops.Pool, ops.RoiPool)
# These need no kernel of their own: they name memory, or say where in it other kernels write.
PLACED_OPS = (ops.Input, ops.Constant, ops.Concat, *VIEW_OPS)
_UNFUSED_OPS = (ops.Recurrence, ops.TopK, ops.Nms)
# Kernels repeat their elementwise code for each register of a tile, so its length is bounded.
_MAX_ELEMENTWISE = 24


@dataclass
class Group:
    """What one kernel computes: at most one main op, and the elementwise nodes of the same shape after it.

    If the main op is a window op, the kernel may also compute its input: that is the `producer`, a group again.
    """

    root: Node  # the result
    main: Node | None = None
    elementwise: list[Node] = field(default_factory=list)  # each after its inputs
    producer: Group | None = None

    @property
    def stages(self) -> list[Group]:
        """The producers in the order in which they run, and then this group."""
        return [*self.producer.stages, self] if self.producer else [self]

    @property
    def first(self) -> Node | None:
        """The main node of the first stage, whose inputs are read from memory."""
        return self.stages[0].main

    @property
    def main_inputs(self) -> tuple[Node, ...]:
        return self.first.inputs if self.first else ()

    @property
    def operands(self) -> list[Node]:
        """What this stage's elementwise nodes read from memory. A group with no nodes is a copy of its root."""
        inside = {self.main, *self.elementwise}
        needed = [self.root, *(x for node in self.elementwise for x in node.inputs)]
        return [x for x in dict.fromkeys(needed) if x not in inside]

    @property
    def has_window(self) -> bool:
        return self.main is not None and isinstance(self.main.op, WINDOW_OPS)

    @property
    def name(self) -> str:
        """Such as Conv+MaxPool."""
        return "+".join(type((stage.main or stage.root).op).__name__ for stage in self.stages)


# Whether a target has one kernel for a producer, with all its stages, and the group that reads it.
type HasKernel = Callable[[Group, Group], bool]


def fuse(graph: Graph, has_kernel: HasKernel | None = None) -> dict[Node, Group]:
    """The groups, by their roots. Without `has_kernel`, each has a single stage."""
    groups = _with_epilogues(graph)
    for node in graph.nodes:
        group = groups.get(node)
        if has_kernel and group and (producer := _producer(group, groups, graph)) and has_kernel(producer, group):
            group.producer = producer
            del groups[producer.root]
    return groups


def _producer(group: Group, groups: dict[Node, Group], graph: Graph) -> Group | None:
    """The group that computes a window op's input, if that need not reach memory.

    That is a window op or a lone elementwise node. Its operands must be constants, since a step has views only for
    those of its last stage.
    """
    if not group.has_window:
        return None
    x = group.main_inputs[0]
    producer = groups.get(x)
    if producer is None or graph.uses(x) > 1:
        return None
    if producer.main is None and producer.elementwise == [x]:
        return Group(x, main=x)  # so that the step reads its inputs
    if not producer.has_window:
        return None
    return producer if all(isinstance(node.op, ops.Constant) for node in producer.operands) else None


def _with_epilogues(graph: Graph) -> dict[Node, Group]:
    """Going backward, a node joins the group that holds all its readers, if those are elementwise."""
    member_of: dict[Node, Group] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, PLACED_OPS):
            continue
        group = _group_to_join(node, graph, member_of) or Group(node)
        if isinstance(node.op, ops.Elementwise):
            group.elementwise.insert(0, node)
        else:
            group.main = node
        member_of[node] = group
    return {group.root: group for group in member_of.values()}


def _group_to_join(node: Node, graph: Graph, member_of: dict[Node, Group]) -> Group | None:
    readers = graph.readers[node]
    if node in graph.output_nodes or isinstance(node.op, _UNFUSED_OPS):
        return None
    if not all(isinstance(reader.op, ops.Elementwise) for reader in readers):
        return None
    group = member_of[readers[0]]
    if any(member_of[reader] is not group for reader in readers) or node.shape != group.root.shape:
        return None
    has_room = len(group.elementwise) < _MAX_ELEMENTWISE if isinstance(node.op, ops.Elementwise) else not group.main
    return group if has_room else None
