"""Chooses each convolution's algorithm and tiles, from a model of its arithmetic and memory traffic.

Costs are cycles of one core that does two vector multiply-adds a cycle. Only their order matters.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from convchain.emit.tvm.bilinear import MAX_POINTS, Algorithm, algorithm
from convchain.emit.tvm.cpu.blocks import Blocking
from convchain.emit.tvm.cpu.direct import follows_lines
from convchain.emit.tvm.cpu.gemm import Tile, tiles
from convchain.emit.tvm.cpu.machine import Machine
from convchain.emit.tvm.cpu.winograd import Winograd
from convchain.emit.tvm.plan import FEW_CHANNELS
from convchain.ir.window import Window

# Floats that reach a core in one cycle.
_FROM_L2, _FROM_L3, _FROM_MEMORY = 7.0, 3.5, 1.0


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
    exact: bool  # a step or a sign follows, which Winograd's rounding would flip
    growth: float  # how many times as large the stored weights may become

    @property
    def weights(self) -> int:
        return self.groups * self.channels * self.filters * self.window.taps


Choice = tuple[float, Blocking | Winograd]


@cache
def choose(problem: Problem, machine: Machine) -> Choice:
    return min(choices(problem, machine), key=lambda choice: choice[0])


def choices(problem: Problem, machine: Machine) -> Iterator[Choice]:
    useful = [tile for tile in tiles(machine) if tile.panel - machine.lanes < problem.filters]
    yield from (_direct(problem, machine, tile) for tile in useful if tile.rows % math.prod(problem.pool) == 0)
    if _suits_winograd(problem):
        for down in _algorithms(problem, 0):
            for across in _algorithms(problem, 1):
                for tile in useful:
                    if 2 * tile.rows * tile.vectors >= machine.registers or tile.vectors == 1:
                        yield from _winograd(problem, machine, down, across, tile)


def _direct(problem: Problem, machine: Machine, tile: Tile) -> Choice:
    window, per_tile = problem.window, tile.rows // math.prod(problem.pool)
    pixels = problem.batch * math.prod(problem.size) // math.prod(problem.pool)
    along_lines = follows_lines(problem.line, per_tile)
    count = pixels // problem.line * -(-problem.line // per_tile) if along_lines else -(-pixels // per_tile)
    depth, panels = window.taps * problem.channels, tile.panels(problem.filters)

    inputs_per_tile = tile.rows * problem.channels * min(window.taps, math.prod(window.strides) * 2 - 1)
    room = machine.l1 // 2 if problem.weights < machine.l2 // 8 else machine.l2 // 3
    block = min(max(room // inputs_per_tile, 4), count)

    step = _step_cycles(tile, problem.filters, depth, machine)
    addresses = tile.rows * (window.taps * 1.5 * window.is_padded + (0.3 if along_lines else 3))
    cycles = problem.groups * count * (depth * step + panels * (15 + addresses + tile.rows * tile.vectors))
    cycles = max(cycles, problem.weights / _FROM_MEMORY) + cycles / 100
    return cycles, Blocking(tile, block, whole_blocks=panels < 8 or problem.filters * window.taps < pixels)


def _step_cycles(tile: Tile, filters: int, depth: int, machine: Machine) -> float:
    """One step of the sum over all filters, when each panel of weights serves many tiles in turn."""
    panel = depth * tile.panel
    weights = 0 if panel <= machine.l1 * 0.6 else filters / (_FROM_L2 if panel <= machine.l2 * 0.6 else _FROM_L3)
    traffic = weights + tile.panels(filters) * tile.rows / _FROM_L2
    return max(tile.cycles(filters), traffic) + traffic / 10


def _suits_winograd(problem: Problem) -> bool:
    window = problem.window
    plain = window.rank == 2 and max(window.dilations) == 1 and max(window.strides) <= 2 and max(window.kernel) > 1
    return plain and not problem.exact and problem.channels > FEW_CHANNELS


def _algorithms(problem: Problem, axis: int) -> list[Algorithm]:
    taps, stride, pool = problem.window.kernel[axis], problem.window.strides[axis], problem.pool[axis]
    most = min(MAX_POINTS + 1 - -(-taps // stride), problem.size[axis] + pool - 1, 6 if stride == 1 else 5)
    return [algorithm(outputs, taps, stride) for outputs in range(pool, (most if taps > 1 else pool) + 1, pool)]


def _winograd(problem: Problem, machine: Machine, down: Algorithm, across: Algorithm, tile: Tile) -> Iterator[Choice]:
    channels, filters, lanes = problem.channels, problem.filters, machine.lanes
    patches = problem.batch * -(-problem.size[0] // down.outputs) * -(-problem.size[1] // across.outputs)
    count, points = -(-patches // tile.rows), down.products * across.products
    channel_vectors, filter_vectors, panels = -(-channels // lanes), -(-filters // lanes), tile.panels(filters)
    transformed = down.weights * across.weights * channels * filters

    # The transforms are bound by their stores, and by the setting up of short loops.
    forward = (down.products * across.inputs + points) * 1.4 * channel_vectors + down.inputs * across.inputs * 2
    back = (down.outputs * (across.products + across.outputs) + points) * 1.0 * filter_vectors + panels * 40
    transforms = count * tile.rows * forward + patches * back

    may_store = down.weights * across.weights <= problem.window.taps * problem.growth
    for chunk in [None] * may_store + [_chunk(channels, down.weights * across.weights * tile.panel, machine)]:
        depth = chunk or channels
        calls = channels // depth * panels * (8 + tile.rows * tile.vectors * (0.7 if depth == channels else 1.2))
        products = points * count * (channels * _step_cycles(tile, filters, depth, machine) + calls)
        inputs_per_tile, products_per_tile = points * tile.rows * channels, points * tile.rows * tile.panel
        for blocks in sorted({-(-count // 2**doublings) for doublings in range(8)}):
            block = -(-count // blocks)
            if block * inputs_per_tile > 8 * machine.l2 and block > 1:
                continue
            if chunk:
                weights = blocks * transformed / lanes * 2.0
                resident = block * products_per_tile + transformed // filters // channels * depth * tile.panel
            else:
                source = _FROM_L2 if transformed < machine.l2 / 3 else _FROM_L3
                first_time = transformed / _FROM_MEMORY
                streaming = blocks * transformed / source
                weights = max(streaming + first_time - products * 0.8, 0) + streaming * 0.2 + first_time * 0.1
                resident = block * products_per_tile
            inputs_spill = min(max((resident + block * inputs_per_tile) / machine.l2 - 0.5, 0), 1)
            products_spill = min(max(resident / machine.l2 - 0.5, 0), 1)
            spills = count * inputs_spill * inputs_per_tile * (1.5 + panels * 0.15) / _FROM_L3
            spills += count * products_spill * products_per_tile * panels * (channels // depth) / _FROM_L3
            blocking = Blocking(tile, block, whole_blocks=panels < 4 or blocks >= 4)
            cycles = problem.groups * (transforms + products + weights + spills)
            yield cycles, Winograd(down, across, blocking, chunk)


def _chunk(channels: int, floats_per_channel: int, machine: Machine) -> int:
    """As many channels as leave most of the second-level cache to the rest."""
    most = max(machine.l2 // 2 // floats_per_channel, machine.lanes)
    fitting = [n for n in range(machine.lanes, most + 1, machine.lanes) if channels % n == 0]
    return max(fitting, default=channels)
