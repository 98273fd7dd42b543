"""A stock layer as an op, so that rewrites can turn a graph into layers step by step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np

from convchain.ir import Node, Op, Shape, TensorType

# A block of a prototxt. A list is a repeated field, and None a field that is left out.
type Fields = Mapping[str, Any]


class EnumValue(str):
    """The value of an enum, which is written without quotes."""


@dataclass(frozen=True, eq=False)
class StockLayer(Op):
    type: str
    result: TensorType
    param: Fields
    blobs: Sequence[np.ndarray] = ()

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.result


def layer(
    type: str, *bottoms: Node, result: Shape | None = None, blobs: Sequence[np.ndarray] = (), **param: Any
) -> Node:
    """Unless `result` says otherwise, the top has the first bottom's shape."""
    return StockLayer(type, TensorType(bottoms[0].shape if result is None else result), param, blobs)(*bottoms)


@singledispatch
def emit(op: Op, *inputs: Node) -> Node | None:
    """The op as a stock layer, or as ops that lower to layers in turn. None if Caffe cannot compute this node."""
    raise NotImplementedError(f"{type(op).__name__} should have been decomposed")


def unless_default(default: Any, value: Any) -> Any:
    """None for a field that has its default value, which hand-written prototxts leave out too."""
    return None if value == default else value
