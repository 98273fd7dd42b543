"""Kernels whose results are independent of each other: elementwise maps, copies, gathers and reductions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.kernel import Kernel
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import View, merged
from convchain.ir import Dim, ops
from convchain.ir.dims import Shape, volume

POINTWISE_OPS = (ops.Range, ops.Gather, ops.GatherElements, ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.MatMul)


@dataclass(frozen=True)
class Sources:
    """The main op's inputs as views of the output's shape. `depth` holds the axes that it reduces or gathers along."""

    views: Sequence[View] = ()
    depth: Shape = ()
    depth_strides: Sequence[Shape] = ()  # for each view


class Pointwise:
    """A step's iteration space, and the value at each point of it. The target maps that space onto threads."""

    def __init__(self, kernel: Kernel, lanes: int, order: Sequence[int] | None = None) -> None:
        """The loops over the output's axes nest in `order`, or else in the one that suits vectors."""
        self._op, self._lanes, sources = kernel.step.op, lanes, _sources(kernel.step)
        views = [*sources.views, *kernel.step.results]
        order = order or _loop_order(views, sources, kernel, lanes)
        views = merged([view.transposed(order) for view in views])
        self._sources = [kernel.tensor(view) for view in views[: len(sources.views)]]
        self.results = views[len(sources.views) :]  # the step's, with their axes in loop order
        self._depth = [kernel.dim(extent) for extent in sources.depth]
        self._depth_strides = [[kernel.dim(stride) for stride in strides] for strides in sources.depth_strides]
        self._start = kernel.dim(self._op.start) if isinstance(self._op, ops.Range) else 0

        self.shape = views[0].shape  # vectors run along its last axis
        self.reads_per_result = kernel.typical(volume(sources.depth)) if self.reduces else 1
        # If the reduced axis is contiguous, vectors run along it, and results come one at a time.
        self.vectors_along_depth = lanes > 1 and self.reduces and _runs_along_depth(sources, kernel, lanes)

    @property
    def reduces(self) -> bool:
        return isinstance(self._op, ops.Reduce | ops.MatMul)

    def main(self, coordinates: Sequence[Index], width: int) -> Value:
        """The main op's results, if there is one."""
        match self._op:
            case ops.Range(dtype=dtype):
                first = tir.index(self._start + coordinates[0])
                return tir.cast(first if width == 1 else tirx.Ramp(first, tir.index(1), width), tir.computed_as(dtype))
            case ops.Gather() | ops.GatherElements():
                x, indices = self._sources
                return x.at(coordinates).gather(
                    indices.at(coordinates), self._depth_strides[0][0], width, x.strides[-1], indices.strides[-1]
                )
            case ops.ReduceMax():
                return self.reduce(coordinates, width, tirx.Max, -math.inf)
            case ops.ReduceMean():
                count = tir.cast(tir.index(math.prod(self._depth)), "float32")
                return self.reduce(coordinates, width, tirx.Add, 0.0) / tir.splat(count, width)
            case ops.ReduceSum() | ops.MatMul():
                return self.reduce(coordinates, width, tirx.Add, 0.0)
        return None

    def reduced(self, coordinates: Sequence[Index]) -> list[Tensor]:
        """What a reduction reads of each source for one result."""
        pairs = zip(self._sources, self._depth_strides, strict=True)
        return [Tensor(source.at(coordinates), self._depth, strides) for source, strides in pairs]

    def reduce(self, coordinates: Sequence[Index], width: int, combine: Callable, neutral: float) -> Value:
        """Combines the products of the sources' elements."""
        tensors = self.reduced(coordinates)

        def accumulate(total: Pointer, factors: Sequence[Value]) -> None:
            total.store(combine(total.load(tir.lanes_of(factors[0])), math.prod(factors[1:], start=factors[0])))

        if not self.vectors_along_depth:
            total = Pointer.filled(neutral, width)
            for at in tir.grid(self._depth):
                pairs = zip(tensors, self._sources, strict=True)
                accumulate(total, [tensor.at(at).load(width, source.strides[-1]) for tensor, source in pairs])
            return total.load(width)

        total = Pointer.filled(neutral, self._lanes)
        for outer in tir.grid(self._depth[:-1]):
            for start, count in tir.spans(self._depth[-1], self._lanes):
                accumulate(total, [tensor.load([*outer, start], count) for tensor in tensors])
        value = total.load(self._lanes)
        while (half := tir.lanes_of(value) // 2) > 0:
            value = tir.let(combine(tir.lanes(value, range(half)), tir.lanes(value, range(half, 2 * half))))
        return value


def _sources(step: Step) -> Sources:
    shape = step.out.shape

    def fixed(view: View, *axes: int) -> View:
        """The view with the output's shape, and a stride of 0 along `axes`."""
        return View(view.buffer, shape, tuple(0 if a in axes else s for a, s in enumerate(view.strides)), view.offset)

    match step.op, step.main_inputs:
        case ops.Gather(axis), [x, indices]:
            strides = tuple(indices.strides[0] if other == axis else 0 for other in range(len(shape)))
            return Sources([fixed(x, axis), replace(indices, shape=shape, strides=strides)], (), [(x.strides[axis],)])
        case ops.GatherElements(axis), [x, indices]:
            return Sources([fixed(x, axis), fixed(indices)], (), [(x.strides[axis],)])
        case ops.Reduce(axes), [x]:
            ordered = sorted(axes, key=lambda axis: (axis == x.inner, axis))
            (depth,) = merged([x.transposed(ordered)])
            return Sources([fixed(x, *axes)], depth.shape, [depth.strides])
        case ops.MatMul(), [a, b]:
            rank = len(shape)
            a, b = (x.broadcast((*shape[:-2], *x.shape[-2:])) for x in (a, b))
            return Sources([fixed(a, rank - 1), fixed(b, rank - 2)], a.shape[-1:], [a.strides[-1:], b.strides[-2:-1]])
    return Sources()


def _runs_along_depth(sources: Sources, kernel: Kernel, lanes: int) -> bool:
    return all(strides[-1] == 1 for strides in sources.depth_strides) and kernel.typical(sources.depth[-1]) >= lanes


def _loop_order(views: Sequence[View], sources: Sources, kernel: Kernel, lanes: int) -> list[int]:
    """The output's order in memory, but ending in the axis along which vectors load and store best."""
    out = views[len(sources.views)]

    def cost(stride: Dim, width: int) -> float:
        return 1 / width if stride in (0, 1) else 1

    def cost_per_element(order: list[int]) -> float:
        ordered_views = merged([view.transposed(order) for view in views])
        width = min(kernel.typical(ordered_views[0].shape[-1]), lanes)
        # The fixed part stands for arithmetic and loop overhead.
        return 4 / width + sum(cost(view.strides[-1], width) for view in ordered_views)

    in_memory = sorted(range(len(out.shape)), key=lambda axis: -abs(kernel.typical(out.strides[axis])))
    orders = [[*(axis for axis in in_memory if axis != last), last] for last in reversed(in_memory)]
    return min(orders, key=cost_per_element, default=[])
