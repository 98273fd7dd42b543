"""Random valid graphs, with inputs on which rounding cannot excuse a difference."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from convchain import Model
from convchain.ir import ShapeError, ops
from convchain.ir.dims import substitute, symbol, volume
from convchain.ir.graph import Graph, ancestors
from convchain.ir.rewrites import simplify
from tests.properties.random_steps import CHANNELS, Steps
from tests.support import model_of, placeholder

MAX_ELEMENTS, MAX_RANK = 200_000, 5
_TINY = (1, 2, 3, 5, 7, 9)  # the largest extent of each further size for a dynamic graph
# Each inexact op is perturbed by NOISE. A node is kept only if it then moves by at most DRIFT, as a share of its scale.
NOISE, DRIFT = 1e-5, 2e-4
_EXACT = (
    *(ops.Constant, ops.Range, ops.Reshape, ops.Transpose, ops.Slice, ops.Concat, ops.Pad, ops.Expand, ops.Upsample),
    *(ops.Gather, ops.GatherElements, ops.BlockShuffle, ops.MaxPool, ops.ReduceMax, ops.Max, ops.Min, ops.Abs),
    *(ops.LeakyRelu, ops.Clip, ops.Where, ops.Floor, ops.Cast),
)


@dataclass(frozen=True)
class Example:
    raw: Model  # as generated
    inputs: list[dict[str, np.ndarray]]  # if the graph is dynamic, at several sizes down to the least
    refused: list[dict[str, np.ndarray]]  # at sizes that break its rules

    @property
    def simplified(self):
        """As `convchain.load` would give it."""
        return replace(self.raw, graph=simplify(self.raw.graph))


def example(seed):
    steps = Steps(seed)
    rank = steps.choice([2] * 8 + [1, 3])
    size = [steps.randint(1, 8 if rank == 3 else 24) for _ in range(rank)]
    if steps.random() < 0.1:  # some kernels differ on wide rows
        size = [*(min(extent, 5) for extent in size[:-1]), steps.randint(60, 150)]
    shape = [steps.choice([1, 1, 2, 3]), steps.choice(CHANNELS), *size]
    dynamic = [axis for axis in range(len(shape)) if axis != 1 and steps.random() < 0.7] * (steps.random() < 0.4)
    x = placeholder(*(symbol(f"n{axis}") if axis in dynamic else dim for axis, dim in enumerate(shape)))
    sizes = [{f"n{axis}": shape[axis] + more * (1 + axis) for axis in dynamic} for more in range(1 + bool(dynamic))]
    trials = [_Trial(x, chosen, steps.arrays) for chosen in sizes]

    steps.nodes, length = [x], steps.randint(2, 10)
    while len(steps.nodes) <= length:
        with suppress(ShapeError):
            node = steps.next_node()
            if 2 <= node.rank <= MAX_RANK and all(trial.accepts(node) for trial in trials):
                steps.nodes.append(node)
    read = {source for node in ancestors(steps.nodes) for source in node.inputs}
    outputs = [node for node in steps.nodes if node not in read or steps.random() < 0.1]
    model, refused = model_of([x], outputs, sizes[0]), []
    for most in _TINY if dynamic else ():
        trial = _Trial(x, chosen := {name: steps.randint(1, most) for name in sizes[0]}, steps.arrays)
        if not model.graph.size_rules.allow(chosen):
            refused.append({"x": trial.values[x][0]})
        elif all(map(trial.accepts, outputs)):
            trials.append(trial)
    return Example(model, [{"x": trial.values[x][0]} for trial in trials], refused)


class _Trial:
    """The values at one size: exact, and perturbed in two opposite ways."""

    def __init__(self, x, sizes, rng):
        self._sizes, self._rng = sizes, rng
        self.values = {x: (self._rng.standard_normal(self._shape(x), np.float32),) * 3}

    def accepts(self, node):
        if not Graph({}, {"y": node}).size_rules.allow(self._sizes):
            return False
        for new in ancestors([node]):
            if new not in self.values and (volume(self._shape(new)) > MAX_ELEMENTS or not self._evaluate(new)):
                return False
        exact, *perturbed = self.values[node]
        scale = np.abs(exact).max()
        return 1e-2 < scale < 1e3 and all(np.abs(other - exact).max() <= DRIFT * scale for other in perturbed)

    def _shape(self, node):
        return [substitute(dim, self._sizes) for dim in node.shape]

    def _evaluate(self, node):
        op = node.op.bound(self._sizes)
        with np.errstate(all="ignore"):
            values = [np.asarray(op.evaluate(*(self.values[x][i] for x in node.inputs)), node.dtype) for i in range(3)]
        if not np.isfinite(values).all():
            return False
        if node.dtype == "float32" and not isinstance(op, _EXACT):
            noise = self._rng.choice(np.float32([-1, 1]), values[0].shape) * NOISE * max(np.abs(values[0]).max(), 0.1)
            values = [values[0], values[1] + noise, values[2] - noise]
        self.values[node] = values
        return True
