"""TVM's own pipeline, for targets that convchain has no kernels for."""

import tvm
from tvm import relax
from tvm.s_tir import dlight

from convchain.artifact.module_functions import MAIN
from convchain.errors import ConvchainError


def build(module: tvm.IRModule, target: tvm.target.Target) -> relax.VMExecutable:
    """Compile high-level Relax: fused operators, with TVM's generic schedules on a GPU."""
    # TVM's fusion fails on some chains of operators with symbolic extents.
    is_dynamic = bool(relax.analysis.defined_symbolic_vars(module[MAIN]))
    try:
        with tvm.transform.PassContext(disabled_pass=["FuseOps"] if is_dynamic else []):
            if target.kind.name == "metal":
                module = _scheduled_without_matrix_units(module, target)
            return relax.build(module, target, relax_pipeline=relax.get_default_pipeline(target))
    except (RuntimeError, ValueError) as error:  # such as a missing toolkit, or a target that this TVM leaves out
        cause = str(error).strip().splitlines()[0]
        raise ConvchainError(f"TVM's stock pipeline cannot build for {target.kind.name}: {cause}") from error


def _scheduled_without_matrix_units(module: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The stock steps less dlight's Matmul rule, which on Metal crashes the process."""
    rules = (dlight.gpu.GEMV(), dlight.gpu.Reduction(), dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())
    steps = [
        relax.backend.DispatchSortScan(),
        relax.get_pipeline("zero"),
        dlight.ApplyDefaultSchedule(*rules),
    ]
    with target:
        return tvm.transform.Sequential(steps)(module)
