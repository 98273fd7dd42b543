"""Wraps a program in the Relax functions that TVM's virtual machine calls: `main`, and `profile` for timing."""

import json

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
        tirx.transform.LowerIntrin,
    ),
)


def build(module: ir.IRModule, storage: Storage, target: tvm.target.Target) -> tvm.runtime.Executable:
    """`module` holds `network` and its kernels."""
    sizes = {name: ir.Var(name, "int64") for name in storage.typical_sizes}

    def shape(view: View) -> list[tir.Value]:
        return [tir.index(substitute(dim, sizes)) for dim in view.shape]

    def allocate(dims: list[tir.Value], dtype: str, device: int = 0) -> relax.Var:
        return builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(dims), dtype, device))

    host = 0 if target.kind.name == "llvm" else 1  # among the virtual machine's devices
    builder = relax.BlockBuilder()
    weights = relax.const(tvm.runtime.from_dlpack(storage.constants.take()))
    for name, marks in (("main", 0), ("profile", len(storage.labels) + 1)):
        views = storage.plan.inputs.values()
        inputs = [relax.Var(f"input_{n}", relax.TensorType(shape(view), view.dtype)) for n, view in enumerate(views)]
        with builder.function(name, inputs, pure=False):
            count = ir.Call(relax.ExternFunc("runtime.NumThreads"), [], ty_args=[ir.PrimType("int64")])
            threads = builder.emit(count)
            outputs = [allocate(shape(view), view.dtype) for view in storage.plan.outputs.values()]
            clock = allocate([tir.index(marks), tir.index(2)], "int64", host)
            builder.emit(ir.Call(relax.ExternFunc(ENTRY), [threads, *inputs, *outputs, weights, clock]))
            results = [clock, ir.StringImm(json.dumps(storage.labels))] if marks else outputs
            builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
    return compiled(builder.get(), module, target)


def compiled(callers: ir.IRModule, module: ir.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
    """`callers` are Relax functions that allocate tensors and pass them to the TIR functions in `module`."""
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
        whole = lower(callers)
    whole.update(module)  # only now, so that the kernels stay private
    return relax.build(whole, target, relax_pipeline=None, tir_pipeline=_PIPELINE)
