"""If and Loop. The IR has no control flow, so a branch is taken, and a loop unrolled, during import."""

import itertools
from typing import Any

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import Call, Unsupported, operator
from convchain.importers.onnx.operators.sequences import stacked
from convchain.importers.onnx.values import Listed, Value, depends_on_data, is_plain
from convchain.ir import Node

_BRANCHES = ("then_branch", "else_branch")


def _decided(value: Value | Listed, what: str) -> int:
    if isinstance(value, Listed):
        raise ConvchainError(f"its {what} must be a tensor, not a sequence.")
    if isinstance(value, Node) and depends_on_data(value):
        raise Unsupported(f"its {what} is computed from the data. Control flow is supported where sizes decide it.")
    if isinstance(value, Node) or not is_plain(value):
        raise NeedsFixedShape(f"its {what}")
    return value.item()


@operator("If")
def branch(call: Call) -> list[Value | Listed]:
    call.ignore(*_BRANCHES)
    return call.body(_BRANCHES[not _decided(call.input(), "condition")])([])


@operator("Loop")
def loop(call: Call) -> list[Value | Listed]:
    body, carried = call.body("body"), [call.input(index) for index in range(2, len(call.inputs))]
    trips = range(_decided(call.input(0), "trip count")) if call.has(0) else itertools.count()
    condition: Value | Listed = call.input(1) if call.has(1) else np.array(True)
    scanned: list[list[Any]] = []
    for trip in trips:
        if call.has(1) and not _decided(condition, "condition"):
            break
        condition, *results = body([np.array(trip, np.int64), condition, *carried])
        carried, row = results[: len(carried)], results[len(carried) :]
        scanned.append(row)
    if not scanned and any(call.wanted[len(carried) :]):
        raise Unsupported("it makes no pass, so what it gathers is empty.")
    return [*carried, *(stacked(column, 0) for column in zip(*scanned, strict=True))]
