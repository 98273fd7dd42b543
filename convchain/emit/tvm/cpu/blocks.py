"""Cache blocking: how a convolution's tiles form blocks, and how those are divided among any number of threads."""

from collections.abc import Iterator
from dataclasses import dataclass

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index
from convchain.emit.tvm.cpu.gemm import Tile, panel_range
from convchain.emit.tvm.cpu.kernel import CpuKernel


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    block: int  # the most tiles in a block, whose inputs stay in cache while it meets each panel of weights
    # Whether threads get whole blocks. If not, they may split a block's panels, and each reads fewer weights.
    whole_blocks: bool

    def __str__(self) -> str:
        shared, integers = " shared" * (not self.whole_blocks), f", int{self.tile.bits}" * bool(self.tile.dot)
        return f"{self.block} tiles of {self.tile.rows}x{self.tile.panel}{shared}{integers}"


@dataclass(frozen=True)
class Block:
    """A run of register tiles, in one group of the convolution."""

    number: Index  # among all blocks of all groups
    group: Index
    first: Index
    count: Index


class Blocks:
    """All blocks of a convolution. They differ in length by one tile at most."""

    def __init__(self, kernel: CpuKernel, blocking: Blocking, tiles: Index, groups: int) -> None:
        self._kernel, self._tile, self._tiles, self._groups = kernel, blocking.tile, tiles, groups
        count = tir.ceil_quotient(tiles, blocking.block)
        if blocking.whole_blocks:
            count = tir.smaller(tir.ceil_quotient(count, kernel.threads) * kernel.threads, tiles)
        self._per_group = tir.let(count)
        self.count = self._per_group * groups

    def __getitem__(self, number: Index) -> Block:
        place, group = tir.unravel(number, [self._per_group, self._groups])
        first, stop = (tir.let(tir.quotient(self._tiles * edge, self._per_group)) for edge in (place, place + 1))
        return Block(number, group, first, tir.let(stop - first))

    def of_thread(self, filters: int, whole: bool = True) -> Iterator[tuple[Block, Iterator[tuple[Index, int]]]]:
        """This piece's blocks, each with a loop over (panel, its filters). `filters` is the count in one group.

        A kernel that prepares each block anew needs them `whole`, or it would do that for each piece.
        """
        for number, begin, end in self._kernel.thread_rows(self.count, self._tile.panels(filters), whole):
            yield self[number], panel_range(begin, end, filters, self._tile)
