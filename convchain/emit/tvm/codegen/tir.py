"""A small vocabulary for writing TIR as plain Python.

Loops are generators, so `for i in loop(n):` emits a TIR loop, and runs its Python body once to fill it.
Indices are Python integers where they are known now, and integer expressions where they are not.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from tvm import ir, sym, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.internals import ON_STACK

Index = Any  # an int, or a TIR integer
Value = Any  # a TIR scalar or vector
Condition = Any  # a bool, or a TIR one

# Kernels compute in the second type what memory holds in the first.
_COMPUTED_AS = {"float16": "float32"}
_index_type = ContextVar("index_type", default="int64")
_LONGEST_BUFFER = {"int32": 2**31 - 1, "int64": 2**40}


def computed_as(dtype: str) -> str:
    return _COMPUTED_AS.get(dtype, dtype)


def index(value: Index) -> Value:
    return tirx.IntImm(_index_type.get(), value) if isinstance(value, int) else value


def let(value: Any) -> Any:
    """Binds `value` to a variable here. TVM cannot bind a vector of booleans, so LLVM is left to share those."""
    if isinstance(value, int | ir.Var) or str(getattr(value.ty, "dtype", "")).startswith("boolx"):
        return value
    return T.Bind(value)


def simplified(value: Index) -> Index:
    """A Python integer, if the expression comes to one."""
    value = sym.Analyzer().simplify(index(value))
    return value.value if isinstance(value, tirx.IntImm) else value


def smaller(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.Min(index(a), index(b))


def larger(a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.Max(index(a), index(b))


def quotient(a: Index, b: Index) -> Index:
    """For numbers that are not negative, which saves the sign correction of a floor division."""
    return a // b if isinstance(a, int) and isinstance(b, int) else tirx.truncdiv(index(a), index(b))


def ceil_quotient(a: Index, b: Index) -> Index:
    return quotient(a + (b - 1), b)


def unravel(flat: Index, extents: Sequence[Index]) -> list[Index]:
    """The row-major coordinates of a position."""
    coordinates: list[Index] = []
    for axis in reversed(range(len(extents))):
        if all(isinstance(extent, int) and extent == 1 for extent in extents[:axis]):
            return [0] * axis + [flat, *reversed(coordinates)]
        outer = let(quotient(flat, extents[axis]))
        coordinates.append(
            0 if isinstance(extents[axis], int) and extents[axis] == 1 else let(flat - outer * extents[axis])
        )
        flat = outer
    return []


def ravel(coordinates: Sequence[Index], extents: Sequence[int]) -> Index:
    """The inverse of `unravel`."""
    return dot(coordinates, [math.prod(extents[axis + 1 :]) for axis in range(len(extents))])


def dot(coordinates: Sequence[Index], strides: Sequence[Index]) -> Index:
    return sum(at * stride for at, stride in zip(coordinates, strides, strict=True))


def within(at: Index, extent: Index) -> Condition:
    return both(at >= 0, at < extent)


def both(*conditions: Condition) -> Condition:
    """Logical and, which folds the conditions that are known now."""
    symbolic = [condition for condition in conditions if not isinstance(condition, bool)]
    if any(condition is False for condition in conditions):
        return False
    return tirx.all(*symbolic) if symbolic else True


def loop(start: Index, stop: Index = None, step: int = 1) -> Iterator[Index]:
    """Like `range`. To unroll a loop, use Python's own."""
    if stop is None:
        start, stop = 0, start
    count = ceil_quotient(stop - start, step)
    if isinstance(count, int) and count < 2:
        yield from [start] * max(count, 0)
        return
    with T.serial(index(0), index(let(count))) as iteration:
        yield let(start + iteration * step)


