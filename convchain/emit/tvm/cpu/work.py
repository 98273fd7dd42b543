"""Counts what the busiest thread does in a convolution, for each way to run it. costs.py puts a price on that.

Loads, stores and traffic count vectors.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from convchain.emit.tvm.codegen.winograd_transforms import Algorithm
from convchain.emit.tvm.cpu.blocks import Blocking
from convchain.emit.tvm.cpu.direct import follows_lines
from convchain.emit.tvm.cpu.gemm import Tile
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.winograd import Winograd
from convchain.emit.tvm.planning.plan import FEW_CHANNELS
from convchain.ir.window import Window

Work = dict[str, float]

_SUMS_IN_FLIGHT = 8  # two multiply-adds start in each cycle, and take four


@dataclass(frozen=True)
class Problem:
    """Channels and filters count those of one group."""

    window: Window
    groups: int
    channels: int
    filters: int
    batch: int
    size: tuple[int, ...]  # of the output, before any pooling
    pool: tuple[int, ...]
    line: int  # how many output pixels lie evenly spaced in every tensor
    is_fixed: bool  # whether that number holds at run time
    exact: bool  # a step or a sign follows, which Winograd's rounding would flip

    def tiles(self, tile: Tile) -> int:
        """For direct convolution."""
        per_tile = tile.rows // math.prod(self.pool)
        pixels = self.batch * math.prod(self.size) // math.prod(self.pool)
        if follows_lines(self.line, per_tile, self.is_fixed):
            return pixels // self.line * -(-self.line // per_tile)
        return -(-pixels // per_tile)

    def patches(self, down: Algorithm, across: Algorithm) -> int:
        return self.batch * -(-self.size[0] // down.outputs) * -(-self.size[1] // across.outputs)


@dataclass(frozen=True)
class _Share:
    """One thread's part of a convolution."""

    block: int  # tiles in the longest block
    blocks: int
    tiles: float  # that it reads inputs for
    runs: Mapping[int, float]  # how many tiles it multiplies by a panel of so many vectors
    panels: float  # their sum
    vectors: float  # their sum, weighed by the vectors
    weights: int  # vectors of filters, counted anew for each block
    own_weights: int  # counted once


