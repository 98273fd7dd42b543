"""The ways to cut a matrix product into blocks and warps that stay within a GPU's limits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from convchain.emit.tvm.cuda.gpu import KIB, VECTOR_BYTES, WARP, Gpu
from convchain.ir.dims import ceil_div

_REGISTERS, _REGISTERS_PER_THREAD, _THREADS = 65536, 255, 1024  # on one multiprocessor
TF32_COST = 4  # a corrected TF32 product takes as long as so many of float16
_STAGES = (2, 3, 4, 6, 8)
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)


class Unit(StrEnum):
    """The instruction that multiplies."""

    FMA = "fma"  # scalar
    MMA = "mma"  # float16 on tensor cores, by one warp
    WGMMA = "wgmma"  # the same by four warps, straight from shared memory
    TF32 = "tf32"  # float32 on tensor cores, with a second product for the bits that TF32 drops
    WGMMA_TF32 = "wgmma tf32"  # the same by four warps. Both forms of the weights are stored

    @property
    def is_warpgroup(self) -> bool:
        return self in (Unit.WGMMA, Unit.WGMMA_TF32)

    @property
    def is_tf32(self) -> bool:
        return self in (Unit.TF32, Unit.WGMMA_TF32)


# Rows and columns of the block, rows and columns of each warp, and slices.
_SHAPES = {
    Unit.FMA: (
        (128, 128, 32, 64, 1),
        (128, 64, 32, 64, 1),
        (128, 32, 32, 32, 1),
        (64, 64, 32, 64, 2),
        (32, 64, 32, 64, 4),
        (32, 32, 32, 32, 4),
        (16, 32, 16, 32, 4),
    ),
    Unit.MMA: (
        (128, 128, 64, 64, 1),
        (128, 64, 64, 32, 1),
        (128, 32, 32, 32, 1),
        (64, 128, 32, 64, 1),
        (64, 64, 32, 32, 1),
        (64, 64, 32, 32, 2),
        (32, 64, 32, 32, 2),
        (32, 32, 32, 32, 4),
        (16, 32, 16, 32, 4),
    ),
    Unit.WGMMA: (
        (256, 128, 32, 128, 1),
        (192, 128, 16, 128, 1),
        (128, 128, 16, 128, 1),
        (128, 128, 32, 128, 1),
        (256, 64, 32, 64, 1),
        (128, 64, 32, 64, 1),
        (128, 32, 32, 32, 1),
        (64, 128, 16, 128, 1),
        (64, 64, 16, 64, 1),
        (64, 32, 16, 32, 1),
    ),
    Unit.WGMMA_TF32: (
        (128, 128, 16, 128, 1),
        (256, 64, 32, 64, 1),
        (192, 64, 16, 64, 1),
        (128, 64, 16, 64, 1),
        (128, 64, 32, 64, 1),
        (128, 32, 32, 32, 1),
        (64, 64, 16, 64, 1),
        (64, 32, 16, 32, 1),
    ),
    Unit.TF32: (
        (128, 128, 64, 32, 1),
        (128, 32, 32, 32, 1),
        (64, 64, 32, 32, 1),
        (32, 64, 32, 32, 2),
        (32, 32, 32, 32, 4),
        (16, 32, 16, 32, 4),
    ),
}


@dataclass(frozen=True)
class Product:
    """For each group, [rows, depth] times [depth, columns]. For a convolution, rows are pixels and columns filters."""

    groups: int
    rows: int
    columns: int
    depth: int
    dtype: str
    run: int  # how many elements of a row one load can fetch
    taps: int = 1

    @property
    def item_size(self) -> int:
        return np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Tile:
    """One block's part of the product. Each iteration of its loop takes `chunks` vectors of depth from every row."""

    unit: Unit
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    slices: int  # sets of warps that share out each iteration's depth, and add their sums at the end
    chunks: int
    item_size: int
    stages: int = 2  # iterations that shared memory holds at once
    splits: int = 1  # blocks that share out the whole depth, and leave their sums for another kernel to add
    resident: int = 1  # blocks that fit one multiprocessor

    @property
    def warps(self) -> tuple[int, int, int]:
        """In depth, across and down."""
        return self.slices, self.columns // self.warp_columns, self.rows // self.warp_rows

    @property
    def threads(self) -> int:
        return math.prod(self.warps) * WARP

    @property
    def accumulators(self) -> int:
        """Of one thread."""
        return self.warp_rows * self.warp_columns // WARP

    @property
    def chunk(self) -> int:
        return VECTOR_BYTES // self.item_size

    @property
    def depth(self) -> int:
        return self.chunks * self.chunk

    @property
    def weight_lines(self) -> int:
        """In a stage."""
        return 2 * self.columns if self.unit == Unit.WGMMA_TF32 else self.columns

    @property
    def row_loads(self) -> int:
        """The chunks that one thread fetches in an iteration."""
        return self.rows * self.chunks // self.threads

    @property
    def weight_loads(self) -> int:
        return ceil_div(self.weight_lines * self.chunks, self.threads)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.weight_lines) * self.chunks * VECTOR_BYTES

    def iterations(self, product: Product) -> int:
        """Of each split."""
        return ceil_div(ceil_div(product.depth, self.depth), self.splits)

    def blocks(self, product: Product) -> int:
        tiles = ceil_div(product.rows, self.rows) * ceil_div(product.columns, self.columns)
        return product.groups * tiles * self.splits

    def shared_bytes(self, product: Product) -> int:
        sums_of_slices = (self.slices - 1) * self.rows * self.columns * 4
        return max(min(self.stages, self.iterations(product)) * self.stage_bytes, sums_of_slices)

    def __str__(self) -> str:
        return f"{self.unit} {self.rows}x{self.columns}x{self.depth}" + f"/{self.splits}" * (self.splits > 1)


