"""From any graph to one of stock layers, or to a refusal that names what Caffe lacks."""

import numpy as np

from convchain.artifact.caffe_schema import MAX_BLOB_ELEMENTS
from convchain.emit.caffe import linear, movement, pooling  # noqa: F401  (they register their emitters)
from convchain.emit.caffe.arithmetic import merge_shift_into_scale
from convchain.emit.caffe.layer import StockLayer, emit
from convchain.emit.caffe.selection import in_floats
from convchain.emit.dispatch import has_emitter
from convchain.errors import ConvchainError
from convchain.ir import Graph, Node, ShapeError, at, ops
from convchain.ir.dims import static_volume
from convchain.ir.rewrites import rewrite
from convchain.ir.rewrites.decompose import decomposed, has_decomposition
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
    # Decomposing comes first, so that `in_floats` also sees the conditions and indices that it brings in.
    graph = in_floats(rewrite(graph, [_decompose]))
    rules = [_fold, put_constant_last, drop_identity, merge_movements, _emit, _decompose, merge_shift_into_scale]
    graph = rewrite(graph, rules)
    if lacking := [node for node in graph.nodes if not _is_stock(node)]:
        raise _refusal(lacking)
    for node in graph.nodes:
        with at(node.origin):
            _check_limits(node)
    return graph


def _fold(node: Node, uses: Uses) -> Node | None:
    return None if isinstance(node.op, StockLayer) else fold_constants(node, uses)


def _decompose(node: Node, uses: Uses) -> Node | None:
    is_lacking = not has_emitter(node.op, emit)
    return decomposed(node.op, *node.inputs) if is_lacking and has_decomposition(node.op) else None


def _emit(node: Node, uses: Uses) -> Node | None:
    is_emitted = node.inputs and node.dtype == "float32" and has_emitter(node.op, emit)
    return emit(node.op, *node.inputs) if is_emitted else None


def _is_stock(node: Node) -> bool:
    return isinstance(node.op, StockLayer | ops.Input | ops.Constant | ops.Reshape | ops.Slice)


def _refusal(lacking: list[Node]) -> ConvchainError:
    """Lists each op once. It omits those that are lacking only because they read another op's integers."""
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
        case StockLayer(param=param, blobs=blobs):
            numbers = [*blobs, *(np.array(value) for value in param.values() if isinstance(value, float))]
        case ops.Constant(value):
            numbers = [value]
        case _:
            numbers = []
    if not all(np.isfinite([np.min(values), np.max(values)]).all() for values in numbers):
        raise ShapeError("it holds infinity or NaN, which cannot be written for Caffe. Use --to onnx or --to tvm.")
