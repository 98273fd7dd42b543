"""What a kernel is given while it is written: its tensors, weights and symbolic sizes."""

from collections.abc import Mapping

import numpy as np
from tvm import ir

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import View
from convchain.ir import Dim
from convchain.ir.dims import substitute


class Kernel:
    """Each tensor becomes a parameter, so that layers of one shape share their code.

    Ask for tensors and constants before the first loop, so that they are in scope everywhere.
    """

    def __init__(self, step: Step, typical_sizes: Mapping[str, int]) -> None:
        self.step = step
        self.sizes = {name: ir.Var(f"size_{number}", "int64") for number, name in enumerate(typical_sizes)}
        self.arguments: list[tuple[ir.Var, View]] = []
        self._typical_sizes = typical_sizes

    def dim(self, dim: Dim) -> Index:
        return tir.let(substitute(dim, self.sizes))

    def typical(self, dim: Dim) -> int:
        """The value to tune for."""
        return substitute(dim, self._typical_sizes)

    def tensor(self, view: View) -> Tensor:
        parameter = tir.address_parameter(f"tensor_{len(self.arguments)}", view.dtype)
        self.arguments.append((parameter, view))
        shape, strides = ([self.dim(dim) for dim in dims] for dims in (view.shape, view.strides))
        return Tensor(Pointer.to(parameter, view.dtype), shape, strides)

    def constant(self, value: np.ndarray) -> Pointer:
        return self.tensor(View.of(value)).pointer
