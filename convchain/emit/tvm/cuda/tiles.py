"""How a matrix product is cut into blocks and warps, and which cut a model of the GPU expects to be fastest."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from convchain.emit.tvm.cuda.gpu import CACHE_BYTES_PER_CYCLE, KIB, LATENCY, LAUNCH, VECTOR_BYTES, WARP, Gpu

_REGISTERS, _REGISTERS_PER_THREAD = 65536, 255  # on one multiprocessor
_SCHEDULERS, _SHARED_BYTES_PER_CYCLE = 4, 128
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)

# Rows and columns of the block, rows and columns of each warp, and slices.
_SCALAR_SHAPES = (
    (128, 128, 32, 64, 1),
    (128, 64, 32, 64, 1),
    (128, 32, 32, 32, 1),
    (64, 64, 32, 64, 2),
    (32, 64, 32, 64, 4),
    (32, 32, 32, 32, 4),
    (16, 32, 16, 32, 4),
)
_TENSOR_SHAPES = (
    (128, 128, 64, 64, 1),
    (128, 64, 64, 32, 1),
    (128, 32, 32, 32, 1),
    (64, 128, 32, 64, 1),
    (64, 64, 32, 32, 2),
    (32, 64, 32, 32, 2),
    (16, 32, 16, 32, 4),
)


@dataclass(frozen=True)
class Product:
    """For each group, [rows, depth] times [depth, columns]. For a convolution, rows are pixels and columns filters."""

    groups: int
    rows: int
    columns: int
    depth: int
    dtype: str
    run: int  # how many elements of a row one load can fetch

    @property
    def item_size(self) -> int:
        return np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Tile:
    """One block's part of the product. Each turn of its loop takes `chunks` vectors of depth from every row."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    slices: int  # sets of warps that share out each turn's depth, and add their sums at the end
    chunks: int
    item_size: int
    on_tensor_cores: bool
    stages: int = 2  # turns that shared memory holds at once
    splits: int = 1  # blocks that share out the whole depth, and leave their sums for another kernel to add
    resident: int = 1  # blocks that fit one multiprocessor

    @property
    def warps(self) -> tuple[int, int, int]:
        return self.slices, self.rows // self.warp_rows, self.columns // self.warp_columns

    @property
    def threads(self) -> int:
        return math.prod(self.warps) * WARP

    @property
    def chunk(self) -> int:
        return VECTOR_BYTES // self.item_size

    @property
    def depth(self) -> int:
        return self.chunks * self.chunk

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.chunks * VECTOR_BYTES

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.slices * self.rows * self.columns * 4)

    def turns(self, depth: int) -> int:
        """For each split."""
        return math.ceil(math.ceil(depth / self.depth) / self.splits)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}" + f"/{self.splits}" * (self.splits > 1)


def shapes(dtype: str, gpu: Gpu) -> Iterator[Tile]:
    on_tensor_cores = gpu.has_tensor_cores_for(dtype)
    for shape in _TENSOR_SHAPES if on_tensor_cores else _SCALAR_SHAPES:
        for chunks in (4, 8):
            tile = Tile(*shape, chunks, np.dtype(dtype).itemsize, on_tensor_cores)
            loads_evenly = min(tile.rows, tile.columns) * chunks % tile.threads == 0
            if loads_evenly and chunks >= tile.slices * (2 if on_tensor_cores else 1):
                yield tile


