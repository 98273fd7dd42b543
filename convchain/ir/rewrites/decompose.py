"""Decomposes an op into simpler ones, for a target that lacks it."""

from collections.abc import Callable
from functools import singledispatch

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir import ops, regions, sampling, unrolling
from convchain.ir.build import concat, filled, narrow, pad_spatial, reshape, step, transpose
from convchain.ir.dims import ceil_div, volume
from convchain.ir.graph import Graph, Node, Op
from convchain.ir.rewrites.driver import Uses, rewrite
from convchain.ir.rewrites.simplify import RULES
from convchain.ir.window import Window


def decompose(graph: Graph, lacks: Callable[[Node], bool]) -> Graph:
    """The graph without the nodes for which `lacks` holds, simplified again. Refuses any with no decomposition."""

    def decompose_if_lacking(node: Node, uses: Uses) -> Node | None:
        return decomposed(node.op, *node.inputs) if lacks(node) and has_decomposition(node.op) else None

    graph = rewrite(graph, [decompose_if_lacking, *RULES])
    if node := next(filter(lacks, graph.nodes), None):
        place = f"{node.origin}: ".removeprefix(": ")
        raise ConvchainError(
            f"{place}this target has no emitter for {type(node.op).__name__}, and the op has no decomposition. "
            "Register one with convchain.ir.rewrites.decompose.decomposed, or stop before that with --outputs."
        )
    return graph


def has_decomposition(op: Op) -> bool:
    return decomposed.dispatch(type(op)) is not decomposed.dispatch(Op)


@singledispatch
def decomposed(op: Op, *inputs: Node) -> Node:
    """The op's result, computed by simpler ops."""
    raise NotImplementedError(f"{type(op).__name__} has no decomposition")


spelled_out = decomposed  # its name in the first release's manual

decomposed.register(ops.Resize | ops.GridSample, sampling.decomposed)
decomposed.register(ops.Recurrence, unrolling.unrolled)
decomposed.register(ops.PsRoiPool, regions.decomposed)
decomposed.register(ops.RoiMaxPool, regions.refused)


@decomposed.register
def _mish(op: ops.Mish, x: Node) -> Node:
    return x * ops.Tanh()(ops.Softplus()(x))


@decomposed.register
def _round(op: ops.Round, x: Node) -> Node:
    low = ops.Floor()(x)
    rest, is_odd = x - low, low - ops.Floor()(low * 0.5) * 2
    return low + ops.Where()(ops.Equal()(rest, 0.5), is_odd, step(rest, 0.5, 1, 0))


@decomposed.register
def _prelu(op: ops.PRelu, x: Node, slope: Node) -> Node:
    return ops.Max()(x, 0) + ops.Min()(x, 0) * slope


@decomposed.register
def _elu(op: ops.Elu, x: Node) -> Node:
    return ops.Max()(x, 0) + (ops.Exp()(ops.Min()(x, 0)) - 1) * op.alpha


@decomposed.register
def _softmax(op: ops.Softmax, x: Node) -> Node:
    powers = ops.Exp()(x - ops.ReduceMax((op.axis,))(x))
    return powers / ops.ReduceSum((op.axis,))(powers)


@decomposed.register
def _lrn(op: ops.Lrn, x: Node) -> Node:
    squares = ops.Pad(((0, 0), *op.window.pads, (0, 0), (0, 0)))(x * x)
    first, *others = (narrow(squares, 1, shift, x.shape[1]) for shift in range(op.size))
    return x * ops.Pow()(sum(others, first) * (op.alpha / op.size) + op.bias, -op.beta)


@decomposed.register
def _max_pool(op: ops.MaxPool, x: Node) -> Node:
    """Moves the padding into a Pad. Every target has the pooling without it."""
    return ops.MaxPool(op.window.unpadded)(pad_spatial(x, op.window.pads, -np.inf))


@decomposed.register
def _avg_pool(op: ops.AvgPool, x: Node) -> Node:
    def window_sums(values: Node) -> Node:
        ones = np.ones((1, 1, *op.window.kernel), x.dtype)
        return ops.Conv(ones, np.zeros(1, x.dtype), op.window)(values)

    size = x.shape[2:]
    sums = reshape(window_sums(reshape(x, volume(x.shape[:2]), 1, *size)), *op.infer(x.type).shape)
    if op.counts_padding or not op.window.is_padded:
        return sums / op.window.taps
    return sums / window_sums(filled(1, (1, 1, *size), x.dtype))


@decomposed.register
def _block_shuffle(op: ops.BlockShuffle, x: Node) -> Node:
    for movement in op.steps(x.shape):
        x = movement(x)
    return x


@decomposed.register
def _upsample(op: ops.Upsample, x: Node) -> Node:
    def interleaved(factors: tuple[int, ...]) -> tuple:
        return (*x.shape[:2], *(dim for pair in zip(x.shape[2:], factors, strict=True) for dim in pair))

    single = reshape(x, *interleaved((1,) * len(op.factors)))
    return reshape(ops.Expand(interleaved(op.factors))(single), *op.infer(x.type).shape)


@decomposed.register
def _pad(op: ops.Pad, x: Node) -> Node:
    for axis, pair in enumerate(op.pads):
        before, after = ([filled(op.value, x.type.with_extent(axis, n).shape, x.dtype)] if n else [] for n in pair)
        x = concat([*before, x, *after], axis)
    return x


@decomposed.register
def _dense(op: ops.Dense, x: Node) -> Node:
    conv = ops.Conv(op.weight[:, :, None, None], op.bias, Window.square(1))
    return reshape(conv(reshape(x, *x.shape, 1, 1)), x.shape[0], op.filters)


@decomposed.register
def _matmul(op: ops.MatMul, a: Node, b: Node) -> Node:
    products = reshape(a, *a.shape, 1) * reshape(b, *b.shape[:-2], 1, *b.shape[-2:])
    return reshape(ops.ReduceSum((products.rank - 2,))(products), *op.infer(a.type, b.type).shape)


@decomposed.register
def _conv_transpose(op: ops.ConvTranspose, x: Node) -> Node:
    """One ordinary convolution for each position within a stride, with their results interleaved."""
    window, rank = op.window, op.window.rank
    taps = [ceil_div(span, stride) for span, stride in zip(window.spans, window.strides, strict=True)]
    spread = np.zeros((*op.weight.shape[:2], *np.multiply(taps, window.strides)), op.weight.dtype)
    spread[:, :, *(slice(0, span, d) for span, d in zip(window.spans, window.dilations, strict=True))] = op.weight

    inner = Window(tuple(taps), (1,) * rank, (1,) * rank, tuple((n - 1, n - 1) for n in taps))
    phases = []
    for phase in np.ndindex(window.strides):
        kernel = spread[:, :, *(slice(p, None, s) for p, s in zip(phase, window.strides, strict=True))]
        flipped = np.flip(kernel, tuple(range(2, rank + 2)))
        phases.append(ops.Conv(flipped, op.bias, inner, op.groups)(x))

    batch, filters, *size = phases[0].shape
    stacked = reshape(concat(phases, 1), batch, *window.strides, filters, *size)
    spatial_order = (index for axis in range(rank) for index in (rank + 2 + axis, 1 + axis))
    y = transpose(stacked, 0, rank + 1, *spatial_order)
    y = reshape(y, batch, filters, *(volume(pair) for pair in zip(size, window.strides, strict=True)))
    for axis, extent in enumerate(window.transposed_size(x.shape[2:])):
        y = narrow(y, axis + 2, window.pads[axis][0], extent)
    return y
