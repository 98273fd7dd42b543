"""Ops of a graph in int8. Their tensors stay floats, and hold only values that int8 can stand for."""

from dataclasses import dataclass, field

import numpy as np

from convchain.ir.dtypes import FLOAT32
from convchain.ir.ops.elementwise import Elementwise
from convchain.ir.ops.linear import Conv, Dense, Linear

LOWEST_LEVEL, HIGHEST_LEVEL = -128, 127


@dataclass(frozen=True)
class Quantize(Elementwise):
    """Rounds to `(level - zero_point) * scale`, for the nearest level of int8. Ties go to the even one."""

    scale: float
    zero_point: int = 0
    name: str = ""  # under which an artifact shows the levels

    input_dtypes = (FLOAT32,)
    discontinuous = True

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        steps = np.rint(x / self.scale).clip(LOWEST_LEVEL - self.zero_point, HIGHEST_LEVEL - self.zero_point)
        return steps * self.scale

    @property
    def limits(self) -> tuple[float, float]:
        low, high = self.values_of(np.array([LOWEST_LEVEL, HIGHEST_LEVEL])).tolist()
        return low, high

    def values_of(self, levels: np.ndarray) -> np.ndarray:
        return (levels.astype("f4") - self.zero_point) * self.scale


@dataclass(frozen=True, eq=False)
class QuantizedLinear(Linear):
    """Each filter's weights are whole multiples of its scale."""

    weight_scale: np.ndarray = field(kw_only=True)

    @property
    def weight_levels(self) -> np.ndarray:
        rows = self.weight.reshape(self.filters, -1) / self.weight_scale[:, None]
        return np.rint(rows).astype(np.int8).reshape(self.weight.shape)


@dataclass(frozen=True, eq=False)
class QuantizedConv(QuantizedLinear, Conv):
    pass


@dataclass(frozen=True, eq=False)
class QuantizedDense(QuantizedLinear, Dense):
    pass
