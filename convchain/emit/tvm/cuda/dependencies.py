"""Which steps read what others write, and along how many leading axes that dependence is elementwise."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import VIEW_OPS
from convchain.ir import Node, ops


def dependencies(steps: Sequence[Step]) -> list[dict[int, int]]:
    """For each step, the numbers of those whose results it reads, each with the number of aligned axes.

    If two axes are aligned, `out[i, j]` of the reader needs only `out[i, j]` of the writer.
    """
    writers: dict[Node, list[int]] = defaultdict(list)  # the step that computes a node, and those that copy it
    found = []
    for number, step in enumerate(steps):
        buffers = {view.buffer for view in (*step.main_inputs, *step.operands)}
        pairs = ((writer, axes) for node, axes in _sources(step).items() for writer in writers[node])
        found.append({writer: axes for writer, axes in pairs if steps[writer].out.buffer in buffers})
        writers[step.group.root].append(number)
    return found


def _sources(step: Step) -> dict[Node, int]:
    """The nodes that a step reads, also through views and concatenations, each with the number of aligned axes."""
    group, found = step.group, dict[Node, int]()
    pending = [(x, _common_axes(x, group.root) if x.rank == group.root.rank else 0) for x in group.operands]
    if group.first:
        pending += _aligned_inputs(group.first)
    while pending:
        node, axes = pending.pop()
        if node not in found or axes < found[node]:
            found[node] = axes
            if isinstance(node.op, (ops.Concat, *VIEW_OPS)):
                pending += [(x, min(axes, own)) for x, own in _aligned_inputs(node)]
    return found


def _aligned_inputs(node: Node) -> list[tuple[Node, int]]:
    return [(x, min(_common_axes(x, node), _unmixed_axes(node, number == 1))) for number, x in enumerate(node.inputs)]


def _unmixed_axes(node: Node, is_indices: bool) -> int:
    """How many leading axes come before the first along which the op moves or combines an input's values."""
    match node.op:
        case ops.Reshape() | ops.Expand():
            return node.rank
        case ops.Concat(axis) | ops.Slice(axis) | ops.TopK(axis):
            return axis
        case ops.Gather(axis):
            return 0 if is_indices else axis
        case ops.GatherElements(axis):
            return node.rank if is_indices else axis
        case ops.Reduce(axes):
            return min(axes)
        case ops.Transpose(order):
            return _common_length(order, range(node.rank))
    return 0


def _common_axes(a: Node, b: Node) -> int:
    return _common_length(a.shape, b.shape)


def _common_length(a: Sequence, b: Sequence) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))
