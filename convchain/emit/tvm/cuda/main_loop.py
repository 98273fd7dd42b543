"""The loop over a tile's depth, and the sum over its slices."""

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Condition, Index, Pointer
from convchain.emit.tvm.cuda import instructions
from convchain.emit.tvm.cuda.fetching import RowFetcher, WeightFetcher
from convchain.emit.tvm.cuda.kernel import CudaKernel, accumulate, at_byte, holding, rolled, unrolled
from convchain.emit.tvm.cuda.multipliers import Multiplier
from convchain.emit.tvm.cuda.tiles import Product
from convchain.ir.dims import ceil_div

FLOATS = 4  # in a vector


def run(
    kernel: CudaKernel, product: Product, multiplier: Multiplier, rows: RowFetcher, weights: WeightFetcher, first: Index
) -> None:
    """From iteration `first`. Shared memory is a ring of stages: one is multiplied while the others are filled."""
    tile, is_asynchronous = multiplier.tile, kernel.gpu.copies_asynchronously
    most, in_all = tile.iterations(product), ceil_div(product.depth, tile.depth)
    is_even = most * tile.splits == in_all
    count = most if is_even else tir.let(tir.smaller(most, in_all - first))
    stages, ahead = min(tile.stages, most), min(tile.stages - 1, most)
    memory = kernel.shared(stages * tile.stage_bytes, "uint8")

    def stage(offset: Index) -> tuple[Pointer, Pointer]:
        start = at_byte(memory, offset, product.dtype)
        return start, start + tile.rows * tile.depth

    def close_batch() -> None:
        if is_asynchronous:
            instructions.close_batch_of_copies()

    def exists(iteration: Index) -> Condition:
        return is_even or iteration < count

    for iteration in rolled(ahead):
        weights.start(iteration, stage(iteration * tile.stage_bytes)[1], exists(iteration))
    kernel.await_inputs()
    for iteration in rolled(ahead):
        rows.start(tir.let(first + iteration), stage(iteration * tile.stage_bytes)[0], exists(iteration))
        close_batch()

    current, free = holding(tir.index(0)), holding(tir.index(ahead * tile.stage_bytes))
    for coming in rolled(count, start=ahead):  # the iteration that is fetched during this one
        a, b = stage(offset := current.load())
        rows.finish(a)
        weights.finish(b)
        if is_asynchronous:
            instructions.await_copies(ahead - 1)
        multiplier.publish()
        instructions.barrier()  # this stage has arrived, and all are done with the one before
        multiplier.begin(a, b)
        if ahead < most:  # past the end this fetches zeros, since a branch would keep it from overlapping
            next_a, next_b = stage(free.load())
            rows.start(tir.let(first + coming), next_a, coming < count)
            weights.start(coming, next_b, coming < count)
        close_batch()
        multiplier.multiply(a, b)
        free.store(offset)
        current.store(tir.select(offset < (stages - 1) * tile.stage_bytes, offset + tile.stage_bytes, tir.index(0)))
    multiplier.finish()
    if is_asynchronous:
        instructions.await_copies(0)
    if tile.slices > 1:
        _add_slices(kernel, multiplier)


def add_vectors(total: Pointer, first: Pointer, count: int, spacing: Index) -> None:
    """In a fixed order, so that results are the same on every run."""
    for number in unrolled(count):
        instructions.load(term := Pointer.local(FLOATS), first + number * spacing, FLOATS)
        accumulate(total, term, FLOATS)


def _add_slices(kernel: CudaKernel, multiplier: Multiplier) -> None:
    """Into the first slice's accumulators, by way of shared memory."""
    tile, own = multiplier.tile, multiplier.accumulators
    threads, size = tile.threads // tile.slices, tile.rows * tile.columns
    _, member = tir.unravel(kernel.thread, [tile.slices, threads])
    memory = kernel.shared((tile.slices - 1) * size, "float32", reuse=True) + member * FLOATS
    instructions.barrier()
    for _ in tir.when(multiplier.slice > 0):
        for vector in unrolled(tile.accumulators // FLOATS):
            place = memory + (multiplier.slice - 1) * size + vector * threads * FLOATS
            instructions.store(own + vector * FLOATS, place, FLOATS)
    instructions.barrier()
    for _ in tir.when(multiplier.slice < 1):
        for vector in unrolled(tile.accumulators // FLOATS):
            add_vectors(own + vector * FLOATS, memory + vector * threads * FLOATS, tile.slices - 1, size)
