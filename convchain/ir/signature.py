"""Checking arrays against the inputs that a graph or an artifact declares."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from convchain.errors import ConvchainError
from convchain.ir.dims import Expr, ceil_div, shape_text, substitute
from convchain.ir.graph import SizeRules, TensorType

type Arrays = dict[str, np.ndarray]
type Trace = list[tuple[str, np.ndarray]]  # the intermediate tensors of a run, in order; names may repeat

_SEARCH_DISTANCE = 256


def checked_inputs(
    given: Mapping[str, ArrayLike], types: Mapping[str, TensorType], rules: SizeRules
) -> tuple[Arrays, dict[str, int]]:
    """The arrays in input order and in their declared dtypes, and the sizes that they give the symbols."""
    if not isinstance(given, Mapping) or set(given) != set(types):
        got = list(given) if isinstance(given, Mapping) else f"a bare {type(given).__name__}"
        raise ConvchainError(f"The model takes a mapping with the inputs {list(types)}, but got {got}.")
    arrays = {name: _in_dtype(name, given[name], types[name].dtype) for name in types}
    sizes = {
        str(dim): extent
        for name, array in arrays.items()
        for dim, extent in zip(types[name].shape, array.shape, strict=False)
        if isinstance(dim, Expr)
    }
    for name, array in arrays.items():
        shape = types[name].shape
        if array.ndim != len(shape) or array.shape != tuple(substitute(dim, sizes) for dim in shape):
            raise ConvchainError(
                f"Input {name!r} must have the shape {shape_text(shape)}, not {shape_text(array.shape)}."
            )
    check_sizes(sizes, rules)
    return arrays, sizes


def check_sizes(sizes: Mapping[str, int], rules: SizeRules) -> None:
    if not rules.allow(sizes):
        nearest = nearest_allowed(sizes, rules)
        raise ConvchainError(
            f"The network cannot take {_sizes_text(sizes)}: some of its maps would be empty or would not line up."
            + (f" The nearest size that works is {_sizes_text(nearest)}." if nearest else "")
        )


def nearest_allowed(sizes: Mapping[str, int], rules: SizeRules) -> dict[str, int] | None:
    """Sizes close to `sizes` that satisfy `rules`, if a short search finds any."""
    steps = range(1, _SEARCH_DISTANCE + 1)
    larger = ({name: ceil_div(size, step) * step or step for name, size in sizes.items()} for step in steps)
    smaller = ({name: max(min(size, step), 1) for name, size in sizes.items()} for step in reversed(steps))
    found = next(filter(rules.allow, chain(larger, smaller)), None)
    if found is None:
        return None
    for name, size in sizes.items():
        closest_first = sorted(range(1, max(found[name], size) + 1), key=lambda value: (abs(value - size), -value))
        found[name] = next(value for value in closest_first if rules.allow({**found, name: value}))
    return found


def _in_dtype(name: str, value: ArrayLike, dtype: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ConvchainError(f"Input {name!r} is no array: {error}") from error
    # Bytes given for floats are nearly always pixels that nobody scaled, so kinds must match.
    if array.dtype.kind != np.dtype(dtype).kind:
        raise ConvchainError(f"Input {name!r} must hold {dtype} values, not {array.dtype}.")
    converted = np.asarray(array, dtype, order="C")
    if array.dtype.kind != "f" and array.dtype != dtype and not np.array_equal(array, converted):
        raise ConvchainError(f"Input {name!r} holds values that do not fit in {dtype}.")
    return converted


def _sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())
