"""Calls between generated code and runtime.c."""

from collections.abc import Callable, Iterable

from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm import internals
from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.tir import Pointer, Value
from convchain.emit.tvm.planning.views import Buffer, View
from convchain.emit.tvm.program import Storage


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
