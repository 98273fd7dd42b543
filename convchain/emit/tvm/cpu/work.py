"""Counts what the busiest thread does in a convolution, for each way to run it. costs.py puts a price on that.

Loads, stores and traffic count vectors.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from convchain.artifact.quantization import Patch
from convchain.emit.tvm.codegen.winograd_transforms import Algorithm
from convchain.emit.tvm.cpu import quantising
from convchain.emit.tvm.cpu.blocks import Blocking
from convchain.emit.tvm.cpu.direct import follows_lines
from convchain.emit.tvm.cpu.gemm import Tile
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.winograd import Winograd
from convchain.emit.tvm.planning.plan import FEW_CHANNELS
from convchain.ir.dims import ceil_div
from convchain.ir.window import Window

type Work = dict[str, float]

_FMAS_IN_FLIGHT = 8  # two multiply-adds issue in each cycle, with a latency of four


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
    exact: bool  # a threshold or a sign follows, whose result Winograd's rounding could flip
    int8_patch: Patch | None = None  # if calibration chose int8

    def tiles(self, tile: Tile) -> int:
        """For direct convolution."""
        per_tile = tile.rows // math.prod(self.pool)
        pixels = self.batch * math.prod(self.size) // math.prod(self.pool)
        if follows_lines(self.line, per_tile, self.is_fixed):
            return pixels // self.line * ceil_div(self.line, per_tile)
        return ceil_div(pixels, per_tile)

    def patches(self, down: Algorithm, across: Algorithm) -> int:
        return self.batch * ceil_div(self.size[0], down.outputs) * ceil_div(self.size[1], across.outputs)


@dataclass(frozen=True)
class _Share:
    """One thread's part of a convolution."""

    block: int  # tiles in the longest block
    blocks: int
    tiles: float  # that it reads inputs for
    runs: Mapping[int, float]  # how many tiles it multiplies by a panel of so many vectors
    panels: float  # their sum
    vectors: float  # their sum, weighted by the vectors
    weights: int  # vectors of filters, counted anew for each block
    own_weights: int  # counted once


@lru_cache(maxsize=1 << 16)
def _busiest(blocking: Blocking, tiles: int, groups: int, filters: int, threads: int) -> _Share:
    """The largest share that blocks.Blocks gives to a thread."""
    tile, panels = blocking.tile, blocking.tile.panels(filters)
    count = ceil_div(tiles, blocking.block)
    count = min(ceil_div(count, threads) * threads, tiles) if blocking.whole_blocks else count
    jobs = ceil_div(count * groups * panels, threads)
    blocks = ceil_div(jobs, panels)
    length = ceil_div(tiles * blocks, count) / blocks
    all_vectors = ceil_div(filters, tile.lanes)
    rest = all_vectors % tile.vectors
    ragged = jobs // panels if rest else 0
    runs = {tile.vectors: (jobs - ragged) * length, rest: ragged * length}
    weights = (jobs - ragged) * tile.vectors + ragged * rest
    own_weights = min(weights, all_vectors * groups)
    return _Share(
        ceil_div(tiles, count), blocks, blocks * length, runs, jobs * length, weights * length, weights, own_weights
    )


def _miss_rate(floats: float, cache: int) -> float:
    """The miss rate of a cache for a working set of so many floats."""
    return min(max(floats / cache - 0.5, 0), 1)


def _products(share: _Share, tile: Tile, steps: int, loops: int) -> Work:
    """For each tile and panel, `steps` steps that are split among `loops` runs of the innermost loop."""
    issued = sum(max(tile.rows * vectors, _FMAS_IN_FLIGHT + 1) * count for vectors, count in share.runs.items())
    return {
        "multiply-add": steps * issued * (tile.dot.cycles if tile.dot else 1),
        "broadcast": steps * share.panels * tile.rows,
        "weight load": steps * share.vectors,
        "lone broadcast": steps * share.runs.get(1, 0) * tile.rows,  # one for each multiply-add leaves no load to spare
        "spill": steps * share.panels * (tile.registers > 30),  # LLVM wants two registers to spare
        "loop": loops * share.panels,
        "block": share.blocks,
    }


def _weight_traffic(share: _Share, steps: float, beside: float, machine: Machine, work: Work) -> Work:
    """Each vector of filters has `steps` vectors of weights. `beside` floats compete with them for the cache."""
    first_time = share.own_weights * steps
    again = (share.weights - share.own_weights) * steps * _miss_rate(first_time * machine.lanes + beside, machine.l2)
    return {
        "weight from memory": first_time,
        "wait for memory": max(first_time - work["multiply-add"] / 24, 0),
        "weight from L3": again,
        "wait for L3": max(again + 2 * first_time - work["multiply-add"] / 16, 0),
    }


