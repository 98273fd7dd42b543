"""Finds the Nms op in the nodes that the ONNX emitter writes for it.

A NonMaxSuppression on its own gives as many rows as it finds boxes, and the IR has no such shapes.
"""

from collections.abc import Sequence

import numpy as np

from convchain.importers.onnx.call import Call, Unsupported, operator
from convchain.importers.onnx.steps import Step
from convchain.ir import Node, ops
from convchain.ir.dims import static

FUSED = "NonMaxSuppression with fixed shapes"
REFUSAL = "how many boxes NonMaxSuppression keeps depends on the data, so it is read only as convchain writes it."
# An operator with the patterns of its inputs, or the name under which to keep an input.
_SELECTED = (
    "NonMaxSuppression",
    "boxes",
    ("Where", ("Equal", ("Reshape", "labels", "labels_shape"), "classes"), "ranks", "no_rank"),
    "most",
    "threshold",
    "least_rank",
)
_PATTERN = (
    "Greater",
    (
        "ScatterND",
        ("Expand", "unmarked", "shape"),
        ("Gather", _SELECTED, "place_columns"),
        ("Cast", ("Gather", _SELECTED, "class_column")),
    ),
    "limit",
)
_ATTRIBUTES = {"Gather": {"axis": 1}, "Cast": {"to": 1}}


def _names_in(pattern: tuple | str) -> list[str]:
    return [pattern] if isinstance(pattern, str) else [name for part in pattern[1:] for name in _names_in(part)]


# The fused step's inputs: the data, and then the constants.
_PARTS = list(dict.fromkeys(["boxes", "labels", *_names_in(_PATTERN)]))


def fuse_nms(steps: Sequence[Step]) -> list[Step]:
    writers = {name: step for step in steps for name in step.outputs}

    def matches(pattern: tuple | str, tensor: str, found: dict[str, str]) -> bool:
        if isinstance(pattern, str):
            return found.setdefault(pattern, tensor) == tensor
        step = writers.get(tensor)
        return (
            step is not None
            and (step.operator, len(step.inputs)) == (pattern[0], len(pattern) - 1)
            and {name: value.i for name, value in step.attributes.items()} == _ATTRIBUTES.get(step.operator, {})
            and all(matches(part, name, found) for part, name in zip(pattern[1:], step.inputs, strict=True))
        )

    def fused(step: Step) -> Step:
        found: dict[str, str] = {}
        if step.outputs and matches(_PATTERN, step.outputs[0], found):
            return Step(FUSED, step.name, [found[name] for name in _PARTS], step.outputs)
        return step

    return [fused(step) for step in steps]


@operator(FUSED)
def nms(call: Call) -> Node:
    boxes, labels = call.node(), call.node(1)
    given = {name: call.known(index, name).tolist() for index, name in enumerate(_PARTS) if index > 1}
    batch, (count,), (threshold,) = labels.shape[0], static(labels.shape[1:]), given.pop("threshold")
    classes = len(given["classes"])
    if given != {
        "classes": np.arange(classes)[:, None].tolist(),
        "labels_shape": [batch, 1, count],
        "ranks": list(range(count, 0, -1)),
        "no_rank": 0,
        "most": [count],
        "least_rank": [0.5],
        "shape": [batch, count],
        "place_columns": [0, 2],
        "class_column": 1,
        "unmarked": -1,
        "limit": -1,
    }:
        raise Unsupported(REFUSAL)
    return ops.Nms(classes, threshold)(boxes, labels)
