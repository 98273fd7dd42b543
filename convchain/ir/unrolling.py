"""A recurrence as one copy of its cell for each step, for targets that have no loops."""

from convchain.ir import ops
from convchain.ir.build import concat, narrow, reshape
from convchain.ir.dims import static
from convchain.ir.graph import Node, ShapeError

MAX_STEPS = 2048


def can_unroll(sequence: Node) -> bool:
    return isinstance(steps := sequence.shape[0], int) and steps <= MAX_STEPS


def unrolled(op: ops.Recurrence, x: Node, *others: Node) -> Node:
    if not can_unroll(x):
        raise ShapeError(
            f"this target has no loops, so a recurrence needs a fixed length of at most {MAX_STEPS:,} steps, not "
            f"{x.shape[0]}. Give one with --size or --input-shape, or convert to ONNX or to a CPU module."
        )
    (steps,), batch = static(x.shape[:1]), x.shape[1]

    def row(tensor: Node, index: int, width: int) -> Node:
        return reshape(narrow(tensor, 0, index, 1), batch, width)

    projected, sums, directions = op.projected(x), op.gates * op.width, []
    for direction, backward in enumerate(op.backward):
        driven, step = narrow(projected, 2, direction * sums, sums), op.stepper(direction)
        states, results = [row(first, direction, op.width) for first in others[: op.states]], {}
        for time in range(steps)[:: -1 if backward else 1]:
            marker = row(others[-1], time, 1) if op.marks else None
            results[time], *states = step(row(driven, time, sums), marker, states)
        rows = [results[time] for time in range(steps)] + states * op.gives_states
        directions.append(reshape(concat(rows, 0), len(rows), 1, batch, op.width))
    return concat(directions, 1)