def fitted(shape: Tile, product: Product, gpu: Gpu) -> Iterator[Tile]:
    """The ways to run a shape that stay within the GPU's registers and shared memory."""
    is_asynchronous = gpu.copies_asynchronously and product.run == shape.chunk
    registers = _registers(shape, product, gpu)
    for stages in (2, 3, 4) if is_asynchronous else (2,):
        tile = replace(shape, stages=stages)
        if registers <= _REGISTERS_PER_THREAD and tile.shared_bytes <= gpu.shared_per_block:
            reserved = KIB * gpu.copies_asynchronously  # by the driver, from sm_80 on
            by_memory = gpu.shared_memory // (tile.shared_bytes + reserved)
            if resident := min(by_memory, _REGISTERS // (registers * tile.threads), 1024 // tile.threads):
                yield replace(tile, resident=resident)


@cache
def choose(product: Product, gpu: Gpu, may_split: bool = True) -> tuple[float, Tile]:
    """The expected cycles, and the tile."""
    candidates = (
        replace(tile, splits=splits)
        for shape in shapes(product.dtype, gpu)
        for tile in fitted(shape, product, gpu)
        for splits in (_SPLITS if may_split else (1,))
    )
    # No split may be left without work.
    useful = (tile for tile in candidates if (tile.splits - 1) * tile.turns(product.depth) * tile.depth < product.depth)
    return min(((_cycles(product, tile, gpu), tile) for tile in useful), key=lambda pair: pair[0])


def _registers(tile: Tile, product: Product, gpu: Gpu) -> int:
    """An upper estimate for one thread."""
    sums = tile.warp_rows * tile.warp_columns // WARP
    operands = (tile.warp_rows + tile.warp_columns) // 4 if tile.on_tensor_cores else tile.warp_rows + 8
    row_loads, weight_loads = (extent * tile.chunks // tile.threads for extent in (tile.rows, tile.columns))
    in_flight = 0
    if not gpu.copies_asynchronously:
        in_flight += 4 * weight_loads
    if not gpu.copies_asynchronously or product.run < tile.chunk:
        in_flight += row_loads * max(4, 2 * tile.chunk // product.run)
    return -(-(sums + operands + 4 * row_loads + in_flight + 40) // 8) * 8


def _cycles(product: Product, tile: Tile, gpu: Gpu) -> float:
    tiles = product.groups * math.ceil(product.rows / tile.rows) * math.ceil(product.columns / tile.columns)
    in_line = math.ceil(tiles * tile.splits / gpu.multiprocessors)  # on the busiest multiprocessor
    together = min(in_line, tile.resident)

    warps_per_scheduler = together * tile.threads / WARP / _SCHEDULERS
    busy = _turn_cycles(product, tile, gpu) * (1 + 0.3 / warps_per_scheduler)  # few warps cannot hide their stalls
    turn = _overlapped(together * busy, LATENCY / (tile.stages - 1))
    ending = 2 * LATENCY + together * tile.rows * tile.columns * (tile.slices + 2) / 16
    cycles = in_line / together * (tile.turns(product.depth) * turn + ending)

    from_memory = product.groups * product.columns * product.depth * product.item_size / gpu.memory_bytes
    cycles = _overlapped(cycles, from_memory)
    if tile.splits > 1:
        cycles += LAUNCH + gpu.cycles_to_pass_on(4 * tile.splits * product.groups * product.rows * product.columns)
    return cycles


def _turn_cycles(product: Product, tile: Tile, gpu: Gpu) -> float:
    """What a multiprocessor needs for one turn of one block."""
    multiply_adds = tile.rows * tile.columns * tile.depth
    reads = multiply_adds * (1 / tile.warp_rows + 1 / tile.warp_columns)  # elements, from shared memory
    fetching = (8 * tile.rows * tile.depth / product.run + 2 * tile.columns * tile.chunks + 30 * tile.threads) / 128
    if tile.on_tensor_cores:
        arithmetic = multiply_adds / gpu.tensor_multiply_adds + fetching / 2
        shared = reads * tile.item_size
    else:
        arithmetic = multiply_adds / gpu.multiply_adds + reads / 32 + fetching
        shared = reads * 12  # each is sent to several lanes
    moved = (shared + tile.stage_bytes) / _SHARED_BYTES_PER_CYCLE
    return _overlapped(arithmetic, moved, tile.stage_bytes / CACHE_BYTES_PER_CYCLE)


def _overlapped(*cycles: float) -> float:
    """Things that go on at once never hide one another entirely."""
    return 0.85 * max(cycles) + 0.15 * sum(cycles)
