"""Lowers a graph to plain high-level Relax, which any TVM pipeline can take from there."""

from functools import singledispatch
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax import op as R
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder import ir as T

from convchain.emit import topi
from convchain.emit.dispatch import has_emitter
from convchain.emit.names import Names
from convchain.ir import Dim, Graph, Node, Op, Shape, TensorType, ops
from convchain.ir.dims import is_static, static, substitute
from convchain.ir.graph import SizeRules
from convchain.ir.ops.checks import simplest


def lower(graph: Graph) -> tvm.IRModule:
    """A module whose "main" takes the inputs in order, and returns the output or a tuple of them."""
    graph = topi.prepared(graph, lambda node: not has_emitter(node.op, _emit))
    b, names = _Builder(graph.symbols), Names()
    values = {x: relax.Var(names.fresh(topi.identifier(name)), b.type(x.type)) for name, x in graph.inputs.items()}
    with b.blocks.function("main", list(values.values())):
        b.check(graph.size_rules)
        with b.blocks.dataflow():
            for node in graph.nodes:
                if node not in values:
                    values[node] = b.add(node, [values[x] for x in node.inputs])
            results = [values[node] for node in graph.outputs.values()]
            result = b.blocks.emit_output(results[0] if len(results) == 1 else relax.Tuple(results))
        b.blocks.emit_func_output(result)
    return b.blocks.get()


class _Builder:
    def __init__(self, symbols: list[str]) -> None:
        self.blocks = relax.BlockBuilder()
        self._symbols = {name: tirx.Var(name, "int64") for name in symbols}

    def extent(self, dim: Dim) -> Any:
        return tirx.IntImm("int64", dim) if isinstance(dim, int) else substitute(dim, self._symbols)

    def shape(self, shape: Shape) -> relax.ShapeExpr:
        return relax.ShapeExpr([self.extent(dim) for dim in shape])

    def type(self, x: TensorType) -> relax.TensorType:
        return relax.TensorType(self.shape(x.shape), x.dtype)

    def add(self, node: Node, inputs: list[relax.Expr]) -> relax.Expr:
        if isinstance(node.op, ops.Constant):
            return _constant(node.op.value)
        unified = _unified(node.equalities())
        inputs = [
            self._with_shape(value, tuple(unified.get(dim, dim) for dim in x.shape))
            for x, value in zip(node.inputs, inputs, strict=True)
        ]
        return self._with_shape(self.blocks.emit(_emit(node.op, node, self, *inputs)), node.shape)

    def check(self, rules: SizeRules) -> None:
        """Make the function raise, before any kernel runs, on sizes that the network cannot take."""
        faults = [tirx.max(self.extent(a - b), self.extent(b - a)) for a, b in rules.equal]
        faults += [tirx.max(self.extent(1 - dim), 0) for dim in rules.positive]
        if faults:
            self.blocks.match_cast(self.blocks.emit(relax.ShapeExpr(faults)), relax.ShapeType([0] * len(faults)))

    def _with_shape(self, value: relax.Expr, shape: Shape) -> relax.Expr:
        """The same tensor, with `shape` as its type. A full slice does that, as TVM cannot fuse across a match_cast."""
        proves = tvm.sym.Analyzer().can_prove_equal
        axes = [axis for axis, dim in enumerate(shape) if not proves(value.ty.shape[axis], self.extent(dim))]
        if not axes:
            return value
        ends = [self.extent(shape[axis]) for axis in axes]
        return self.blocks.emit(R.strided_slice(value, axes, [0] * len(axes), ends, assume_inbound=True))


def _unified(equalities: list[tuple[Dim, Dim]]) -> dict[Dim, Dim]:
    """One expression for each set of extents that must be equal. Relax infers no shape from extents that differ."""
    unified: dict[Dim, Dim] = {}
    for pair in equalities:
        equal = [unified.setdefault(dim, dim) for dim in pair]
        unified = {dim: simplest(equal) if old in equal else old for dim, old in unified.items()}
    return unified


