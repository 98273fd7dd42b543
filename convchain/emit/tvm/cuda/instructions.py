"""The instructions that TIR has no words for. Each is a few lines of CUDA that TVM pastes above the kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm import tir
from convchain.emit.tvm.tir import Condition, Index, Pointer, Value

_WORDS = {4: "unsigned", 8: "uint2", 16: "uint4"}
_C_TYPES = {"void": "void", "float32": "float", "int64": "long long"}


def device_function(name: str, parameters: str, body: str, returns: str = "void") -> Callable[..., Any]:
    """Calling the result emits a call, or gives its value if it has one. Pointers are passed as addresses."""
    name = f"convchain_{name}"
    source = f"\n__device__ __forceinline__ {_C_TYPES[returns]} {name}({parameters}) {{{body}\n}}\n"

    def call(*arguments: Any) -> Any:
        values = (x.address if isinstance(x, Pointer) else x for x in arguments)
        result = cuda_func_call(name, *values, source_code=source, return_type=returns)
        return T.evaluate(result) if returns == "void" else result

    return call


def barrier() -> None:
    T.evaluate(tirx.call_intrin("void", "tirx.tvm_storage_sync", "shared"))


def atomic(operation: str, place: Pointer, value: Index) -> Value:
    """`operation` is Add, Max or Or, on an int32. Gives the value before."""
    return tir.let(tirx.call_extern("int32", f"atomic{operation}", place.address, value))


def load(registers: Pointer, memory: Pointer, count: int) -> None:
    """`count` elements in one instruction. `memory` must be aligned to their size."""
    if not (word := _WORDS.get(size := count * np.dtype(memory.dtype).itemsize)) or count == 1:
        return _one_by_one(registers, memory, count)
    body = f"\n  {word} word = *(const {word}*)memory;\n  memcpy(registers, &word, {size});"
    device_function(f"load_{size}", "void* registers, const void* memory", body)(registers, memory)


def store(registers: Pointer, memory: Pointer, count: int) -> None:
    """The reverse of `load`."""
    if not (word := _WORDS.get(size := count * np.dtype(memory.dtype).itemsize)) or count == 1:
        return _one_by_one(memory, registers, count)
    body = f"\n  {word} word;\n  memcpy(&word, registers, {size});\n  *({word}*)memory = word;"
    device_function(f"store_{size}", "const void* registers, void* memory", body)(registers, memory)


def _one_by_one(target: Pointer, source: Pointer, count: int) -> None:
    for at in range(count):
        (target + at).store((source + at).live)


def start_copy(shared: Pointer, memory: Pointer, is_real: Condition) -> None:
    """From sm_80 on: 16 bytes, or zeros in their place. They arrive by the `await_copies` that covers them."""
    _start_copy(shared, memory, tir.select(is_real, tir.index(16), tir.index(0)))


def await_copies(batches_left: int) -> None:
    """Wait for all but this thread's latest batches."""
    body = f'\n  asm volatile("cp.async.wait_group {batches_left};" ::: "memory");'
    device_function(f"await_copies_{batches_left}", "", body)()


_start_copy = device_function(
    "start_copy",
    "void* shared, const void* memory, int size",
    """
  unsigned address = (unsigned)__cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(address), "l"(memory), "r"(size) : "memory");""",
)

close_batch_of_copies = device_function("close_batch", "", '\n  asm volatile("cp.async.commit_group;" ::: "memory");')

# From sm_90 on. The first returns once the kernel before has ended, and its results can be read.
await_previous_kernel = device_function("await_kernel", "", '\n  asm volatile("griddepcontrol.wait;" ::: "memory");')
admit_next_kernel = device_function("admit_kernel", "", '\n  asm volatile("griddepcontrol.launch_dependents;");')

# Each run of 8 lanes names the rows of one 8 by 8 matrix of halves, and each lane gets two halves of each matrix.
load_matrices = device_function(
    "load_matrices",
    "unsigned* a, const void* row",
    """
  unsigned address = (unsigned)__cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(address) : "memory");""",
)

# A warp adds the product of 16 by 16 and 16 by 8 halves to 16 by 8 floats.
multiply_matrices = device_function(
    "multiply_matrices",
    "float* c, const unsigned* a, const void* halves",
    """
  unsigned b[2];
  memcpy(b, halves, 8);
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int k = 0; k < 2; ++k)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
#endif""",
)

nanoseconds = device_function(
    "nanoseconds",
    "",
    """
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;""",
    "int64",
)
