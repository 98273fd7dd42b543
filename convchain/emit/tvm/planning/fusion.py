"""Decides which nodes are computed together, so that the tensors between them never reach memory."""

from dataclasses import dataclass, field

from convchain.emit.tvm.planning.views import VIEW_OPS
from convchain.ir import Graph, Node, ops

# These need no kernel of their own: they name memory, or say where in it other kernels write.
PLACED_OPS = (ops.Input, ops.Constant, ops.Concat, *VIEW_OPS)
_UNFUSED_OPS = (ops.TopK, ops.Nms)
# Kernels repeat their elementwise code for each register of a tile, so its length is bounded.
_MAX_ELEMENTWISE = 24


@dataclass
class Group:
    """What one kernel computes: at most one main op, and elementwise nodes of the same shape after it."""

    root: Node
    main: Node | None = None
    elementwise: list[Node] = field(default_factory=list)  # each after its inputs

    @property
    def operands(self) -> list[Node]:
        """What is read from memory, besides the main op's inputs. A group with no nodes is a copy of its root."""
        inside = {self.main, *self.elementwise}
        needed = [self.root, *(x for node in self.elementwise for x in node.inputs)]
        return [x for x in dict.fromkeys(needed) if x not in inside]

    @property
    def main_inputs(self) -> tuple[Node, ...]:
        return self.main.inputs if self.main else ()


def fuse(graph: Graph) -> dict[Node, Group]:
    """The groups, by the node that each gives."""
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
