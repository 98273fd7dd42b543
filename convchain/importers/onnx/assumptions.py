"""Decisions that hang on a dynamic extent. Each is proved, or becomes a size rule that is checked at run time."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from convchain.errors import ConvchainError
from convchain.ir import Graph, Node
from convchain.ir.bounds import as_positives, bounds
from convchain.ir.dims import Dim, substitute, symbols_in
from convchain.ir.graph import ancestors
from convchain.ir.rewrites.driver import requiring

_TRIALS = 64
_LIKELY_SIZES = (256, 4096)

_current: ContextVar[tuple[Mapping[str, int], list[Dim]]] = ContextVar("assumptions")


class NeedsFixedShape(ConvchainError):
    """The refusal goes on to name the options that fix this model's inputs."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} depends on a dynamic extent.")


@contextmanager
def gathering(own_sizes: Mapping[str, int]) -> Iterator[list[Dim]]:
    """Gives what the block needs to be at least 1. `own_sizes` are those that the model was made for, if known."""
    positive: list[Dim] = []
    token = _current.set((own_sizes, positive))
    try:
        yield positive
    finally:
        _current.reset(token)


def recorded_in(graph: Graph, positive: Sequence[Dim], measured: Sequence[Node]) -> Graph:
    """The graph with `positive` among its size rules, and with those of the tensors whose shape alone it reads."""
    rules = [*positive]
    for node in ancestors(measured):
        if node not in graph.readers:
            rules += [*node.positives(), *as_positives(node.equalities())]
    return requiring(graph, rules)


def require(room: Dim) -> None:
    """The model will refuse the sizes at which `room` is negative."""
    least, most = bounds(room)
    if most < 0:
        raise ConvchainError("its inputs fit together at no size.")
    if least < 0:
        _current.get()[1].append(room + 1)


def is_likely(room: Dim) -> bool:
    """Whether `room` is at least 0 at the model's own size, or at usual ones. It only chooses what to `require`."""
    if isinstance(room, int):
        return room >= 0
    own_sizes, rng, names = _current.get()[0], random.Random(0), sorted(symbols_in([room]))
    trials = ({name: own_sizes.get(name) or rng.randrange(*_LIKELY_SIZES) for name in names} for _ in range(_TRIALS))
    return all(substitute(room, sizes) >= 0 for sizes in trials)


def assumed(room: Dim) -> bool:
    """Requires that `room` is at least 0, if that is likely."""
    if likely := is_likely(room):
        require(room)
    return likely


def is_negative(dim: Dim) -> bool:
    """At every size that the model will take."""
    if assumed(dim):
        return False
    if assumed(-1 - dim):
        return True
    raise NeedsFixedShape(f"the sign of {dim}")