@lru_cache(maxsize=1 << 16)
def _busiest(blocking: Blocking, tiles: int, groups: int, filters: int, threads: int) -> _Share:
    """Follows blocks.Blocks."""
    tile, panels = blocking.tile, blocking.tile.panels(filters)
    count = -(-tiles // blocking.block)
    count = min(-(-count // threads) * threads, tiles) if blocking.whole_blocks else count
    jobs = -(-count * groups * panels // threads)
    blocks = -(-jobs // panels)
    length = -(-tiles * blocks // count) / blocks
    all_vectors = -(-filters // tile.lanes)
    rest = all_vectors % tile.vectors
    ragged = jobs // panels if rest else 0
    runs = {tile.vectors: (jobs - ragged) * length, rest: ragged * length}
    weights = (jobs - ragged) * tile.vectors + ragged * rest
    own_weights = min(weights, all_vectors * groups)
    return _Share(
        -(-tiles // count), blocks, blocks * length, runs, jobs * length, weights * length, weights, own_weights
    )


def _overflow(floats: float, cache: int) -> float:
    """The share of reads that miss a cache which would have to hold so much."""
    return min(max(floats / cache - 0.5, 0), 1)


def _products(share: _Share, tile: Tile, steps: int, sums: int) -> Work:
    """For each tile and panel, `steps` steps that are cut into `sums` runs of the innermost loop."""
    issued = sum(max(tile.rows * vectors, _SUMS_IN_FLIGHT + 1) * count for vectors, count in share.runs.items())
    return {
        "multiply-add": steps * issued,
        "broadcast": steps * share.panels * tile.rows,
        "weight load": steps * share.vectors,
        "lone broadcast": steps * share.runs.get(1, 0) * tile.rows,  # one for each multiply-add leaves no load to spare
        "spill": steps * share.panels * (tile.registers > 30),  # LLVM wants two registers to spare
        "loop": sums * share.panels,
        "block": share.blocks,
    }


def _weight_traffic(share: _Share, steps: float, beside: float, machine: Machine, work: Work) -> Work:
    """Each vector of filters has `steps` vectors of weights. `beside` floats compete with them for the cache."""
    first_time = share.own_weights * steps
    again = (share.weights - share.own_weights) * steps * _overflow(first_time * machine.lanes + beside, machine.l2)
    return {
        "weight from memory": first_time,
        "wait for memory": max(first_time - work["multiply-add"] / 24, 0),
        "weight from L3": again,
        "wait for L3": max(again + 2 * first_time - work["multiply-add"] / 16, 0),
    }


def direct(problem: Problem, blocking: Blocking, machine: Machine) -> Work:
    tile, window = blocking.tile, problem.window
    share = _busiest(blocking, problem.tiles(tile), problem.groups, problem.filters, machine.cores)
    depth, rows = window.taps * problem.channels, share.panels * tile.rows
    reach = min(window.taps, math.prod(window.strides) * 2 - 1)  # input pixels that one more row brings in
    inputs_per_tile = tile.rows * problem.channels * reach
    inputs = share.block * inputs_per_tile
    reread = (share.panels - share.tiles) * inputs_per_tile / machine.lanes
    is_scattered = not follows_lines(problem.line, tile.rows // math.prod(problem.pool), problem.is_fixed)

    work = _products(share, tile, depth, window.taps if problem.channels > FEW_CHANNELS else 1)
    return (
        work
        | _weight_traffic(share, depth, inputs, machine, work)
        | {
            "result": share.vectors * tile.rows,
            "pixel address": rows * is_scattered,
            "border check": rows * window.taps * window.is_padded,
            "weight from L2": depth * share.vectors * _overflow(depth * tile.panel + inputs_per_tile, machine.l1),
            "input from L2": reread * _overflow(inputs + depth * tile.panel, machine.l1),
            "input from L3": reread * _overflow(inputs + 2 * depth * tile.panel, machine.l2),
            "input": share.tiles * inputs_per_tile / machine.lanes,
        }
    )


def winograd(problem: Problem, how: Winograd, machine: Machine) -> Work:
    down, across, tile, lanes, channels = how.down, how.across, how.blocking.tile, machine.lanes, problem.channels
    tiles = -(-problem.patches(down, across) // tile.rows)
    share = _busiest(how.blocking, tiles, problem.groups, problem.filters, machine.cores)
    points, transformed = down.products * across.products, down.weights * across.weights
    depth = how.chunk or channels
    chunks, slab = channels // depth, depth * tile.panel

    input_vectors = share.tiles * tile.rows * points * -(-channels // lanes)
    patches_in = (tiles * problem.groups / machine.cores if how.shares_inputs else share.tiles) * tile.rows
    product_vectors = share.vectors * tile.rows * points
    products = share.block * tile.rows * points * tile.panel
    held = share.block * tile.rows * points * channels + products
    stored = channels * (problem.window.taps if how.chunk else transformed)
    reused_weights = share.own_weights * stored * lanes if share.weights > share.own_weights else 0
    # Weights that go by push out the rest, whether or not they will be read again.
    footprint = held + min(max(reused_weights, stored * tile.panel), machine.l2 / 2)
    line = (problem.window.taps + across.weights) * slab if how.chunk else slab

    work = _products(share, tile, points * channels, points * chunks)
    work |= _weight_traffic(share, stored, held, machine, work)
    work |= {
        "input transform": patches_in
        * -(-channels // lanes)
        * (across.inputs * _size(down) + down.products * _size(across)),
        "border check": patches_in * chunks * down.inputs * across.inputs,
        "input": patches_in * down.inputs * across.inputs * channels / lanes,
        "output transform": share.vectors * tile.rows * (across.products * _size(down) + down.outputs * _size(across)),
        "patch": share.panels * tile.rows * (across.products + down.outputs),
        "product": product_vectors,
        "partial product": product_vectors * (chunks - 1),
        "product from L3": product_vectors * _overflow(footprint, machine.l2),
        "partial product from L3": product_vectors * (chunks - 1) * _overflow(products + held / chunks, machine.l2),
        "input to L3": input_vectors * _overflow(footprint, machine.l2),
        "input from L2": share.panels * tile.rows * points * channels / lanes,
        "input from L3": share.panels * tile.rows * points * channels / lanes * _overflow(footprint, machine.l2),
        "input from another core": input_vectors * how.shares_inputs,
        "weight from L2": points * channels * share.vectors * _overflow(line + tile.rows * depth, machine.l1),
    }
    if how.chunk:
        lines = share.weights * channels * down.weights
        work["weight transform"] = lines * (problem.window.taps + across.weights)
        work["weight transform from L2"] = work["weight transform"] * _overflow(line, machine.l1)
    else:
        work["slab from L2"] = share.weights * channels * points
    return work


def _size(axis: Algorithm) -> float:
    """About how many operations a transform along the axis takes, loads and stores included."""
    return axis.products * (axis.weights + 4) / 3
