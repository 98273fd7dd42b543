"""A model of the GPU, which picks the tile that it expects to be fastest.

A kernel needs some cycles of each resource, and its blocks need some to run one after another. It takes a little longer
than the largest of these.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from convchain.emit.tvm.cuda import tiles
from convchain.emit.tvm.cuda.gpu import WARP, Gpu
from convchain.emit.tvm.cuda.tiles import Product, Tile, Unit
from convchain.ir.dims import ceil_div

_SCHEDULERS = 4  # of a multiprocessor, each of which issues one instruction in a cycle
_SHARED_BYTES_PER_CYCLE = 128
_WGMMA_MULTIPLY_ADDS = 2048  # in a cycle
_LAUNCH_GAP = 2500  # cycles between kernels that cannot overlap. It is an estimate


@dataclass(frozen=True)
class Prices:
    """In cycles. These are estimates for an H100. `benchmarks/cuda_tiles.py` fits them to a GPU's times."""

    # For each cycle that the resource would need at its peak rate.
    fma: float = 1.1
    mma: float = 1.0
    wgmma: float = 1.1
    issue: float = 1.1
    shared_memory: float = 0.9
    memory: float = 1.1
    # For each byte between the second-level cache and a multiprocessor.
    byte_alone: float = 1 / 56
    byte_together: float = 1 / 36  # while all other multiprocessors fetch too
    byte_stored: float = 1 / 24
    # What one block waits for.
    load: float = 700
    barrier: float = 50
    product: float = 60  # for a `wgmma` to end
    instruction: float = 1.5
    start: float = 1200
    slice: float = 100
    # Of a whole kernel.
    launch: float = 2000
    second_launch: float = 2500
    byte_passed_on: float = 1 / 16
    transform: float = 1.5  # bytes moved for each that Winograd's products read or write
    transform_start: float = 500
    overlap: float = 3  # the p of the p-norm that adds up what goes on at once


PRICES = Prices()


@cache
def choose(product: Product, gpu: Gpu, units: Sequence[Unit], may_split: bool = True) -> tuple[float, Tile]:
    """The expected cycles, and the tile."""
    candidates = (tile for unit in units for tile in tiles.candidates(product, gpu, unit, may_split))
    return min(((cycles(product, tile, gpu), tile) for tile in candidates), key=lambda pair: pair[0])


def cycles(product: Product, tile: Tile, gpu: Gpu, prices: Prices = PRICES) -> float:
    blocks, iterations = tile.blocks(product), tile.iterations(product)
    in_line = ceil_div(blocks, gpu.multiprocessors)  # on the busiest multiprocessor
    warps_per_scheduler = tile.threads / WARP / _SCHEDULERS
    multiplying, instructions = _multiplying(tile, gpu, prices), _loop_instructions(product, tile)
    other_instructions = 80 + 3 * tile.accumulators + (5 if product.taps == 1 else 30) * tile.row_loads
    stored = tile.rows * tile.columns * (4 if tile.splits > 1 else tile.item_size)

    one_iteration = prices.barrier + _overlapped(
        prices,
        multiplying + prices.product * tile.unit.is_warpgroup,
        instructions * max(prices.instruction, warps_per_scheduler),
        prices.load / (tile.stages - 1),
    )
    one_block = prices.start + iterations * one_iteration + other_instructions * prices.instruction
    one_block += prices.slice * (tile.slices - 1) + stored * prices.byte_stored
    fetched = iterations * tile.stage_bytes
    total = _overlapped(
        prices,
        ceil_div(in_line, tile.resident) * one_block,
        in_line * iterations * multiplying,
        in_line * (iterations * instructions + other_instructions) * warps_per_scheduler * prices.issue,
        in_line * iterations * _shared_bytes(tile) / _SHARED_BYTES_PER_CYCLE * prices.shared_memory,
        in_line * fetched * prices.byte_alone,
        blocks / gpu.multiprocessors * (fetched * prices.byte_together + stored * prices.byte_stored),
        _memory_bytes(product, tile, gpu) / gpu.memory_bytes * prices.memory,
    )
    if tile.splits > 1:
        total += _to_pass_on(4 * tile.splits * product.groups * product.rows * product.columns, gpu, prices)
    return prices.launch + total


