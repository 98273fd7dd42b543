"""What every target needs to wrap a program in the Relax functions that TVM's virtual machine calls."""

import json
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import ir, relax, tirx
from tvm.tirx import compilation_pipeline

from convchain.emit.tvm.codegen import photos, tir
from convchain.emit.tvm.planning.views import View
from convchain.emit.tvm.program import Storage
from convchain.ir.dims import substitute

# Our TIR is final as it is written. The stock passes would only spend seconds on it.
_PIPELINE = "convchain"
compilation_pipeline.register_tir_pipeline(
    _PIPELINE,
    lambda: (
        tirx.transform.MakePackedAPI(),
        compilation_pipeline.finalize_host_passes,
        tirx.transform.LowerIntrin,
    ),
)


class Callers:
    """Writes Relax functions that allocate tensors and pass them to TIR functions."""

    def __init__(self, storage: Storage) -> None:
        self.builder = relax.BlockBuilder()
        self.inputs, self.outputs = list(storage.plan.inputs.values()), list(storage.plan.outputs.values())
        self.labels = ir.StringImm(json.dumps(storage.labels))
        marks = {"main": 0, "profile": len(storage.labels) + 1}
        self.clocks = {name: View.dense((count, 2), "int64") for name, count in marks.items()}
        self._sizes = {name: ir.Var(name, "int64") for name in storage.typical_sizes}

    def parameters(self, views: Sequence[View]) -> list[relax.Var]:
        return [relax.Var(f"input_{n}", relax.TensorType(self._shape(x), x.dtype)) for n, x in enumerate(views)]

    def allocate(self, view: View) -> relax.Var:
        return self.builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(self._shape(view)), view.dtype, 0))

    def call(self, name: str, *arguments: Any, **options: Any) -> relax.Var:
        return self.builder.emit(ir.Call(relax.ExternFunc(name), list(arguments), **options))

    def give(self, results: Sequence[Any]) -> ir.GlobalVar:
        """Ends the function."""
        return self.builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))

    def compiled(self, module: ir.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
        lower = ir.transform.Sequential(
            [
                relax.transform.LowerAllocTensor(),
                relax.transform.LowerRuntimeBuiltin(),
                relax.transform.ComputePrimValue(),
                relax.transform.VMShapeLower(),
                relax.transform.AttachGlobalSymbol(),
            ]
        )
        with target:  # which is also where TVM's CUDA compiler looks for the architecture
            whole = lower(self.builder.get())
            whole.update(module)  # only now, so that the kernels stay private
            if [len(x.shape) for x in self.inputs] == [4]:
                whole[photos.NAME] = photos.resize_photo(target.host)
            return relax.build(whole, target, relax_pipeline=None, tir_pipeline=_PIPELINE)

    def _shape(self, view: View) -> list[tir.Value]:
        return [tir.index(substitute(dim, self._sizes)) for dim in view.shape]
