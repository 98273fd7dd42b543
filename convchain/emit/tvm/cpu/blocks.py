"""How a convolution's work is cut up, and dealt out to any number of threads."""

from collections.abc import Iterator
from dataclasses import dataclass

from convchain.emit.tvm import tir
from convchain.emit.tvm.cpu.gemm import Tile, panel_range
from convchain.emit.tvm.cpu.kernel import CpuKernel
from convchain.emit.tvm.tir import Index


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    block: int  # the most tiles whose inputs are kept in cache while the panels of weights go by
    # Whether threads get whole blocks. If not, they may split a block's panels, and each reads fewer weights.
    whole_blocks: bool

    def __str__(self) -> str:
        return f"{self.block} tiles of {self.tile.rows}x{self.tile.panel}"


@dataclass(frozen=True)
class Block:
    """A run of register tiles, and the panels of one group that this thread computes for them."""

    first: Index
    count: Index
    group: Index
    begin: Index
    end: Index

    def panels(self, filters: int, tile: Tile) -> Iterator[tuple[Index, int]]:
        return panel_range(self.begin, self.end, filters, tile)


def blocks(kernel: CpuKernel, blocking: Blocking, tiles: Index, groups: int, filters: int) -> Iterator[Block]:
    """`filters` counts those of one group. Blocks differ in length by one tile at most."""
    count = tir.ceil_quotient(tiles, blocking.block)
    if blocking.whole_blocks:
        count = tir.smaller(tir.ceil_quotient(count, kernel.threads) * kernel.threads, tiles)
    count = tir.let(count)
    for row, begin, end in kernel.shared_rows(count * groups, blocking.tile.panels(filters)):
        number, group = tir.unravel(row, [count, groups])
        first, stop = (tir.let(tir.quotient(tiles * edge, count)) for edge in (number, number + 1))
        yield Block(first, tir.let(stop - first), group, begin, end)
