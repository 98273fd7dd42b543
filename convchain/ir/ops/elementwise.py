"""Ops that work on each element alone, with NumPy's broadcasting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from convchain.ir.dims import Dim
from convchain.ir.dtypes import ANY, BOOLEANS, NUMBERS
from convchain.ir.graph import Op, TensorType
from convchain.ir.ops.checks import broadcast_equalities, broadcast_shape, common_dtype


@dataclass(frozen=True)
class Elementwise(Op):
    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(broadcast_shape([x.shape for x in inputs]), self.result_dtype(*inputs))

    def equalities(self, *inputs: TensorType) -> Iterable[tuple[Dim, Dim]]:
        return broadcast_equalities([x.shape for x in inputs])

    def result_dtype(self, *inputs: TensorType) -> str:
        return common_dtype(inputs)


class Arithmetic(Elementwise):
    """Integers wrap around when they overflow."""

    input_dtypes = (NUMBERS,)


class Comparison(Arithmetic):
    discontinuous = True

    def result_dtype(self, *inputs: TensorType) -> str:
        common_dtype(inputs)
        return "bool"


class Add(Arithmetic):
    evaluate = staticmethod(np.add)


class Sub(Arithmetic):
    evaluate = staticmethod(np.subtract)


class Mul(Arithmetic):
    evaluate = staticmethod(np.multiply)


class Div(Elementwise):
    evaluate = staticmethod(np.divide)


class Pow(Elementwise):
    evaluate = staticmethod(np.power)


class Max(Elementwise):
    evaluate = staticmethod(np.maximum)


class Min(Elementwise):
    evaluate = staticmethod(np.minimum)


class Greater(Comparison):
    evaluate = staticmethod(np.greater)


class Equal(Comparison):
    evaluate = staticmethod(np.equal)


class Where(Elementwise):
    """`condition, a, b` gives `a` where the condition holds, else `b`."""

    input_dtypes = (BOOLEANS, NUMBERS)

    def evaluate(self, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)

    def result_dtype(self, *inputs: TensorType) -> str:
        return common_dtype(inputs[1:])


@dataclass(frozen=True)
class Cast(Elementwise):
    """Floats become integers by rounding toward zero."""

    dtype: str

    input_dtypes = (ANY,)

    def result_dtype(self, *inputs: TensorType) -> str:
        return self.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.dtype)


class Abs(Elementwise):
    evaluate = staticmethod(np.abs)


class Exp(Elementwise):
    evaluate = staticmethod(np.exp)


class Log(Elementwise):
    evaluate = staticmethod(np.log)


class Sqrt(Elementwise):
    evaluate = staticmethod(np.sqrt)


class Floor(Elementwise):
    discontinuous = True
    evaluate = staticmethod(np.floor)


class Round(Elementwise):
    """To the nearest whole number, and from halfway to the even one."""

    discontinuous = True
    evaluate = staticmethod(np.rint)


class Tanh(Elementwise):
    evaluate = staticmethod(np.tanh)


class Erf(Elementwise):
    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.vectorize(math.erf, otypes=[x.dtype])(x)


class Sigmoid(Elementwise):
    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x))


class Softplus(Elementwise):
    """log(1 + exp(x)), without overflow."""

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


class Mish(Elementwise):
    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x * np.tanh(Softplus().evaluate(x))


@dataclass(frozen=True)
class LeakyRelu(Elementwise):
    """`x` if positive, else `slope * x`. A slope of 0 is the plain ReLU."""

    slope: float = 0.0

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0) + np.minimum(x, 0) * self.slope if self.slope else np.maximum(x, 0)


class PRelu(Elementwise):
    """LeakyRelu whose slopes are a second input, which must broadcast to the shape of the first."""

    def equalities(self, *inputs: TensorType) -> Iterable[tuple[Dim, Dim]]:
        stretched = zip(inputs[0].shape[::-1], self.infer(*inputs).shape[::-1], strict=False)
        return [*super().equalities(*inputs), *stretched, (inputs[0].rank, max(x.rank for x in inputs))]

    def evaluate(self, x: np.ndarray, slope: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0) + np.minimum(x, 0) * slope


@dataclass(frozen=True)
class Elu(Elementwise):
    alpha: float = 1.0

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0) + np.expm1(np.minimum(x, 0)) * self.alpha


@dataclass(frozen=True)
class Clip(Elementwise):
    low: float
    high: float

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.low, self.high)
