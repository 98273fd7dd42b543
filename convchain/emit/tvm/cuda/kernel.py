"""What a CUDA kernel is given while it is written: its place in the grid, shared memory and vector access."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.kernel import Kernel
from convchain.emit.tvm.codegen.tir import Index, Pointer, Value
from convchain.emit.tvm.cuda import arithmetic, instructions
from convchain.emit.tvm.cuda.gpu import VECTOR_BYTES, Gpu
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.views import Buffer, View
from convchain.ir import Dim
from convchain.ir.dims import ceil_div, exact_quotient, volume

# Indices are 32 bits wide, since a GPU takes several instructions for each step of wider ones.
INDEX_TYPE = "int32"
MAX_ELEMENTS = 2**31 - 2**20  # with room for the threads past the end
BLOCK = 256  # threads, for kernels with no reason to choose
_SWIZZLE_SPAN = 1024  # bytes; `wgmma` swizzles by address, so shared memory must start on a multiple


@dataclass(frozen=True)
class Context:
    """What all kernels of a program have in common."""

    gpu: Gpu
    typical_sizes: Mapping[str, int]
    unaligned: Collection[Buffer] = ()  # the caller's own, which may start anywhere

    def widest(self, view: View, limit: int = VECTOR_BYTES) -> int:
        """How many elements along the last axis, up to `limit`, one instruction can move wherever it starts."""
        if view.strides[-1] != 1 or view.buffer in self.unaligned:
            return 1
        width = VECTOR_BYTES // view.buffer.item_size
        while width > limit or not all(divides(width, step) for step in (view.offset, *view.strides[:-1])):
            width //= 2
        return width


class CudaKernel(Kernel):
    """Grids and blocks have one axis each, which has no small limit on its length."""

    def __init__(self, step: Step, context: Context) -> None:
        super().__init__(step, context.typical_sizes)
        self.context, self.gpu = context, context.gpu
        self.sizes = {name: ir.Var(size.name, INDEX_TYPE) for name, size in self.sizes.items()}
        self.block, self.thread = ir.Var("block", INDEX_TYPE), ir.Var("thread", INDEX_TYPE)
        self.blocks: Dim = 1
        self.threads = BLOCK
        self.resident_blocks = 2  # how many the compiler must leave registers for, on one multiprocessor
        self.shared_bytes = 0
        self.method = ""  # for a profile
        self._shared: Value = None
        self._has_awaited = False

    def written_by(self, write: Writer) -> tirx.PrimFunc:
        block, thread = self.block, self.thread

        def write_body() -> None:
            # The call also hides their ranges from TVM, whose analysis would multiply those by strides and overflow.
            self.block, self.thread = (tir.let(instructions.not_negative(index)) for index in (block, thread))
            write(self)

        body = arithmetic.made_strict(tir.function(write_body, INDEX_TYPE).body)
        if self.gpu.overlaps_kernels and not self._has_awaited:
            body = tirx.SeqStmt([tir.function(self.await_inputs).body, body])
        # The host passes the real number of blocks at each launch.
        for variable, tag, extent in ((thread, "threadIdx.x", self.threads), (block, "blockIdx.x", MAX_ELEMENTS)):
            axis = tirx.IterVar(ir.Range(0, extent), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", extent, body)
        parameters = [*(parameter for parameter, _ in self.arguments), *self.sizes.values()]
        return tirx.PrimFunc(parameters, body).with_attr("tirx.launch_bounds_min_blocks_per_sm", self.resident_blocks)

    def await_inputs(self) -> None:
        """The kernel before may run until here, so touch only constants earlier. A kernel starts so by default."""
        self._has_awaited = True
        if self.gpu.overlaps_kernels:
            instructions.await_previous_kernel()
            instructions.admit_next_kernel()

    def shared(self, count: int, dtype: str, reuse: bool = False) -> Pointer:
        """Shared memory, after all that was asked for before, or with `reuse` in its place."""
        if self._shared is None:
            self._shared = T.alloc_buffer((1,), "uint8", scope="shared.dyn", align=_SWIZZLE_SPAN, layout=None).data
        start = 0 if reuse else self.shared_bytes + -self.shared_bytes % VECTOR_BYTES
        self.shared_bytes = max(self.shared_bytes, start + count * np.dtype(dtype).itemsize)
        return Pointer.to(tir.byte_address(self._shared, start, dtype), dtype)

    def each(self, shape: Sequence[Dim]) -> Iterator[list[Index]]:
        """Launch one thread for each place in `shape`, with neighbouring threads along its last axis."""
        count = volume(shape)
        self.blocks = ceil_div(count, self.threads)
        number = tir.let(self.block * self.threads + self.thread)
        for _ in tir.when(number < self.dim(count)):
            yield tir.unravel(number, [self.dim(extent) for extent in shape])


type Writer = Callable[[CudaKernel], None]


class Vectors:
    """A tensor that is moved to and from registers `width` elements at a time, along its last axis.

    Each run starts at a multiple of `width`. What lies past the end of the axis reads as 0, and is not written.
    """

    def __init__(self, kernel: CudaKernel, view: View, width: int) -> None:
        self.tensor, self.dtype, self.width = kernel.tensor(view), view.dtype, width
        self._piece = kernel.context.widest(view, width)
        self._is_ragged = not divides(width, view.shape[-1])

    @classmethod
    def of_table(cls, kernel: CudaKernel, table: np.ndarray, width: int) -> Vectors:
        """A constant matrix, with its rows padded to whole runs."""
        return cls(kernel, View.of(np.pad(table, [(0, 0), (0, -table.shape[1] % width)])), width)

    def read(self, coordinates: Sequence[Index]) -> Pointer:
        registers = zeros(self.width, self.dtype) if self._is_ragged else Pointer.local(self.width, self.dtype)
        self._move(instructions.load, registers, coordinates)
        return registers

    def write(self, coordinates: Sequence[Index], registers: Pointer) -> None:
        self._move(instructions.store, registers, coordinates)

    def _move(self, move: Callable, registers: Pointer, coordinates: Sequence[Index]) -> None:
        memory, step = pinned(self.tensor.at(coordinates)), self.tensor.strides[-1]
        left = tir.let(self.tensor.shape[-1] - coordinates[-1]) if self._is_ragged else self.width
        for _ in tir.when(left >= self.width):
            for start in unrolled(self.width // self._piece):
                move(registers + start * self._piece, memory + start * self._piece * step, self._piece)
        for _ in tir.when(left < self.width):
            for lane in unrolled(self.width - 1):
                for _ in tir.when(lane < left):
                    move(registers + lane, memory + lane * step, 1)


def divides(divisor: int, dim: Dim) -> bool:
    return exact_quotient(dim, divisor) is not None


def pinned(pointer: Pointer) -> Pointer:
    """The same place, with its offset computed here, once."""
    return Pointer(pointer.buffer, pointer.dtype, tir.let(pointer.offset))


def at_byte(pointer: Pointer, offset: Index, dtype: str | None = None) -> Pointer:
    """Shared memory's instructions add two offsets in bytes for nothing, but need another to scale one."""
    return Pointer.to(tir.byte_address(pointer.address, offset, dtype or pointer.dtype), dtype or pointer.dtype)


def unrolled(count: int) -> Iterator[Index]:
    """A loop that the CUDA compiler unrolls, so that arrays indexed by it stay in registers."""
    if count < 2:
        yield from range(count)
        return
    with T.unroll(0, count) as index:
        yield index


def rolled(count: Index, start: int = 0) -> Iterator[Index]:
    """A loop whose body is too long to be worth repeating."""
    if isinstance(count, int) and count < 2:
        yield from range(start, start + count)
        return
    with T.serial(start, start + count, unroll=False) as index:
        yield index


def holding(value: Value) -> Pointer:
    register = Pointer.local(1, str(value.ty.dtype))
    register.store(value)
    return register


def zeros(count: int, dtype: str = "float32") -> Pointer:
    clear(registers := Pointer.local(count, dtype), count)
    return registers


def clear(registers: Pointer, count: int) -> None:
    for at in unrolled(count):
        (registers + at).store(0)


def accumulate(totals: Pointer, terms: Pointer, count: int) -> None:
    for at in unrolled(count):
        (totals + at).store((totals + at).load() + (terms + at).load())
