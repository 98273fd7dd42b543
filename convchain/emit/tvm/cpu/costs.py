"""Chooses each convolution's algorithm and tiles, from a model of its arithmetic and memory traffic."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, combinations_with_replacement, islice, product

from convchain.artifact.quantization import Patch
from convchain.emit.tvm.codegen.winograd_transforms import MAX_POINTS, Algorithm, algorithm
from convchain.emit.tvm.cpu import quantising, work
from convchain.emit.tvm.cpu.blocks import Blocking
from convchain.emit.tvm.cpu.dot_products import DotProduct
from convchain.emit.tvm.cpu.gemm import Tile, tiles
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.winograd import Winograd
from convchain.emit.tvm.cpu.work import Problem, Work
from convchain.emit.tvm.planning.plan import FEW_CHANNELS
from convchain.ir.dims import ceil_div

type Method = Blocking | Winograd

# By the bits. Each further point of a transform doubles the rounding error, and more than these measure no faster.
_MOST_INTEGER_POINTS = {16: 7, 8: 6}
_UNBOUNDED = 1 << 40
_BOUND_SLACK = 1.05  # no method comes closer than this to its family's lower bound

# Cycles for each thing that work.py counts. benchmarks/cpu_prices.py fits them to the times of random layers.
# A price that fits to 0 is kept slightly above it, since other processors hide less latency.
PRICES = {
    "multiply-add": 0.5,
    "broadcast": 0.006,
    "weight load": 0.0045,
    "lone broadcast": 0.13,
    "spill": 1.2,
    "loop": 0.6,
    "weight from memory": 0.075,
    "wait for memory": 5.3,
    "weight from L3": 0.075,
    "wait for L3": 0.45,
    "block": 58.0,
    "result": 3.0,
    "pixel address": 5.2,
    "border check": 0.14,
    "weight from L2": 0.13,
    "input from L2": 0.015,
    "input from L3": 0.045,
    "input": 0.61,
    "input transform": 0.89,
    "output transform": 0.72,
    "patch": 2.3,
    "product": 0.53,
    "partial product": 2.4,
    "product from L3": 2.4,
    "partial product from L3": 3.5,
    "input to L3": 1.8,
    "input from another core": 2.0,
    "weight transform": 0.42,
    "weight transform from L2": 1.2,
    "slab from L2": 0.43,
    "quantised vector": 2.5,
    "quantised line": 40.0,
    "scaled product": 1.0,
}


@dataclass(frozen=True)
class Choice:
    method: Method
    cycles: float  # of the busiest thread
    extra_weights: int  # how many more floats it stores than the layer has

    @property
    def tile(self) -> Tile:
        return (self.method.blocking if isinstance(self.method, Winograd) else self.method).tile


def choose(problems: Sequence[Problem], machine: Machine, budget: int) -> list[Choice]:
    """A greedy knapsack: `budget` floats of extra weights go to the layers where each saves the most time."""
    fronts = [best_choices(problem, machine) for problem in problems]
    chosen = [front[0] for front in fronts]
    budget -= sum(choice.extra_weights for choice in chosen)  # narrow weights leave more

    def gain(upgrade: tuple[int, Choice]) -> float:
        old, new = fronts[upgrade[0]][0], upgrade[1]
        return (old.cycles - new.cycles) / (new.extra_weights - old.extra_weights)

    upgrades = [(layer, choice) for layer, front in enumerate(fronts) for choice in front[1:]]
    for layer, choice in sorted(upgrades, key=gain, reverse=True):
        needed = choice.extra_weights - chosen[layer].extra_weights
        if 0 < needed <= budget:
            chosen[layer], budget = choice, budget - needed
    return chosen


@lru_cache(maxsize=1024)
def best_choices(problem: Problem, machine: Machine) -> list[Choice]:
    """The Pareto front of extra weights and time, from the smallest choice to the fastest."""
    # Branch and bound. A family costs at bound what its first method would with unbounded caches and perfect balance.
    ideal = replace(machine, l1=_UNBOUNDED, l2=_UNBOUNDED, cores=1)
    bounded = [
        (cycles(problem, first, ideal) / machine.cores, extra, chain([first], family))
        for extra, family in _families(problem, machine)
        for first in islice(family, 1)
    ]
    fastest: dict[int, Choice] = {}
    for bound, extra, family in sorted(bounded, key=lambda entry: entry[0]):
        if any(known.cycles <= bound * _BOUND_SLACK for size, known in fastest.items() if size <= extra):
            continue
        for method in family:
            choice = Choice(method, cycles(problem, method, machine), extra)
            if extra not in fastest or choice.cycles < fastest[extra].cycles:
                fastest[extra] = choice
    choices: list[Choice] = []
    for _, choice in sorted(fastest.items()):
        if not choices or choice.cycles < choices[-1].cycles:
            choices.append(choice)
    return choices


def methods(problem: Problem, machine: Machine) -> Iterator[Method]:
    """All that the kernels can run."""
    return (method for _, family in _families(problem, machine) for method in family)


def cycles(problem: Problem, method: Method, machine: Machine) -> float:
    return sum(PRICES[event] * count for event, count in work_of(problem, method, machine).items())


def work_of(problem: Problem, method: Method, machine: Machine) -> Work:
    if isinstance(method, Winograd):
        return work.winograd(problem, method, machine)
    return work.direct(problem, method, machine)


def _families(problem: Problem, machine: Machine) -> Iterator[tuple[int, Iterator[Method]]]:
    """Methods that differ only in their blocking, each family with its extra weights."""
    if problem.int8_patch and machine.byte_dot:
        yield from _in_integers(problem, machine, machine.byte_dot, problem.int8_patch)
        return
    filters, useful = problem.filters, _useful_tiles(problem, machine, None)
    for tile in useful:
        if tile.rows % math.prod(problem.pool) == 0:
            yield 0, _blockings(tile, problem.tiles(tile))
    weights, pairs = problem.groups * problem.channels * filters, _algorithm_pairs(problem)
    for down, across in pairs:
        extra = max(down.weights * across.weights - problem.window.taps, 0) * weights
        for tile in _for_patches(useful, problem.patches(down, across), machine):
            yield extra, _winograds(problem, machine, down, across, tile, [None])
            yield 0, _winograds(problem, machine, down, across, tile, _chunks(problem.channels, machine))
    if machine.dot:
        for patch in _integer_patches(problem, machine.dot):
            yield from _in_integers(problem, machine, machine.dot, patch)


def int8_patches(problem: Problem, machine: Machine) -> list[Patch]:
    """The values that the problem's `int8_patch` may have."""
    fits = problem.channels <= quantising.MOST_INT8_CHANNELS
    return _integer_patches(problem, machine.byte_dot) if machine.byte_dot and fits else []


