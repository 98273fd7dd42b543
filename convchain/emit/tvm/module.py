"""What every target needs to wrap a program in the Relax functions that TVM's virtual machine calls."""

import json
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import ir, relax

from convchain.artifact.module_functions import MAIN, PROFILE, RESIZE_PHOTO
from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import photos, tir
from convchain.emit.tvm.planning.views import View
from convchain.emit.tvm.program import Storage
from convchain.ir.dims import substitute


class RelaxWriter:
    """Writes Relax functions that allocate tensors and pass them to TIR functions."""

    def __init__(self, storage: Storage) -> None:
        self.builder = relax.BlockBuilder()
        self.inputs, self.outputs = list(storage.plan.inputs.values()), list(storage.plan.outputs.values())
        self.labels = ir.StringImm(json.dumps(storage.labels))
        timestamps = {MAIN: 0, PROFILE: len(storage.labels) + 1}
        self.clocks = {name: View.dense((count, 2), "int64") for name, count in timestamps.items()}
        self._sizes = {name: ir.Var(name, "int64") for name in storage.typical_sizes}

    def parameters(self, views: Sequence[View]) -> list[relax.Var]:
        return [relax.Var(f"input_{n}", relax.TensorType(self._shape(x), x.dtype)) for n, x in enumerate(views)]

    def allocate(self, view: View) -> relax.Var:
        return self.builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(self._shape(view)), view.dtype, 0))

    def call(self, name: str, *arguments: Any, **options: Any) -> relax.Var:
        return self.builder.emit(ir.Call(relax.ExternFunc(name), list(arguments), **options))

    def finish(self, results: Sequence[Any]) -> ir.GlobalVar:
        """Ends the current function, which returns `results`."""
        return self.builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))

    def compiled(self, module: ir.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
        """Builds the Relax functions that were written together with `module`, which holds the TIR."""
        if [len(x.shape) for x in self.inputs] == [4]:
            module[RESIZE_PHOTO] = photos.resize_photo(target.host)
        return internals.build(self.builder.get(), module, target)

    def _shape(self, view: View) -> list[tir.Value]:
        return [tir.index(substitute(dim, self._sizes)) for dim in view.shape]
