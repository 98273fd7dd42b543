"""Makes float32 arithmetic mean on a GPU what it means elsewhere.

TVM compiles all CUDA with `--use_fast_math`. That would make 6 / 3 a hair under 2, so that a resize picks the wrong
cell, and give NaN for every power of a negative number.
"""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Value
from convchain.emit.tvm.codegen.vector_math import at_most
from convchain.emit.tvm.cuda.instructions import device_function
from convchain.ir import ops


def _builtin(name: str, returns: str = "float32") -> Callable[..., Value]:
    return lambda *arguments: tirx.call_pure_extern(returns, name, *arguments)


_fast_exp, _fast_quotient = _builtin("__expf"), _builtin("__fdividef")


def _sigmoid(x: Value) -> Value:
    return _fast_quotient(tir.splat(1.0, 1), _fast_exp(at_most(-x, 80)) + 1.0)


def _mish(x: Value) -> Value:
    power = tir.let(_fast_exp(at_most(x, 20)))
    ratio = tir.let(power * (power + 2.0))
    return x * _fast_quotient(ratio, ratio + 2.0)


# These follow most convolutions, and the hardware's approximations are good to about 1e-6 for them.
ACTIVATIONS: dict[type, Callable[..., Value]] = {ops.Sigmoid: _sigmoid, ops.Mish: _mish}

_power = device_function(
    "power",
    "float x, float y",
    """
  float magnitude = y == 0.0f || fabsf(x) == 1.0f ? 1.0f : exp2f(y * log2f(fabsf(x)));
  if (!(x < 0.0f)) return magnitude;
  if (y != floorf(y)) return __int_as_float(0x7fffffff);
  return y * 0.5f == floorf(y * 0.5f) ? magnitude : -magnitude;""",
    "float32",
)


def _keeping_nan(name: str, comparison: str) -> Callable[..., Value]:
    """Unlike CUDA's own max and min, it keeps a NaN in `b`, as the shared epilogue expects."""
    body = f"""
#if __CUDA_ARCH__ >= 800
  asm("{name}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a {comparison} b ? a : b;
#endif"""
    return device_function(name, "float a, float b", body, "float32")


_OPERATORS = {tirx.Div: _builtin("__fdiv_rn"), tirx.Max: _keeping_nan("max", ">"), tirx.Min: _keeping_nan("min", "<")}
# By name and result. TVM would reinterpret a number through its address, which a literal lacks.
_FUNCTIONS = {
    ("sqrt", "float32"): _builtin("__fsqrt_rn"),
    ("pow", "float32"): _power,
    ("reinterpret", "float32"): _builtin("__int_as_float"),
    ("reinterpret", "int32"): _builtin("__float_as_int", "int32"),
}


def made_strict(body: tirx.Stmt) -> tirx.Stmt:
    def operator(value: Any) -> Value:
        return _OPERATORS[type(value)](value.a, value.b) if _dtype(value) == "float32" else value

    def call(value: Any) -> Value:
        function = _FUNCTIONS.get((value.op.name.rpartition(".")[2], _dtype(value)))
        return function(*value.args) if function else value

    return tvm_ffi.structural_map(body, [(tuple(_OPERATORS), operator), (ir.Call, call)])


def _dtype(value: Value) -> str:
    return str(getattr(value.ty, "dtype", ""))
