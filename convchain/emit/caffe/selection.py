"""Caffe has only floats. Each boolean or index tensor is rewritten together with the op that reads it."""

from convchain.emit.caffe.arithmetic import uniform_value
from convchain.emit.caffe.layer import layer, unless_default
from convchain.ir import Graph, Node, ops
from convchain.ir.build import filled, reverse
from convchain.ir.dims import static_volume
from convchain.ir.rewrites.driver import map_nodes, with_inputs

# These can turn finite values into infinity or NaN.
_PARTIAL = ops.Div | ops.Exp | ops.Log | ops.Pow | ops.Sqrt


def in_floats(graph: Graph) -> Graph:
    # Where becomes a product with a 0/1 mask, which is wrong if an operand can be infinite or NaN.
    unbounded: set[Node] = set()

    def transform(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = with_inputs(old, inputs)
        if node.dtype == "float32" and (not isinstance(node.op, ops.Where) or unbounded.isdisjoint(old.inputs[1:])):
            node = _with_condition(node) or _with_indices(node) or node
        if isinstance(old.op, _PARTIAL) or (old.dtype != "bool" and not unbounded.isdisjoint(old.inputs)):
            unbounded.add(old)
        return node

    return map_nodes(graph, transform)


def _with_condition(node: Node) -> Node | None:
    match node:
        case Node(ops.Cast(), [condition]):
            return _mask(condition)
        case Node(ops.Where(), [condition, a, b]) if mask := _mask(condition):
            above, otherwise = uniform_value(a), uniform_value(b)
            if otherwise == 0:
                return _in_shape_of(node, mask * a)
            if above is not None and otherwise == -above:  # a sign
                return _in_shape_of(node, mask * (2 * above) + otherwise)
            return mask * a + (1 - mask) * b
    return None


def _in_shape_of(node: Node, y: Node) -> Node:
    """Broadcasts `y` to the node's shape, which may have come from a constant that was dropped."""
    return y if y.shape == node.shape else y + filled(0, node.shape)


def _mask(condition: Node) -> Node | None:
    """1 where the condition holds, else 0."""
    match condition:
        case Node(ops.Constant()) if condition.dtype == "bool":
            return ops.Cast("float32")(condition)
        case Node(ops.Greater(), [a, b]) if a.dtype == "float32":
            if (value := uniform_value(b)) is not None and a.shape == condition.shape:
                return layer("Threshold", a, threshold=unless_default(0, value))
            return layer("Threshold", a - b)
        case Node(ops.Equal(), [a, b]) if a.dtype == "float32":
            return 1 - layer("Threshold", ops.Abs()(a - b))
    return None


def _with_indices(node: Node) -> Node | None:
    """Of equal values TopK takes the first and ArgMax the last, so ArgMax gets the input reversed."""
    match node:
        case Node(ops.Cast(), [Node(ops.TopK() as top, [x])]):
            return static_volume([x.shape[top.axis]]) - 1 - _argmax(top, x)
        case Node(ops.GatherElements(axis), [x, Node(ops.TopK() as top, [ranked])]) if (x, axis) == (ranked, top.axis):
            return _argmax(top, x, out_max_val=True)
        case Node(ops.Sub(), [last, Node(ops.Sub(), [again, x])]) if x.type == node.type:
            if uniform_value(last) == uniform_value(again) is not None:
                return x  # an ArgMax that came from Caffe
        case Node(ops.Gather(0), [x, Node(ops.Cast(), [rows])]) if rows.dtype == "float32":
            return layer("BatchReindex", x, rows, result=node.shape)
    return None


def _argmax(top: ops.TopK, x: Node, out_max_val: bool | None = None) -> Node:
    match x:
        case Node(ops.Slice(top.axis, step=-1), [source]) if source.shape == x.shape:
            backwards = source
        case _:
            backwards = reverse(x, top.axis)
    return layer(
        "ArgMax", backwards, result=top(x).shape, axis=top.axis, top_k=unless_default(1, top.k), out_max_val=out_max_val
    )
