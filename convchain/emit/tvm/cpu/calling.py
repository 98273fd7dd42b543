"""Calls between generated code and runtime.c."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.planning.memory import aligned
from convchain.emit.tvm.planning.views import Buffer, View
from convchain.emit.tvm.program import Storage


class Scratch:
    """Hands out memory, one tensor after another. Without an address it only counts the bytes."""

    def __init__(self, address: Value = 0) -> None:
        self._address = tir.let(tir.index(address))
        self.size: Index = 0

    def tensor(self, shape: Sequence[Index], dtype: str) -> Tensor:
        start = Pointer.to(tir.argument_address(self._address, self.size, dtype), dtype)
        self.size = tir.let(self.size + aligned(math.prod(shape) * np.dtype(dtype).itemsize))
        return Tensor(start, shape, [tir.let(math.prod(shape[axis + 1 :])) for axis in range(len(shape))])


class Parameters(list[ir.Var]):
    """Each method declares the next one. Their order is that of generated.h."""

    def number(self, dtype: str = "int64") -> Value:
        self.append(ir.Var("number", dtype))
        return self[-1]

    def address(self, dtype: str = "uint8") -> Value:
        self.append(tir.address_parameter("address", dtype))
        return self[-1]

    def array(self, dtype: str) -> Pointer:
        return Pointer.to(self.address(dtype), dtype)

    def scratch(self) -> Scratch:
        return Scratch(self.address())

    def constants(self, storage: Storage) -> Callable[[np.ndarray], Pointer]:
        """The weights. Gives a function that adds an array to them."""
        weights = self.address()

        def added(value: np.ndarray) -> Pointer:
            offset, dtype = storage.constants.offset(View.of(value).buffer), value.dtype.name
            return Pointer.to(tir.argument_address(weights, offset, dtype), dtype)

        return added

    def sizes(self, storage: Storage) -> dict[str, Value]:
        """An array with the value of each symbol."""
        values = self.array("int64")
        return {name: (values + number).load() for number, name in enumerate(storage.typical_sizes)}

    def buffers(self, views: Iterable[View]) -> dict[Buffer, Value]:
        """An array with a `convchain_buffer` for each view, which is an address and a size."""
        fields = self.array("int64")
        return {view.buffer: (fields + 2 * number).load() for number, view in enumerate(views)}


type Writer = Callable[[Parameters], None]


def symbol_of(field: str) -> str:
    """That of the function in a field of `convchain_program`."""
    return f"convchain_generated_{field}"


def function(field: str, write: Writer) -> tirx.PrimFunc:
    parameters = Parameters()
    body = tir.function(lambda: write(parameters)).body
    return internals.as_c_function(tirx.PrimFunc(parameters, body, ir.PrimType("int32")), symbol_of(field))


def call(name: str, *arguments: Value) -> None:
    T.evaluate(tirx.call_extern("int32", name, *arguments))