def _useful_tiles(problem: Problem, machine: Machine, dot: DotProduct | None) -> list[Tile]:
    return [tile for tile in tiles(machine, dot) if tile.panel - machine.lanes < problem.filters]


def _in_integers(
    problem: Problem, machine: Machine, dot: DotProduct, patch: Patch
) -> Iterator[tuple[int, Iterator[Method]]]:
    window, useful = problem.window, _useful_tiles(problem, machine, dot)
    down, across = map(algorithm, patch, window.kernel, window.strides, strict=True)
    words = down.weights * across.weights * quantising.column_words(problem.channels, dot)
    extra = (words - window.taps * problem.channels) * problem.groups * problem.filters
    if window.taps == 1:
        # A block's integers take scratch memory, so they must not grow with the map.
        most_rows = max(machine.l2 // quantising.words(problem.channels, dot), max(x.rows for x in useful))
        for tile in (tile for tile in useful if tile.rows % math.prod(problem.pool) == 0):
            yield extra, _blockings(tile, min(problem.tiles(tile), most_rows // tile.rows))
        return
    for tile in _for_patches(useful, problem.patches(down, across), machine):
        yield extra, _winograds(problem, machine, down, across, tile, [None])


def _integer_patches(problem: Problem, dot: DotProduct) -> list[Patch]:
    """A 1x1 layer needs no transform, so its patch is one pixel."""
    window = problem.window
    if window.kernel == (1, 1):
        return [] if problem.exact or window.is_padded or problem.channels <= FEW_CHANNELS else [(1, 1)]

    def is_small(outputs: int, taps: int, stride: int) -> bool:
        return outputs + ceil_div(taps, stride) - 1 <= _MOST_INTEGER_POINTS[dot.bits]

    patches = [(down.outputs, across.outputs) for down, across in _algorithm_pairs(problem)]
    return [patch for patch in patches if all(map(is_small, patch, window.kernel, window.strides, strict=True))]


def _for_patches(candidates: Sequence[Tile], patches: int, machine: Machine) -> Iterator[Tile]:
    for tile in candidates:
        is_even = tile.rows == ceil_div(patches, ceil_div(patches, tile.rows))  # else a shorter one needs no more tiles
        is_large = 2 * tile.rows * tile.vectors >= machine.registers or tile.rows == patches
        if is_even and (is_large or (tile.vectors == 1 and tile.rows >= 8)):
            yield tile


def _blockings(tile: Tile, count: int) -> Iterator[Blocking]:
    lengths = {ceil_div(count, parts) for parts in (1, 2, 3, 4, 6, 8)} | {1, 2, 3, 4, 8, 16, 32}
    for length in sorted((length for length in lengths if length <= count), reverse=True):
        yield from (Blocking(tile, length, whole_blocks) for whole_blocks in (True, False))


def _winograds(
    problem: Problem, machine: Machine, down: Algorithm, across: Algorithm, tile: Tile, chunks: Sequence[int | None]
) -> Iterator[Winograd]:
    floats_per_tile = down.products * across.products * tile.rows * (problem.channels + tile.panel)
    count = ceil_div(problem.patches(down, across), tile.rows)
    for blocking in _blockings(tile, count):
        if blocking.block == 1 or blocking.block * floats_per_tile <= 4 * machine.l2:
            blocks = ceil_div(count, blocking.block) * problem.groups
            is_shared = not blocking.whole_blocks and 2 * blocks < machine.cores
            for chunk in chunks:
                yield from (Winograd(down, across, blocking, chunk, shares) for shares in {False, is_shared})


def _algorithm_pairs(problem: Problem) -> list[tuple[Algorithm, Algorithm]]:
    window = problem.window
    plain = window.rank == 2 and max(window.dilations) == 1 and max(window.strides) <= 2 and max(window.kernel) > 1
    if problem.exact or not plain or problem.channels <= FEW_CHANNELS:
        return []
    downs, acrosses = _algorithms(problem, 0), _algorithms(problem, 1)
    return list(
        combinations_with_replacement(downs, 2)
        if downs == acrosses and len(set(problem.size)) == 1
        else product(downs, acrosses)
    )


def _algorithms(problem: Problem, axis: int) -> list[Algorithm]:
    taps, stride, pool = problem.window.kernel[axis], problem.window.strides[axis], problem.pool[axis]
    most = min(MAX_POINTS + 1 - ceil_div(taps, stride), problem.size[axis] + pool - 1, 6 if stride == 1 else 5)
    # For each number of patches, the smallest patch that covers the axis.
    by_count = {
        ceil_div(problem.size[axis], n): n for n in reversed(range(pool, (most if taps > 1 else pool) + 1, pool))
    }
    return [algorithm(outputs, taps, stride) for outputs in by_count.values()]


def _chunks(channels: int, machine: Machine) -> list[int]:
    """Numbers of channels whose weights may be transformed at a time."""
    fitting = [size for size in range(64, max(machine.lanes, 8) - 1, -1) if channels % size == 0]
    return [size for size in fitting if size % machine.lanes == 0] or fitting or [channels]