def grid(extents: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
    if not extents:
        yield ()
        return
    for first in loop(extents[0]):
        for others in grid(extents[1:]):
            yield first, *others


def spans(count: Index, *widths: int) -> Iterator[tuple[Index, int]]:
    """Covers `count` items exactly, with (start, width) pairs: a loop for each width, and then the remainder."""
    done: Index = 0
    for width in widths:
        stop = let(done + quotient(count - done, width) * width)
        yield from ((start, width) for start in loop(done, stop, width))
        done = stop
    if not isinstance(count, int):
        yield from ((start, 1) for start in loop(done, count))
    elif done < count:
        yield done, count - done


def when(condition: Condition) -> Iterator[None]:
    """`for _ in when(condition):` is an `if`."""
    if isinstance(condition, bool):
        yield from [None] * condition
        return
    with T.If(condition), T.Then():
        yield


@contextmanager
def repeat_while(condition: Value) -> Iterator[None]:
    with T.While(condition):
        yield


def lanes_of(value: Value) -> int:
    return value.ty.dtype.lanes


def vector_type(dtype: str, width: int) -> str:
    return dtype if width == 1 else f"{dtype}x{width}"


def splat(value: Value | float, width: int, dtype: str = "float32") -> Value:
    scalar = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return scalar if width == 1 else tirx.Broadcast(scalar, width)


def cast(value: Value, dtype: str) -> Value:
    wanted = vector_type(dtype, lanes_of(value))
    if str(value.ty.dtype) == wanted:
        return value
    if str(value.ty.dtype).startswith("bool"):  # TVM's range analysis fails on a cast of a vector comparison
        return select(value, *(splat(number, lanes_of(value), dtype) for number in (1, 0)))
    return tirx.Cast(wanted, value) if _is_float(value) else opaque(tirx.Cast(wanted, value))


def _is_float(value: Value) -> bool:
    return not isinstance(value, int) and str(value.ty.dtype).startswith("float")


def opaque(value: Value) -> Value:
    """Passes a float through a stack slot, which LLVM removes. TVM's analysis fails on floats with known bounds."""
    if not _is_float(value):
        return value
    cell = T.alloc_buffer((1,), str(value.ty.dtype), scope="local", layout=None, annotations=ON_STACK)
    T.buffer_store(cell, value, [0])
    return T.Bind(cell[0])


def lanes(value: Value, picks: Sequence[int]) -> Value:
    """A vector made of some of another's lanes."""
    if list(picks) == list(range(lanes_of(value))):
        return value
    return tirx.Shuffle([value], list(picks))


def largest(values: Sequence[Value]) -> Value:
    return let(reduce(tirx.Max, values))


def select(condition: Condition, a: Value, b: Value) -> Value:
    return (a if condition else b) if isinstance(condition, bool) else opaque(tirx.Select(condition, a, b))


@dataclass(frozen=True)
class Pointer:
    """A position in a flat buffer. Adding an index moves it by that many elements.

    TVM tells LLVM that separate buffers never overlap. So memory that a kernel both writes and reads must be
    reached from one pointer, by addition alone.
    """

    buffer: Any
    dtype: str
    offset: Index = 0

    @classmethod
    def to(cls, address: Value, dtype: str) -> Pointer:
        extent = index(_LONGEST_BUFFER[_index_type.get()])
        return cls(T.decl_buffer((extent,), _stored_as(dtype), let(address), align=1, layout=None), dtype)

    @classmethod
    def local(cls, count: int, dtype: str = "float32") -> Pointer:
        """Stack memory. LLVM keeps it in registers if all its indices are constants."""
        buffer = T.alloc_buffer((count,), _stored_as(dtype), scope="local", align=64, layout=None, annotations=ON_STACK)
        return cls(buffer, dtype)

    @classmethod
    def filled(cls, value: float, count: int = 1, dtype: str = "float32") -> Pointer:
        variable = cls.local(count, dtype)
        variable.store(splat(value, count, dtype))
        return variable

    def __add__(self, offset: Index) -> Pointer:
        return replace(self, offset=self.offset + offset)

    @property
    def address(self) -> Value:
        return tirx.address_of(self.buffer[index(self.offset)])

    @property
    def live(self) -> Value:
        """The element, read anew wherever this expression is evaluated, as a loop's condition must be."""
        return self.buffer[index(self.offset)]

    def where(self, condition: Condition, other: Pointer) -> Pointer:
        """This pointer if the condition holds, else the other."""
        if isinstance(condition, bool):
            return self if condition else other
        here, there = (tirx.reinterpret("uint64", pointer.address) for pointer in (self, other))
        return Pointer.to(tirx.reinterpret(self.address.ty, tirx.Select(condition, here, there)), self.dtype)

    def load(self, width: int = 1, stride: Index = 1) -> Value:
        if width > 1 and isinstance(stride, int) and stride == 0:
            return splat(self.load(), width)
        return let(cast(self.buffer[self._lanes(width, stride)], computed_as(self.dtype)))

    def gather(self, indices: Pointer, scale: Index, width: int, stride: Index, index_stride: Index) -> Value:
        """Like `load`, with each lane moved by `scale` times an index from memory."""
        if width == 1 or (isinstance(index_stride, int) and index_stride == 0):
            return (self + indices.load() * scale).load(width, stride)
        moves = [(indices + lane * index_stride).load() * scale + lane * stride for lane in range(width)]
        return let(tirx.Shuffle([(self + move).load() for move in moves], list(range(width))))

    def store(self, value: Value, stride: Index = 1) -> None:
        value = tirx.const(value, self.dtype) if isinstance(value, int | float) else value
        T.buffer_store(self.buffer, cast(value, _stored_as(self.dtype)), [self._lanes(lanes_of(value), stride)])

    def _lanes(self, width: int, stride: Index) -> Value:
        return index(self.offset) if width == 1 else tirx.Ramp(index(self.offset), index(stride), width)


@dataclass(frozen=True)
class Tensor:
    """A view as a kernel sees it."""

    pointer: Pointer
    shape: Sequence[Index]
    strides: Sequence[Index]

    def at(self, coordinates: Sequence[Index]) -> Pointer:
        return self.pointer + dot(coordinates, self.strides)

    def load(self, coordinates: Sequence[Index], width: int = 1) -> Value:
        """`width` elements along the last axis."""
        return self.at(coordinates).load(width, self.strides[-1])

    def store(self, coordinates: Sequence[Index], value: Value) -> None:
        self.at(coordinates).store(value, self.strides[-1])


def address_parameter(name: str, dtype: str) -> Value:
    return ir.Var(name, ir.PointerType(ir.PrimType(_stored_as(dtype)), "global"))


def byte_address(base: Value, offset: Index, dtype: str) -> Value:
    as_bytes = Pointer.to(tirx.reinterpret(address_parameter("", "uint8").ty, base), "uint8")
    return tirx.reinterpret(address_parameter("", dtype).ty, (as_bytes + offset).address)


def argument_address(base: Value, offset: Index, dtype: str) -> Value:
    """`byte_address` for a call's argument. It declares no buffer, since each nests later statements deeper."""
    moved = tirx.reinterpret("uint64", base) + tirx.Cast("uint64", index(offset))
    return tirx.reinterpret(address_parameter("", dtype).ty, moved)


def function(write_body: Callable[[], None], index_type: str = "int64") -> tirx.PrimFunc:
    token = _index_type.set(index_type)
    try:
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            write_body()
    finally:
        _index_type.reset(token)
    return builder.get()


def _stored_as(dtype: str) -> str:
    return "int8" if dtype == "bool" else dtype