def units(dtype: str, gpu: Gpu, exact: bool = False) -> tuple[Unit, ...]:
    """Those worth trying. `exact` keeps float32 to its own rounding, for a layer ahead of a threshold."""
    if dtype == "float16" and gpu.tensor_multiply_adds:
        return (Unit.MMA, Unit.WGMMA) if gpu.has_wgmma else (Unit.MMA,)
    if exact or gpu.arch < 80 or gpu.tensor_multiply_adds <= TF32_COST * gpu.multiply_adds:
        return (Unit.FMA,)
    return (Unit.FMA, Unit.TF32, Unit.WGMMA_TF32) if gpu.has_wgmma else (Unit.FMA, Unit.TF32)


def shapes(unit: Unit, dtype: str) -> Iterator[Tile]:
    # A warp needs one chunk for a scalar step and two for a tensor step, and takes two of those to overlap its loads.
    least = 1 if unit == Unit.FMA else 4
    for shape, chunks in itertools.product(_SHAPES[unit], (4, 8, 16) if unit in (Unit.MMA, Unit.TF32) else (4, 8)):
        tile = Tile(unit, *shape, chunks, np.dtype(dtype).itemsize)
        if tile.rows * chunks % tile.threads == 0 and chunks >= least * tile.slices:
            yield tile


def fitted(shape: Tile, product: Product, gpu: Gpu) -> Iterator[Tile]:
    """The ways to run a shape that stay within the GPU's registers and shared memory."""
    is_asynchronous = gpu.copies_asynchronously and product.run == shape.chunk
    registers = _registers(shape, product, gpu)
    for stages in _STAGES if is_asynchronous else (2,):
        tile = replace(shape, stages=stages)
        shared = tile.shared_bytes(product)
        if registers <= _REGISTERS_PER_THREAD and shared <= gpu.shared_per_block:
            reserved = KIB * gpu.copies_asynchronously  # by the driver, from sm_80 on
            by_memory = gpu.shared_memory // (shared + reserved)
            if resident := min(by_memory, _REGISTERS // (registers * tile.threads), _THREADS // tile.threads):
                yield replace(tile, resident=resident)
        if stages > tile.iterations(product):
            return


def candidates(product: Product, gpu: Gpu, unit: Unit, may_split: bool = True) -> Iterator[Tile]:
    for shape, splits in itertools.product(shapes(unit, product.dtype), _SPLITS if may_split else (1,)):
        tile = replace(shape, splits=splits)
        has_work = (splits - 1) * tile.iterations(product) * tile.depth < product.depth
        if splits == 1 or (has_work and tile.blocks(product) <= 8 * gpu.multiprocessors):
            yield from fitted(tile, product, gpu)


def _registers(tile: Tile, product: Product, gpu: Gpu) -> int:
    """An upper estimate for one thread."""
    fragments = (tile.warp_rows + tile.warp_columns) // 4
    operands = {
        Unit.FMA: tile.warp_rows + 8,
        Unit.MMA: 2 * fragments,
        Unit.WGMMA: 16,
        Unit.WGMMA_TF32: tile.accumulators + tile.warp_rows * tile.chunks // 4 - 12,
        Unit.TF32: 2 * fragments + 24 + tile.accumulators,
    }
    in_flight = 0
    if not gpu.copies_asynchronously:
        in_flight += 4 * tile.weight_loads
    if not gpu.copies_asynchronously or product.run < tile.chunk:
        in_flight += tile.row_loads * max(4, 2 * tile.chunk // product.run)
    return ceil_div(tile.accumulators + operands[tile.unit] + 3 * tile.row_loads + in_flight + 32, 8) * 8
