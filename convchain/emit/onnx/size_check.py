"""Makes the file itself fail at the sizes that the network cannot take, in any runtime."""

from convchain.emit.onnx.writer import Writer
from convchain.ir import Dim, Graph, ops
from convchain.ir.bounds import as_positives, unproved
from convchain.ir.dims import is_static

# In ONNX these fail by themselves on unequal extents. Other ops would broadcast an extent of 1.
_STRICT = (ops.Concat, ops.Reshape, ops.BlockShuffle)


def check_sizes(w: Writer, graph: Graph) -> None:
    """ONNX has no assertion, so each dynamic input passes a Reshape that is invalid if a rule is broken."""
    pairs = [pair for node in graph.nodes if not isinstance(node.op, _STRICT) for pair in node.equalities()]
    rules = unproved([*graph.size_rules.positive, *as_positives(pairs)])
    if not rules:
        return
    w.layer = "input_size_not_supported"  # runtimes show the name of the node that fails
    broken = _is_below_one(w, rules[0])
    for dim in rules[1:]:
        broken = w.add("Add", broken, _is_below_one(w, dim))
    checked = {}
    for node, name in w.inputs.items():
        if not is_static(node.shape):
            excess = w.add("Mul", broken, w.integers([1, *[0] * (node.rank - 1)]))
            checked[node] = w.add("Reshape", name, w.add("Add", w.integers(node.shape), excess))
    w.inputs.update(checked)
    w.layer = ""


def _is_below_one(w: Writer, dim: Dim) -> str:
    """1 or 0. Div rounds `dim - 1/2` toward zero, which is upward only if that is negative."""
    return w.add("Sub", w.add("Div", w.integers([2 * dim - 1]), w.integers([2])), w.integers([dim - 1]))
