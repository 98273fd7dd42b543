"""Decisions that depend on a dynamic extent. Each is proved, or becomes a size rule that is checked at run time."""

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
    """Collects the extents that the block assumes to be at least 1. `own_sizes` are the model's, if known."""
    positive: list[Dim] = []
    token = _current.set((own_sizes, positive))
    try:
        yield positive
    finally:
        _current.reset(token)


def recorded_in(graph: Graph, positive: Sequence[Dim], measured: Sequence[Node]) -> Graph:
    """Adds `positive` to the size rules, and the rules of the `measured` nodes, which only Shape has read."""
    rules = [*positive]
    for node in ancestors(measured):
        if node not in graph.readers:
            rules += [*node.positives(), *as_positives(node.equalities())]
    return requiring(graph, rules)


def require(margin: Dim) -> None:
    """The model will refuse the sizes at which `margin` is negative."""
    least, most = bounds(margin)
    if most < 0:
        raise ConvchainError(f"its inputs fit together at no size: {margin} would have to be at least 0.")
    if least < 0:
        _current.get()[1].append(margin + 1)


def is_likely(margin: Dim) -> bool:
    """Whether `margin` is at least 0 at the model's own size, or at usual ones. It only chooses what to `require`."""
    if isinstance(margin, int):
        return margin >= 0
    own_sizes, rng, names = _current.get()[0], random.Random(0), sorted(symbols_in([margin]))
    trials = ({name: own_sizes.get(name) or rng.randrange(*_LIKELY_SIZES) for name in names} for _ in range(_TRIALS))
    return all(substitute(margin, sizes) >= 0 for sizes in trials)


def assumed(margin: Dim) -> bool:
    """Requires that `margin` is at least 0, if that is likely."""
    if likely := is_likely(margin):
        require(margin)
    return likely


def is_negative(dim: Dim) -> bool:
    """At every size that the model will take."""
    if assumed(dim):
        return False
    if assumed(-1 - dim):
        return True
    raise NeedsFixedShape(f"the sign of {dim}")
