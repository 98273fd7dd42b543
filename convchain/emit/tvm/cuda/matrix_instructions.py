"""The tensor cores' instructions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from convchain.emit.tvm.codegen.tir import Pointer, Value
from convchain.emit.tvm.cuda.instructions import device_function

_HAS_WGMMA = "defined(__CUDA_ARCH_FEAT_SM90_ALL)"
_SWIZZLE_MODES = {8: 1, 4: 2}  # in a matrix descriptor, by the chunks of a line

# Each run of 8 lanes names the rows of one matrix of 8 by 16 bytes, and each lane gets 4 bytes of each matrix.
load = device_function(
    "load_matrices",
    "unsigned* a, const void* row",
    """
  unsigned address = (unsigned)__cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(address) : "memory");""",
)

_MMA_PARAMETERS = "float* c, const unsigned* a, const unsigned* b"


def _mma(shape: str, dtype: str) -> str:
    """A warp adds the product of 16 rows and 8 columns, 32 bytes deep, to 16 by 8 floats."""
    return f"""
  asm volatile("mma.sync.aligned.{shape}.row.col.f32.{dtype}.{dtype}.f32 "
               "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));"""


_TWO_MMAS_OF_TURING = """
#pragma unroll
  for (int k = 0; k < 2; ++k)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));"""

multiply_halves = device_function(
    "multiply_halves",
    _MMA_PARAMETERS,
    f"\n#if __CUDA_ARCH__ >= 800{_mma('m16n8k16', 'f16')}\n#else{_TWO_MMAS_OF_TURING}\n#endif",
)
multiply_bfloat16 = device_function("multiply_bfloat16", _MMA_PARAMETERS, _mma("m16n8k16", "bf16"))
multiply_tf32 = device_function("multiply_tf32", _MMA_PARAMETERS, _mma("m16n8k8", "tf32"))


def _split(name: str, upper: str, lower: str) -> Callable[..., Any]:
    body = f"""
  float whole = __int_as_float(*bits);
  *tf32 = (*bits + 0x1000u) & 0xffffe000u;
  float leading = __int_as_float(*tf32), rest = whole - leading;
  asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(*pair) : "f"({upper}), "f"({lower}));"""
    return device_function(name, "unsigned* tf32, unsigned* pair, const unsigned* bits", body)


# These round a float to TF32, and make a pair of bfloat16. The dot product of a left and a right pair is what the
# product of the TF32 parts leaves out: a b - a' b' = (a - a') b + a' (b - b').
split_left = _split("split_left", "rest", "leading")
split_right = _split("split_right", "whole", "rest")


def split_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What `split_right` does, with the bits of each result as a float32."""
    leading = ((weights.view("u4") + 0x1000) & 0xFFFFE000).view("f4")
    pairs = np.stack([(weights - leading).astype(bfloat16), weights.astype(bfloat16)], axis=-1)
    return leading, pairs.view("f4")[..., 0]


def _with_wgmma(name: str, parameters: str, body: str) -> Callable[..., Any]:
    """It does nothing on other GPUs."""
    return device_function(name, parameters, f"\n#if {_HAS_WGMMA}{body}\n#endif")


def _plain(name: str, instruction: str) -> Callable[..., Any]:
    return _with_wgmma(name, "", f'\n  asm volatile("{instruction};" ::: "memory");')


lacks_wgmma = device_function(
    "lacks_wgmma", "", f"\n#if {_HAS_WGMMA}\n  return 0;\n#else\n  return 1;\n#endif", "int32"
)
# `wgmma` reads shared memory by another path, which sees a thread's writes only after this fence.
publish_to_warpgroups = _plain("publish", "fence.proxy.async.shared::cta")
close_warpgroup_batch = _plain("close_products", "wgmma.commit_group.sync.aligned")


# The part of a matrix descriptor that says where the matrix lies. It counts chunks.
descriptor = device_function(
    "descriptor", "const void* shared", "\n  return (__cvta_generic_to_shared(shared) & 0x3ffff) >> 4;", "int32"
)


def start_warpgroup_product(
    sums: Pointer, rows: Pointer | Value, weights: Value, dtype: str, columns: int, chunks: int, adds: bool = True
) -> None:
    """Four warps multiply 64 rows by `columns`, two chunks deep. Unless it `adds`, the product replaces the sums.

    The rows are a descriptor, or registers as `mma` has them. Each line in shared memory has so many chunks.
    """
    count, layout = columns // 2, _SWIZZLE_MODES[chunks] << 62 | 8 * chunks << 32
    if in_registers := isinstance(rows, Pointer):
        parameter, operands, a = "const unsigned* a", _listed("r", "a", 4), _placeholders(count + 1, 4)
    else:
        parameter, operands, a = "unsigned a", f'"l"({layout:#x}ull | a)', f"%{count + 1}"
    # Neither matrix is negated. Nor is one transposed, which can be said only of 16-bit ones in shared memory.
    depth, options = (8, "1, 1") if dtype == "tf32" else (16, "1, 1, 0" if in_registers else "1, 1, 0, 0")
    body = f"""
  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{dtype}.{dtype} "
               "{_placeholders(0, count)}, {a}, %{count}, {adds:d}, {options};"
               : {_listed("+f", "c", count)} : "l"({layout:#x}ull | b), {operands} : "memory");"""
    name = f"start_{dtype}_{columns}_{chunks}_{in_registers:d}_{adds:d}"
    _with_wgmma(name, f"float* c, {parameter}, unsigned b", body)(sums, rows, weights)


def open_warpgroup_batch(sums: Pointer, count: int) -> None:
    _naming_sums("open_products", "wgmma.fence.sync.aligned", sums, count)


def await_warpgroup(sums: Pointer, count: int) -> None:
    _naming_sums("await_products", "wgmma.wait_group.sync.aligned 0", sums, count)


def _naming_sums(name: str, instruction: str, sums: Pointer, count: int) -> None:
    """So that the compiler moves no read or write of them across the instruction."""
    body = f'\n  asm volatile("{instruction};" : {_listed("+f", "c", count)} :: "memory");'
    _with_wgmma(f"{name}_{count}", "float* c", body)(sums)


def _placeholders(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + number}" for number in range(count)) + "}"


def _listed(constraint: str, array: str, count: int) -> str:
    return ", ".join(f'"{constraint}"({array}[{number}])' for number in range(count))