def direct(problem: Problem, blocking: Blocking, machine: Machine) -> Work:
    tile, window = blocking.tile, problem.window
    share = _busiest(blocking, problem.tiles(tile), problem.groups, problem.filters, machine.cores)
    steps = quantising.words(problem.channels, tile.dot) if tile.dot else problem.channels  # for each tap
    depth, rows = window.taps * steps, share.panels * tile.rows
    reach = min(window.taps, math.prod(window.strides) * 2 - 1)  # input pixels that one more row brings in
    inputs_per_tile = tile.rows * steps * reach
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
            "weight from L2": depth * share.vectors * _miss_rate(depth * tile.panel + inputs_per_tile, machine.l1),
            "input from L2": reread * _miss_rate(inputs + depth * tile.panel, machine.l1),
            "input from L3": reread * _miss_rate(inputs + 2 * depth * tile.panel, machine.l2),
            "input": share.tiles * tile.rows * problem.channels * reach / machine.lanes,
        }
        | _quantising(tile, share.tiles * tile.rows * steps, share.tiles, share.vectors * tile.rows)
    )


def _quantising(tile: Tile, words: float, lines: float, products: float) -> Work:
    """A line is the rows that are quantised together."""
    if not tile.dot:
        return {}
    return {
        "quantised vector": words * tile.dot.terms / tile.lanes,
        "quantised line": lines,
        "scaled product": products,
    }


def winograd(problem: Problem, method: Winograd, machine: Machine) -> Work:
    down, across, tile, lanes, channels = (
        method.down,
        method.across,
        method.blocking.tile,
        machine.lanes,
        problem.channels,
    )
    tiles = ceil_div(problem.patches(down, across), tile.rows)
    share = _busiest(method.blocking, tiles, problem.groups, problem.filters, machine.cores)
    points, transformed = down.products * across.products, down.weights * across.weights
    steps = quantising.words(channels, tile.dot) if tile.dot else channels  # and so the floats in a row of inputs
    depth = method.chunk or steps
    chunks, slab = steps // depth, depth * tile.panel

    input_vectors = share.tiles * tile.rows * points * ceil_div(steps, lanes)
    patches_in = (tiles * problem.groups / machine.cores if method.shares_inputs else share.tiles) * tile.rows
    product_vectors = share.vectors * tile.rows * points
    products = share.block * tile.rows * points * tile.panel
    held = share.block * tile.rows * points * steps + products
    stored = steps * (problem.window.taps if method.chunk else transformed)
    reused_weights = share.own_weights * stored * lanes if share.weights > share.own_weights else 0
    # Streaming the weights evicts other data, whether or not they will be read again.
    footprint = held + min(max(reused_weights, stored * tile.panel), machine.l2 / 2)
    line = (problem.window.taps + across.weights) * slab if method.chunk else slab

    work = _products(share, tile, points * steps, points * chunks)
    work |= _weight_traffic(share, stored, held, machine, work)
    work |= {
        "input transform": patches_in
        * ceil_div(channels, lanes)
        * (across.inputs * _transform_ops(down) + down.products * _transform_ops(across)),
        "border check": patches_in * chunks * down.inputs * across.inputs,
        "input": patches_in * down.inputs * across.inputs * channels / lanes,
        "output transform": share.vectors
        * tile.rows
        * (across.products * _transform_ops(down) + down.outputs * _transform_ops(across)),
        "patch": share.panels * tile.rows * (across.products + down.outputs),
        "product": product_vectors,
        "partial product": product_vectors * (chunks - 1),
        "product from L3": product_vectors * _miss_rate(footprint, machine.l2),
        "partial product from L3": product_vectors * (chunks - 1) * _miss_rate(products + held / chunks, machine.l2),
        "input to L3": input_vectors * _miss_rate(footprint, machine.l2),
        "input from L2": share.panels * tile.rows * points * steps / lanes,
        "input from L3": share.panels * tile.rows * points * steps / lanes * _miss_rate(footprint, machine.l2),
        "input from another core": input_vectors * method.shares_inputs,
        "weight from L2": points * steps * share.vectors * _miss_rate(line + tile.rows * depth, machine.l1),
    }
    if method.chunk:
        lines = share.weights * channels * down.weights
        work["weight transform"] = lines * (problem.window.taps + across.weights)
        work["weight transform from L2"] = work["weight transform"] * _miss_rate(line, machine.l1)
    else:
        work["slab from L2"] = share.weights * steps * points
    return work | _quantising(tile, patches_in * points * steps, patches_in * down.products, product_vectors)


def _transform_ops(axis: Algorithm) -> float:
    """About how many operations a transform along the axis takes, loads and stores included."""
    return axis.products * (axis.weights + 4) / 3
