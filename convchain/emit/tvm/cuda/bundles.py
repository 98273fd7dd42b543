"""The kernel of a bundle. Each chain gets blocks of its own, and each block runs all the chain's steps on its rows."""

from collections.abc import Sequence
from functools import partial

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.pointwise import Pointwise
from convchain.emit.tvm.codegen.tir import Index, Pointer
from convchain.emit.tvm.cuda import elementwise, top_k
from convchain.emit.tvm.cuda.block import MAX_THREADS, prefetched
from convchain.emit.tvm.cuda.epilogue import Finish, VectorEpilogue
from convchain.emit.tvm.cuda.instructions import barrier
from convchain.emit.tvm.cuda.kernel import BLOCK, INDEX_TYPE, Context, CudaKernel, Writer, holding
from convchain.emit.tvm.cuda.schedule import Bundle, Chain
from convchain.ir import Dim, ops
from convchain.ir.dims import ceil_div, substitute, volume

_LOADS_TOGETHER = 4


def writer(bundle: Bundle, context: Context) -> Writer:
    widest = max((_widest_row(chain, context) for chain in bundle.chains if len(chain.steps) > 1), default=0)
    threads = MAX_THREADS if widest > BLOCK * _LOADS_TOGETHER else BLOCK

    def blocks(chain: Chain) -> Dim:
        """Only writing a chain tells how many blocks it needs, so this is a dry run."""
        dry_run = CudaKernel(bundle, context)
        dry_run.threads = threads
        tir.function(partial(_write_chain, dry_run, chain), INDEX_TYPE)
        return dry_run.blocks

    return partial(_write, chains=[(chain, blocks(chain)) for chain in bundle.chains], threads=threads)


def _write(kernel: CudaKernel, chains: Sequence[tuple[Chain, Dim]], threads: int) -> None:
    kernel.threads, kernel.resident_blocks = threads, min(kernel.resident_blocks, MAX_THREADS // threads)
    kernel.shared(0, "uint8")  # declares it where all chains see it
    block, shared_bytes = kernel.block, 0
    start: Dim = 0
    for chain, count in chains:
        kernel.block, kernel.shared_bytes = tir.let(block - kernel.dim(start)), 0
        for _ in tir.when(tir.within(kernel.block, kernel.dim(count))):
            _write_chain(kernel, chain)
        start, shared_bytes = start + count, max(shared_bytes, kernel.shared_bytes)
    kernel.block, kernel.blocks, kernel.shared_bytes = block, start, shared_bytes


def _write_chain(kernel: CudaKernel, chain: Chain) -> None:
    if len(chain.steps) == 1:
        (kernel.step,) = chain.steps
        return elementwise.write(kernel)

    rows, shared_bytes = _rows_per_block(kernel, chain), 0
    kernel.blocks = ceil_div(volume(chain.rows), rows)
    # A thread with several rows loads ahead, and past the end it reads the last row, which another thread writes.
    is_scalar = all(volume(step.out.shape[chain.axes :]) == 1 for step in chain.steps)
    has_thread_per_row = is_scalar and rows <= kernel.threads
    for number, step in enumerate(chain.steps):
        if number and not has_thread_per_row:
            barrier()  # which also lets the block see what it wrote to global memory
        kernel.step, kernel.shared_bytes = step, 0
        if isinstance(step.op, ops.TopK):
            top_k.write_row(kernel, step.main_inputs[0], step.out, step.op.k)
        else:
            _write_map(kernel, rows * volume(step.out.shape[chain.axes :]))
        shared_bytes = max(shared_bytes, kernel.shared_bytes)
    kernel.shared_bytes = shared_bytes


def _write_map(kernel: CudaKernel, share: Dim) -> None:
    """Each block computes `share` results, in row-major order."""
    work = Pointwise(kernel, 1, order=range(len(kernel.step.out.shape)))
    epilogue, shape = VectorEpilogue(kernel, work.results, 1), [kernel.dim(extent) for extent in work.shape]

    def begin(number: Index) -> tuple[Finish, Pointer | None]:
        place = tir.unravel(number, shape)
        return epilogue.begin(place), holding(work.main(place, 1)) if kernel.step.op else None

    first = tir.let(kernel.block * kernel.dim(share))
    stop = tir.let(first + tir.smaller(kernel.dim(share), kernel.dim(volume(work.shape)) - first))
    together = min(ceil_div(kernel.typical(share), kernel.threads), _LOADS_TOGETHER)
    for _, (finish, main) in prefetched(first + kernel.thread, stop, kernel.threads, begin, together):
        finish(main)


def _rows_per_block(kernel: CudaKernel, chain: Chain) -> int:
    """A thread takes one result of the widest step, or several where there are enough to fill the GPU."""
    if any(isinstance(step.op, ops.TopK) for step in chain.steps):
        return 1
    widest = _widest_row(chain, kernel.context)
    per_thread = min(ceil_div(widest * kernel.typical(volume(chain.rows)), kernel.gpu.threads), _LOADS_TOGETHER)
    return max(per_thread * kernel.threads // widest, 1)


def _widest_row(chain: Chain, context: Context) -> int:
    views = (step.main_inputs[0] if isinstance(step.op, ops.TopK) else step.out for step in chain.steps)
    return max(substitute(volume(view.shape[chain.axes :]), context.typical_sizes) for view in views)
