"""Backpropagation, exact enough to tell how much an error in each tensor moves the outputs."""

from functools import singledispatch

import numpy as np

from convchain.ir import Op, ops

_STEP = 1e-3  # of finite differences, as a share of the tensor's typical value


@singledispatch
def gradient(op: Op, index: int, inputs: list[np.ndarray], y: np.ndarray, dy: np.ndarray) -> np.ndarray:
    """The gradient of `inputs[index]`, given that of the result `y`.

    An op without a rule of its own gives noise of the right strength, found by disturbing that input.
    """
    x = inputs[index]
    signs, step = random_signs(x.shape, seed=x.size), _step(x)
    moved = (_with_input(op, index, inputs, x + signs * step) - y) / step
    return signs * np.sqrt(np.square(moved * dy).sum() / x.size)


def random_signs(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(2, size=shape, dtype=np.int8).astype("f4") * 2 - 1


@gradient.register
def _dense(op: ops.Dense, index: int, inputs: list[np.ndarray], y: np.ndarray, dy: np.ndarray) -> np.ndarray:
    return dy @ op.weight


@gradient.register
def _conv(op: ops.Conv, index: int, inputs: list[np.ndarray], y: np.ndarray, dy: np.ndarray) -> np.ndarray:
    matrices = op.weight.reshape(op.groups, op.filters // op.groups, -1).swapaxes(1, 2)
    columns = matrices @ dy.reshape(len(dy), op.groups, op.filters // op.groups, -1)
    taps = columns.reshape(*inputs[0].shape[:2], op.window.taps, *dy.shape[2:])
    return _scattered(op, inputs[0], list(np.moveaxis(taps, 2, 0)))


@gradient.register
def _max_pool(op: ops.MaxPool, index: int, inputs: list[np.ndarray], y: np.ndarray, dy: np.ndarray) -> np.ndarray:
    winners = [view == y for view in op.window.tap_views(inputs[0], fill=-np.inf)]
    share = dy / np.sum(winners, axis=0, dtype=dy.dtype).clip(1)
    return _scattered(op, inputs[0], [share * won for won in winners])


@gradient.register
def _avg_pool(op: ops.AvgPool, index: int, inputs: list[np.ndarray], y: np.ndarray, dy: np.ndarray) -> np.ndarray:
    return _scattered(op, inputs[0], [dy / op.window.taps] * op.window.taps)


@gradient.register
def _mean(op: ops.ReduceMean, index: int, inputs: list[np.ndarray], y: np.ndarray, dy: np.ndarray) -> np.ndarray:
    return np.broadcast_to(dy * (y.size / inputs[0].size), inputs[0].shape)


@gradient.register
def _elementwise(
    op: ops.Elementwise, index: int, inputs: list[np.ndarray], y: np.ndarray, dy: np.ndarray
) -> np.ndarray:
    x, step = inputs[index], _step(inputs[index])
    # Backward, so that a ReLU has no slope at the zeros of the ReLU before it.
    dx = dy if isinstance(op, ops.Add) else dy * (y - _with_input(op, index, inputs, x - step)) / step
    shape = (1,) * (dx.ndim - x.ndim) + x.shape
    broadcast = tuple(axis for axis, extent in enumerate(shape) if extent != dx.shape[axis])
    return (dx.sum(broadcast) if broadcast else dx).reshape(x.shape)


@gradient.register
def _movement(
    op: ops.Reshape | ops.Transpose | ops.Slice | ops.Concat | ops.Upsample | ops.BlockShuffle | ops.Expand,
    index: int,
    inputs: list[np.ndarray],
    y: np.ndarray,
    dy: np.ndarray,
) -> np.ndarray:
    """Moving the cells' numbers shows where each goes. Those of other inputs are 0."""
    x = inputs[index]
    numbers = np.arange(1, x.size + 1).reshape(x.shape)
    sources = _with_input(op, index, [np.zeros(other.shape, int) for other in inputs], numbers)
    return np.bincount(sources.ravel(), dy.ravel(), x.size + 1)[1:].reshape(x.shape).astype(dy.dtype)


def _scattered(op: ops.Conv | ops.Pool, x: np.ndarray, taps: list[np.ndarray]) -> np.ndarray:
    """Adds what each kernel position gives to the cells of `x` that it saw."""
    padded = np.pad(np.zeros_like(x), ((0, 0), (0, 0), *op.window.pads))
    for tap, cells in zip(taps, op.window.tap_slices(taps[0].shape[2:]), strict=True):
        padded[:, :, *cells] += tap
    return padded[:, :, *(slice(before, -after or None) for before, after in op.window.pads)]


def _step(x: np.ndarray) -> float:
    return _STEP * (float(np.abs(x).mean()) or 1)


def _with_input(op: Op, index: int, inputs: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    return op.evaluate(*inputs[:index], x, *inputs[index + 1 :])
