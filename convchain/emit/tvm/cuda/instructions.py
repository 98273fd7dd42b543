"""The instructions that TIR has no words for. Each is a few lines of CUDA that TVM pastes above the kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Condition, Index, Pointer, Value

_WORDS = {4: "unsigned", 8: "uint2", 16: "uint4"}
_C_TYPES = {"void": "void", "float32": "float", "handle": "void*", "int32": "int", "int64": "long long"}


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

# From sm_90 on. It asks for a multiple of 16 bytes, and does not wait.
prefetch = device_function(
    "prefetch",
    "const void* memory, int size",
    '\n  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(memory), "r"(size));',
)

# These give their argument back. The compiler cannot see through them, so it keeps the value in a register instead of
# working it out again wherever it is used.
in_register = device_function("in_register", "int x", '\n  asm("mov.b32 %0, %0;" : "+r"(x));\n  return x;', "int32")
_address_in_register = device_function(
    "address_in_register",
    "void* x",
    '\n  asm volatile("mov.b64 %0, %0;" : "+l"(x));\n  __builtin_assume(__isGlobal(x));\n  return x;',
    "handle",
)


def held_pointer(memory: Pointer) -> Pointer:
    """The same place in global memory as a whole address, to which the GPU adds an offset in one instruction."""
    return Pointer.to(tirx.reinterpret(memory.address.ty, _address_in_register(memory)), memory.dtype)


# For a number that all lanes share. The compiler then knows so, and uses the warp's uniform registers.
uniform = device_function("uniform", "int x", "\n  return __shfl_sync(0xffffffffu, x, 0);", "int32")
# It gives its argument back, and saves the correction that dividing a negative number needs.
not_negative = device_function("not_negative", "int x", "\n  __builtin_assume(x >= 0);\n  return x;", "int32")

nanoseconds = device_function(
    "nanoseconds",
    "",
    """
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;""",
    "int64",
)
