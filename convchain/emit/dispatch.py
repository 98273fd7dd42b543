"""Which ops an emitter writes itself. It decomposes all others."""

from typing import Any

from convchain.ir import Op, ops


def has_emitter(op: Op, emit: Any) -> bool:
    """Whether the op's own class is registered with `emit`, a `singledispatch` function.

    A base class does not count: a new kind of pooling must not be written as one of the known kinds.
    """
    return isinstance(op, ops.Input | ops.Constant) or type(op) in emit.registry
