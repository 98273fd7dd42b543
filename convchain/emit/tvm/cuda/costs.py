"""A model of the GPU, which picks the tile that it expects to be fastest."""

import math
from functools import cache

from convchain.emit.tvm.cuda import tiles
from convchain.emit.tvm.cuda.gpu import LATENCY, WARP, Gpu
from convchain.emit.tvm.cuda.tiles import Product, Tile, Unit

_SCHEDULERS, _SHARED_BYTES_PER_CYCLE = 4, 128


@cache
def choose(product: Product, gpu: Gpu, may_split: bool = True, exact: bool = False) -> tuple[float, Tile]:
    """The expected cycles, and the tile."""
    units = [
        unit
        for unit in tiles.units(product.dtype, gpu)
        if not (exact and unit != Unit.FMA and product.dtype == "float32")
    ]
    candidates = (tile for unit in units for tile in tiles.candidates(product, gpu, unit, may_split))
    return min(((cycles(product, tile, gpu), tile) for tile in candidates), key=lambda pair: pair[0])


def cycles(product: Product, tile: Tile, gpu: Gpu) -> float:
    in_line = math.ceil(tile.blocks(product) / gpu.multiprocessors)  # on the busiest multiprocessor
    together = min(in_line, tile.resident)

    warps_per_scheduler = together * tile.threads / WARP / _SCHEDULERS
    busy = _turn_cycles(product, tile, gpu) * (1 + 0.2 / warps_per_scheduler)  # few warps cannot hide their stalls
    turn = _overlapped(together * busy, LATENCY / (tile.stages - 1), busy + 80)
    ending = 2 * LATENCY + together * tile.rows * tile.columns * (tile.slices + 1) / 24
    cycles = in_line / together * (tile.iterations(product) * turn + ending)

    from_memory = product.groups * product.columns * product.depth * product.item_size / gpu.memory_bytes
    cycles = _overlapped(cycles, from_memory)
    if tile.splits > 1:
        cycles += 2500 + gpu.cycles_to_pass_on(4 * tile.splits * product.groups * product.rows * product.columns)
    return cycles


def _turn_cycles(product: Product, tile: Tile, gpu: Gpu) -> float:
    multiply_adds = tile.rows * tile.columns * tile.depth
    reads = multiply_adds * (
        1 / (64 if tile.unit == Unit.WGMMA else 32 if tile.unit == Unit.WG_TF32 else tile.warp_rows)
        + 1 / tile.warp_columns
    )
    fetching = (4 * tile.rows * tile.depth / product.run + tile.columns * tile.chunks + 20 * tile.threads) / 128
    shared = reads * tile.item_size
    if tile.unit == Unit.FMA:
        arithmetic = multiply_adds / gpu.multiply_adds + reads / 32 + fetching
        shared = reads * 12  # each is sent to several lanes
    elif tile.unit == Unit.WG_TF32:
        arithmetic = multiply_adds / 480 + fetching / 2
    elif tile.unit == Unit.TF32:
        arithmetic = 4 * multiply_adds / gpu.tensor_multiply_adds + fetching / 2 + reads / 64
    else:
        arithmetic = multiply_adds / (2048 if tile.unit == Unit.WGMMA else gpu.tensor_multiply_adds) + fetching / 2
    moved = (shared + tile.stage_bytes) / _SHARED_BYTES_PER_CYCLE
    return _overlapped(arithmetic, moved, tile.stage_bytes / 45)


def _overlapped(*cycles: float) -> float:
    """Things that go on at once never hide one another entirely."""
    return 0.85 * max(cycles) + 0.15 * sum(cycles)
