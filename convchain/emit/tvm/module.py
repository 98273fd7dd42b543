"""Wraps a program in the Relax function `main`, which is what TVM's virtual machine calls."""

import tvm
from tvm import ir, relax, tirx
from tvm.tirx import compilation_pipeline

from convchain.emit.tvm import tir
from convchain.emit.tvm.program import ENTRY, Storage
from convchain.emit.tvm.views import View
from convchain.ir.dims import substitute

# Our TIR is final as it is written. The stock passes would only spend seconds on it.
_PIPELINE = "convchain"
compilation_pipeline.register_tir_pipeline(
    _PIPELINE,
    lambda: (
        tirx.transform.MakePackedAPI(),
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes,
    ),
)


def build(module: ir.IRModule, storage: Storage, target: tvm.target.Target) -> tvm.runtime.Executable:
    """`module` holds `network` and its kernels."""
    sizes = {name: ir.Var(name, "int64") for name in storage.typical_sizes}

    def shape(view: View) -> list[tir.Value]:
        return [tir.index(substitute(dim, sizes)) for dim in view.shape]

    views = storage.plan.inputs.values()
    inputs = [relax.Var(f"input_{n}", relax.TensorType(shape(view), view.dtype)) for n, view in enumerate(views)]
    weights = relax.const(tvm.runtime.from_dlpack(storage.constants.take()))
    builder = relax.BlockBuilder()
    with builder.function("main", inputs, pure=False):
        threads = builder.emit(ir.Call(relax.ExternFunc("runtime.NumThreads"), [], ty_args=[ir.PrimType("int64")]))
        outputs = [
            builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape(view)), view.dtype, 0))
            for view in storage.plan.outputs.values()
        ]
        builder.emit(ir.Call(relax.ExternFunc(ENTRY), [threads, *inputs, *outputs, weights]))
        builder.emit_func_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
    lower = ir.transform.Sequential(
        [
            relax.transform.LowerAllocTensor(),
            relax.transform.LowerRuntimeBuiltin(),
            relax.transform.ComputePrimValue(),
            relax.transform.VMShapeLower(),
            relax.transform.AttachGlobalSymbol(),
        ]
    )
    with target:
        whole = lower(builder.get())
    whole.update(module)  # only now, so that the kernels stay private
    return relax.build(whole, target, relax_pipeline=None, tir_pipeline=_PIPELINE)
