"""LSTM, GRU and RNN. Steps follow each other, so threads divide the directions and the batch among them.

The kernel is written from the op's graph of one step. Its matrix products go through scratch memory, and everything
between them stays in registers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.epilogue import elementwise, scalar_of
from convchain.emit.tvm.codegen.tir import Index, Tensor, Value
from convchain.emit.tvm.cpu.gemm import Accumulators, Tile, in_panels, panel_range, tiles
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.ir import Node, ops
from convchain.ir.dims import ceil_div, static_volume
from convchain.ir.rewrites.driver import Uses

_MOST_ROWS = 48  # sequences that advance together, and so share each pass over the weights
_ROWS_FOR_ANY_BATCH = 3  # such a tile is still wide enough for a lone sequence


def project_first(node: Node, uses: Uses) -> Node | None:
    """The product with the sequence does not depend on the states, so a convolution's kernel computes it."""
    if isinstance(node.op, ops.Recurrence) and node.op.weight is not None:
        return replace(node.op, weight=None)(node.op.projected(node.inputs[0]), *node.inputs[1:])
    return None


def write(kernel: CpuKernel, op: ops.Recurrence) -> None:
    x, *others = map(kernel.tensor, kernel.step.main_inputs)
    y = kernel.tensor(kernel.step.out)
    typical_steps, typical_batch, _ = map(kernel.typical, kernel.step.main_inputs[0].shape)
    rows = typical_batch if isinstance(x.shape[1], int) else max(typical_batch, _ROWS_FOR_ANY_BATCH)
    fitting = (tile for tile in tiles(kernel.machine) if tile.rows <= rows)
    tile = min(fitting, key=lambda tile: 1 / tile.rows + 1 / tile.vectors)  # the fewest loads for each product
    steps = [_Step(kernel, op, direction, tile) for direction in range(len(op.backward))]

    batch = x.shape[1]
    blocks = tir.larger(tir.ceil_quotient(batch, _MOST_ROWS), tir.ceil_quotient(kernel.threads, len(steps)))
    blocks = 1 if isinstance(batch, int) and batch == 1 else tir.let(tir.smaller(blocks, batch))
    for job in tir.loop(*kernel.thread_range(len(steps) * blocks)):
        direction, block = tir.unravel(job, [len(steps), blocks])
        first, stop = (tir.let(tir.quotient(batch * edge, blocks)) for edge in (block, block + 1))
        for number, step in enumerate(steps):
            for _ in tir.when(tir.within(direction - number, 1)):
                step.run(x, others, y, first, tir.let(stop - first))
    kernel.cycles = typical_steps * typical_batch * op.feedback.size / kernel.machine.lanes


class _Step:
    """One direction's step, for a block of sequences. Each tensor in it is a matrix with a row for each sequence."""

    def __init__(self, kernel: CpuKernel, op: ops.Recurrence, direction: int, tile: Tile) -> None:
        self._op, self._direction, self._tile = op, direction, tile
        self._graph = op.step_graph(direction, 1)
        self._driven, self._marker, *self._states = self._graph.inputs.values()
        self._weights = {
            node: kernel.constant(in_panels(node.inputs[1].op.evaluate().T, 1, tile))
            for node in self._graph.nodes
            if isinstance(node.op, ops.MatMul)
        }
        self._memory: dict[Node, Tensor] = {}
        for node in dict.fromkeys([*self._states, *self._weights, *(product.inputs[0] for product in self._weights)]):
            pitch = kernel.machine.pitch(ceil_div(_width(node), tile.lanes) * tile.lanes)
            self._memory[node] = Tensor(kernel.scratch(_MOST_ROWS * pitch), (), (pitch, 1))
        for node in self._graph.nodes:
            if isinstance(node.op, ops.Constant) and node.rank == 1:
                self._memory[node] = Tensor(kernel.constant(node.op.value), (), (0, 1))

    def run(self, x: Tensor, others: Sequence[Tensor], y: Tensor, first: Index, count: Index) -> None:
        """All steps of `count` sequences, from number `first` on."""
        op, direction, steps, memory = self._op, self._direction, x.shape[0], self._memory

        def results_at(time: Index) -> Tensor:
            return Tensor(y.at([time, direction, first, 0]), (), y.strides[2:])

        states = [memory[state] for state in self._states]
        for state, given in zip(states, others, strict=False):
            self._copy(Tensor(given.at([direction, first, 0]), (), given.strides[1:]), state, count)
        for done in tir.loop(steps):
            time = steps - 1 - done if op.backward[direction] else done
            memory[self._driven] = Tensor(x.at([time, first, direction * _width(self._driven)]), (), x.strides[1:])
            if op.marks:
                memory[self._marker] = Tensor(others[-1].at([time, first]), (), (others[-1].strides[1], 0))
            for product in self._weights:
                if (factor := product.inputs[0]) not in self._states:
                    self._compute([factor], [memory[factor]], count)
                self._multiply(product, count, done)
            self._compute(list(self._graph.outputs.values()), [results_at(time), *states], count)
        for index, state in enumerate(states * op.gives_states):
            self._copy(state, results_at(steps + index), count)

    def _multiply(self, product: Node, count: Index, done: Index) -> None:
        """Odd steps take the panels in reverse, and so begin with those that are still in the cache."""
        tile, factor, sums = self._tile, self._memory[product.inputs[0]], self._memory[product]
        depth, filters = _width(product.inputs[0]), _width(product)
        is_odd, panels = tir.let(done % 2), tile.panels(filters)
        for nth in tir.loop(panels):
            chosen = tir.let(nth + is_odd * (panels - 1 - 2 * nth))
            for panel, columns in panel_range(chosen, chosen + 1, filters, tile):
                weights = self._weights[product] + panel * depth * tile.panel
                for row, rows in tir.spans(count, *dict.fromkeys([tile.rows, min(tile.rows, 2)])):
                    acc = Accumulators(replace(tile, rows=rows), columns)
                    acc.add_products([factor.at([row + n, 0]) for n in range(rows)], 1, weights, depth, None)
                    acc.store(sums.at([row, panel * tile.panel]), sums.strides[0])

    def _compute(self, nodes: Sequence[Node], destinations: Sequence[Tensor], count: Index) -> None:
        """All values come before the first store, since the new states overwrite the old."""
        for row, column, lanes in self._vectors(count):
            value_of = self._values(row, column, lanes)
            for value, destination in zip([value_of(node, 0) for node in nodes], destinations, strict=True):
                destination.store([row, column], value)

    def _values(self, row: Index, column: Index, lanes: int) -> Callable[[Node, int], Value]:
        """Gives a vector of a node, so many places after `column`."""

        @cache
        def value_of(node: Node, offset: int) -> Value:
            match node:
                case Node(ops.Slice(start=start), [whole]):
                    return value_of(whole, offset + start)
                case Node(ops.Elementwise(), inputs):
                    return tir.let(elementwise(node, *(value_of(x, offset) for x in inputs)))
            number = scalar_of(node)
            return (
                self._memory[node].load([row, column + offset], lanes) if number is None else tir.splat(number, lanes)
            )

        return value_of

    def _copy(self, source: Tensor, destination: Tensor, count: Index) -> None:
        for row, column, lanes in self._vectors(count):
            destination.store([row, column], source.load([row, column], lanes))

    def _vectors(self, count: Index) -> Iterator[tuple[Index, Index, int]]:
        for row in tir.loop(count):
            yield from ((row, *span) for span in tir.spans(self._op.width, self._tile.lanes))


def _width(node: Node) -> int:
    return static_volume(node.shape)
