"""The Nms op in ONNX: NonMaxSuppression for plain IoU, and a Loop for the distance-based overlaps."""

import numpy as np
from onnx import NodeProto, helper

from convchain.emit.onnx.operators import emit, emit_nodes
from convchain.emit.onnx.writer import Writer, element_type, value_info
from convchain.ir import Node, TensorType, ops
from convchain.ir.build import reshape
from convchain.ir.dims import static

_DROPPED, _UNDECIDED, _KEPT = 0, 1, -1  # a box's state in the loop


@emit.register
def _nms(op: ops.Nms, node: Node, w: Writer, boxes: str, labels: str) -> str:
    return (_with_operator if op.distance_power is None else _with_loop)(op, node, w, boxes, labels)


def _with_operator(op: ops.Nms, node: Node, w: Writer, boxes: str, labels: str) -> str:
    batch, (count,) = node.shape[0], static(node.shape[1:])
    own_class = w.add(
        "Equal",
        w.add("Reshape", labels, w.integers([batch, 1, count])),
        w.constant(np.arange(op.classes)[:, None], "float32"),
    )
    ranks = w.add("Where", own_class, w.constant(np.arange(count, 0, -1), "float32"), w.constant(0, "float32"))
    limits = w.integers([count]), w.constant([op.threshold], "float32"), w.constant([0.5], "float32")
    selected = w.add("NonMaxSuppression", boxes, ranks, *limits)  # rows of sample, class, box

    places = w.add("Gather", selected, w.integers([0, 2]), axis=1)
    marks = w.add("Cast", w.add("Gather", selected, w.constant(1, "int64"), axis=1), to=element_type("float32"))
    unmarked = w.add("Expand", w.constant(-1, "float32"), w.integers(node.shape))
    return w.add("Greater", w.add("ScatterND", unmarked, places, marks), w.constant(-1, "float32"))


def _with_loop(op: ops.Nms, node: Node, w: Writer, boxes: str, labels: str) -> str:
    """Each iteration keeps the best undecided box of every sample, and suppresses those that it overlaps."""
    batch, count = node.shape
    edge_names = [w.add("Gather", boxes, w.constant(index, "int64"), axis=2) for index in range(4)]
    edges = [ops.Input(name, TensorType((batch, count)))() for name in edge_names]
    classes, state = (ops.Input(name, TensorType((batch, count)))() for name in (labels, w.names.fresh("state")))
    next_state, any_undecided = _loop_body(op, edges, classes, state)

    iteration, condition = w.names.fresh("iteration"), w.names.fresh("condition")
    known = {x: x.op.name for x in (*edges, classes, state) if isinstance(x.op, ops.Input)}
    nodes: list[NodeProto] = []
    with w.scope(nodes):
        names = emit_nodes(w, [any_undecided, next_state], known)
    counter = value_info(iteration, TensorType((), "int64"))
    body = helper.make_graph(
        nodes,
        w.names.fresh("nms_body"),
        [counter, value_info(condition, any_undecided.type), value_info(known[state], state.type)],
        [value_info(names[x], x.type) for x in (any_undecided, next_state)],
    )
    # OpenCV 5.1 writes each new state over the first, so that must be a tensor which nothing else reads.
    first = w.add("Cast", w.add("Greater", labels, w.constant(-0.5, "float32")), to=element_type("float32"))
    final = w.add("Loop", w.constant(count, "int64"), w.constant(True, "bool"), first, body=body)
    return w.add("Equal", final, w.constant(_KEPT, "float32"))


def _loop_body(op: ops.Nms, edges: list[Node], labels: Node, state: Node) -> tuple[Node, Node]:
    where, pick = ops.Where(), ops.GatherElements(1)
    best = ops.TopK(1, 1)(state)
    overlaps = op.overlap([pick(edge, best) for edge in edges], edges, ops.Max(), ops.Min(), ops.Pow())
    rivals = where(ops.Equal()(labels, pick(labels, best)), overlaps, -np.inf)
    updated = where(ops.Greater()(rivals, op.threshold), _DROPPED, state)
    updated = where(ops.Equal()(best, ops.Range(0, state.shape[1], "int64")()), _KEPT, updated)
    state = where(ops.Equal()(state, _UNDECIDED), updated, state)
    return state, reshape(ops.Equal()(ops.ReduceMax((0, 1))(state), _UNDECIDED))
