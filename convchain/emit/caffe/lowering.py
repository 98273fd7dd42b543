"""From any graph to one of stock layers, or to a refusal that names what Caffe lacks."""

import numpy as np

from convchain.artifact.caffe_schema import MAX_BLOB_ELEMENTS
from convchain.emit.caffe import linear, movement, pooling  # noqa: F401  (they register their spellings)
from convchain.emit.caffe.arithmetic import merge_shift_into_scale
from convchain.emit.caffe.layer import Layer, spelled
from convchain.emit.caffe.selection import in_floats
from convchain.errors import ConvchainError
from convchain.ir import Graph, Node, ShapeError, at, ops
from convchain.ir.dims import static_volume
from convchain.ir.rewrites import rewrite
from convchain.ir.rewrites.driver import Uses
from convchain.ir.rewrites.simplify import drop_identity, fold_constants, merge_movements, put_constant_last

_MAX_AXES = 32


def lowered(graph: Graph) -> Graph:
    """Besides layers, the result holds only inputs, constants, reshapes and plain slices."""
    for role, nodes in (("input", graph.inputs), ("output", graph.outputs)):
        for name, node in nodes.items():
            if node.dtype != "float32":
                raise ConvchainError(
                    f"Caffe has only float32, but the {role} {name!r} is {node.type}. Use --to onnx or --to tvm."
                )
    rules = [_fold, put_constant_last, drop_identity, merge_movements, _spell, merge_shift_into_scale]
    graph = rewrite(in_floats(graph), rules)
    if lacking := [node for node in graph.nodes if not _is_stock(node)]:
        raise _refusal(lacking)
    for node in graph.nodes:
        with at(node.origin):
            _check_limits(node)
    return graph


def _fold(node: Node, uses: Uses) -> Node | None:
    return None if isinstance(node.op, Layer) else fold_constants(node, uses)


def _spell(node: Node, uses: Uses) -> Node | None:
    return spelled(node.op, *node.inputs) if node.dtype == "float32" else None


def _is_stock(node: Node) -> bool:
    return isinstance(node.op, Layer | ops.Input | ops.Constant | ops.Reshape | ops.Slice)


def _refusal(lacking: list[Node]) -> ConvchainError:
    """Lists each op once, without those that merely carry on with another's integers."""
    # The sorting and choosing around an NMS are part of it.
    with_nms = {node.origin for node in lacking if isinstance(node.op, ops.Nms)}
    lacking = [node for node in lacking if isinstance(node.op, ops.Nms) or node.origin not in with_nms]
    causes = [node for node in lacking if all(x.dtype != "int64" for x in node.inputs)] or lacking
    firsts = {type(node.op).__name__: node for node in reversed(causes)}
    by_place: dict[str, list[str]] = {}
    for name, node in reversed(firsts.items()):
        by_place.setdefault(f"{node.origin}: ".removeprefix(": "), []).append(name)
    lines = [f"{place}stock Caffe has no exact way to compute {', '.join(names)}." for place, names in by_place.items()]
    remedy = "Stop before that with --outputs (for a Darknet head, --head raw), or use --to onnx or --to tvm."
    return ConvchainError("\n".join([*lines, remedy]))


def _check_limits(node: Node) -> None:
    if static_volume(node.shape) > MAX_BLOB_ELEMENTS or node.rank > _MAX_AXES:
        raise ShapeError(
            f"{node.type} exceeds Caffe's limit of {MAX_BLOB_ELEMENTS:,} values and {_MAX_AXES} axes for a blob. "
            "Choose a smaller --batch or --size."
        )
    match node.op:
        case Layer(param=param, blobs=blobs):
            numbers = [*blobs, *(np.array(value) for value in param.values() if isinstance(value, float))]
        case ops.Constant(value):
            numbers = [value]
        case _:
            numbers = []
    if not all(np.isfinite([np.min(values), np.max(values)]).all() for values in numbers):
        raise ShapeError("it holds infinity or NaN, which cannot be written for Caffe. Use --to onnx or --to tvm.")