def transforming(product: Product, gpu: Gpu, prices: Prices = PRICES) -> float:
    """The cycles of Winograd's two transforms around this product."""
    sizes = (4 * product.groups * product.rows * width for width in (product.depth, product.columns))
    return sum(_to_pass_on(size * prices.transform, gpu, prices) + prices.transform_start for size in sizes)


def _to_pass_on(size: float, gpu: Gpu, prices: Prices) -> float:
    """The cycles of one more kernel, which does little but read or write so many bytes."""
    moving = size * prices.byte_passed_on / gpu.multiprocessors
    from_memory = _beyond_cache(size, gpu) / gpu.memory_bytes * prices.memory
    return prices.second_launch + _LAUNCH_GAP * (not gpu.overlaps_kernels) + _overlapped(prices, moving, from_memory)


def _multiplying(tile: Tile, gpu: Gpu, prices: Prices) -> float:
    """The cycles of the multiplying units, for one iteration of one block."""
    multiply_adds = tile.rows * tile.columns * tile.depth
    if tile.unit == Unit.FMA:
        return multiply_adds / gpu.multiply_adds * prices.fma
    multiply_adds *= tiles.TF32_COST if tile.unit.is_tf32 else 1
    if tile.unit.is_warpgroup:
        return multiply_adds / _WGMMA_MULTIPLY_ADDS * prices.wgmma
    return multiply_adds / gpu.tensor_multiply_adds * prices.mma


def _loop_instructions(product: Product, tile: Tile) -> float:
    """Of one warp, in one iteration."""
    steps, blocks_of_rows = tile.chunks / 2 / tile.slices, tile.warp_rows / 16
    fragment_loads = (tile.warp_rows + tile.warp_columns) / 16
    for_each_step = {
        Unit.FMA: 2 * tile.chunk * (tile.accumulators + tile.warp_columns / 32) + tile.warp_rows / 2,
        Unit.MMA: tile.accumulators / 4 + fragment_loads,
        Unit.TF32: tile.accumulators / 2 + 17 * fragment_loads,
        Unit.WGMMA: 5 * blocks_of_rows,
        Unit.WGMMA_TF32: 24 * blocks_of_rows,
    }
    pieces = tile.chunk // product.run
    fetching = 15 + pieces * (3 * tile.row_loads + 12 * (product.taps > 1)) + tile.weight_loads
    return steps * for_each_step[tile.unit] + tile.accumulators * tile.unit.is_tf32 + fetching


def _shared_bytes(tile: Tile) -> float:
    """Written and read in one iteration of one block."""
    _, across, down = tile.warps
    lines = tile.rows * across + tile.weight_lines * (down / 4 if tile.unit.is_warpgroup else down)
    repeats = 3 if tile.unit == Unit.FMA else 1  # scalar lanes read the same numbers
    return tile.stage_bytes + lines * tile.depth * tile.item_size * repeats


def _memory_bytes(product: Product, tile: Tile, gpu: Gpu) -> float:
    """Weights come from memory, and so do maps that outgrow the cache."""
    weights = product.groups * product.columns * product.depth * tile.weight_lines / tile.columns
    maps = product.groups * product.rows * (product.depth / product.taps + product.columns)
    return weights * product.item_size + _beyond_cache(maps * product.item_size, gpu)


def _beyond_cache(size: float, gpu: Gpu) -> float:
    return size * min(size / gpu.cache, 1)


def _overlapped(prices: Prices, *cycles: float) -> float:
    """Things that go on at once never hide one another entirely."""
    return sum(part**prices.overlap for part in cycles) ** (1 / prices.overlap)