def _constant(value: np.ndarray) -> relax.Expr:
    return relax.const(tvm.runtime.tensor(np.asarray(value, order="C")))


@singledispatch
def _emit(op: Op, node: Node, b: _Builder, *inputs: relax.Expr) -> relax.Expr:
    """The expression for `node`, given those of its inputs."""
    raise NotImplementedError(f"{type(op).__name__} should have been decomposed")


def _plain(op: Op, node: Node, b: _Builder, *inputs: relax.Expr) -> relax.Expr:
    return getattr(R, topi.PLAIN[type(op)])(*inputs)


for _op_class in topi.PLAIN:
    _emit.register(_op_class, _plain)


@_emit.register
def _range(op: ops.Range, node: Node, b: _Builder) -> relax.Expr:
    return R.astype(R.arange(b.extent(op.start), b.extent(op.start + op.length), dtype="int64"), op.dtype)


@_emit.register
def _cast(op: ops.Cast, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return R.astype(x, op.dtype)


@_emit.register
def _softplus(op: ops.Softplus, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    # Above the threshold the result is x. The threshold must lie below where exp overflows.
    return R.nn.softplus(x, threshold=10.0 if node.dtype == "float16" else 20.0)


@_emit.register
def _leaky_relu(op: ops.LeakyRelu, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return R.nn.leakyrelu(x, float(op.slope)) if op.slope else R.nn.relu(x)


@_emit.register
def _prelu(op: ops.PRelu, node: Node, b: _Builder, x: relax.Expr, slope: relax.Expr) -> relax.Expr:
    return R.nn.prelu(x, _constant(topi.slopes(node)))


@_emit.register
def _clip(op: ops.Clip, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return R.clip(x, *topi.finite_bounds(op, node.dtype))


@_emit.register
def _convolution(op: ops.Conv | ops.ConvTranspose, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    name, attributes = topi.window_operator(op)
    return _with_bias(
        op, node, getattr(R.nn, name)(x, _constant(topi.kernel(op)), **attributes, **_accumulator_dtype(node))
    )


@_emit.register
def _dense(op: ops.Dense, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return _with_bias(op, node, R.matmul(x, _constant(op.weight.T), **_accumulator_dtype(node)))


@_emit.register
def _matmul(op: ops.MatMul, node: Node, b: _Builder, x: relax.Expr, y: relax.Expr) -> relax.Expr:
    return _narrowed(R.matmul(x, y, **_accumulator_dtype(node)), node)


def _accumulator_dtype(node: Node) -> dict[str, str]:
    """TOPI accumulates in the dtype of the result, and long sums need more than float16."""
    return {"out_dtype": "float32"} if node.dtype == "float16" else {}


def _narrowed(wide: relax.Expr, node: Node) -> relax.Expr:
    return R.astype(wide, node.dtype) if _accumulator_dtype(node) else wide


def _with_bias(op: ops.Linear, node: Node, products: relax.Expr) -> relax.Expr:
    y = _narrowed(products, node)
    return R.add(y, _constant(op.bias.reshape(1, -1, *[1] * (node.rank - 2)))) if op.bias.any() else y


@_emit.register
def _pool(op: ops.MaxPool | ops.AvgPool, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    name, attributes = topi.window_operator(op)
    return getattr(R.nn, name)(x, **attributes)


@_emit.register
def _reduce(op: ops.ReduceSum | ops.ReduceMean | ops.ReduceMax, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    wide = R.astype(x, "float32") if _accumulator_dtype(node) else x
    return _narrowed(getattr(R, topi.REDUCTIONS[type(op)])(wide, op.axes, keepdims=True), node)


@_emit.register
def _softmax(op: ops.Softmax, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return R.nn.softmax(x, op.axis)


@_emit.register
def _reshape(op: ops.Reshape, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return R.reshape(x, b.shape(op.shape))


@_emit.register
def _expand(op: ops.Expand, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return R.broadcast_to(x, b.shape(op.shape))


@_emit.register
def _transpose(op: ops.Transpose, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return R.permute_dims(x, op.order)


@_emit.register
def _slice(op: ops.Slice, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    bounds = ([b.extent(dim)] for dim in topi.forward_bounds(op, node.inputs[0].shape[op.axis]))
    return R.strided_slice(x if op.step > 0 else R.flip(x, op.axis), [op.axis], *bounds, assume_inbound=True)


@_emit.register
def _concat(op: ops.Concat, node: Node, b: _Builder, *parts: relax.Expr) -> relax.Expr:
    return R.concat(parts, op.axis)


@_emit.register
def _pad(op: ops.Pad, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return R.nn.pad(x, [width for pair in op.pads for width in pair], pad_value=float(op.value))


@_emit.register
def _gather(op: ops.Gather, node: Node, b: _Builder, x: relax.Expr, indices: relax.Expr) -> relax.Expr:
    # The default mode reads outside the tensor if an index that the user feeds is out of range.
    return R.take(x, indices, op.axis, mode="clip")


@_emit.register
def _gather_elements(op: ops.GatherElements, node: Node, b: _Builder, x: relax.Expr, indices: relax.Expr) -> relax.Expr:
    return R.gather_elements(x, indices, op.axis)


@_emit.register
def _upsample(op: ops.Upsample, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    if node.rank == 4 and is_static(node.shape[2:]):  # only then are resize2d's indices exact integers
        rule = {"method": "nearest_neighbor", "coordinate_transformation_mode": "asymmetric"}
        return R.image.resize2d(x, node.shape[2:], **rule, rounding_method="floor")
    for axis, factor in enumerate(op.factors, start=2):
        x = R.repeat(x, factor, axis)
    return x


@_emit.register
def _resize(op: ops.Resize, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    return R.image.resize2d(x, **topi.bilinear_attributes(op))


@_emit.register
def _top_k(op: ops.TopK, node: Node, b: _Builder, x: relax.Expr) -> relax.Expr:
    if op.k == 1:
        return R.argmax(x, op.axis, keepdims=True)
    return R.topk(x, op.k, op.axis, ret_type="indices", dtype="int64")


@_emit.register
def _nms(op: ops.Nms, node: Node, b: _Builder, boxes: relax.Expr, labels: relax.Expr) -> relax.Expr:
    """Relax's own NMS knows plain IoU alone. This is one loop for each sample, which any device can run."""
    batch, (count,) = tirx.Var("batch", "int64"), static(node.shape[1:])
    with IRBuilder() as builder, T.prim_func(private=True, s_tir=True):
        box, label, survives = (
            T.arg(name, T.buffer([batch, *map(b.extent, shape)], dtype))
            for name, shape, dtype in (
                ("boxes", (count, 4), "float32"),
                ("labels", (count,), "float32"),
                ("survives", (count,), "int8"),
            )
        )
        with T.serial(batch) as sample, T.sblock("nms"):
            n = T.axis.spatial(batch, sample)
            # A sample reads only its own `survives`. That read is not declared, so samples can run in parallel.
            T.reads(box[n, 0:count, 0:4], label[n, 0:count])
            T.writes(survives[n, 0:count])
            with T.serial(count) as i:
                T.buffer_store(survives, tirx.Cast("int8", label[n, i] >= 0), [n, i])
                with T.If(label[n, i] >= 0), T.Then(), T.serial(i) as j:
                    better, this = ([box[n, slot, edge] for edge in range(4)] for slot in (j, i))
                    overlap = op.overlap(better, this, tirx.max, tirx.min, tirx.power)
                    is_rival = tirx.all(label[n, j] == label[n, i], survives[n, j] != 0)
                    with T.If(is_rival), T.Then(), T.If(overlap > op.threshold), T.Then():
                        T.buffer_store(survives, tirx.const(0, "int8"), [n, i])
    kernel = b.blocks.add_func(builder.get(), "nms")
    return R.astype(R.call_tir(kernel, (boxes, labels), b.type(TensorType(node.shape, "int8"))), "bool")
