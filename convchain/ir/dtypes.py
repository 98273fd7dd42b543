"""The sets of data types that ops accept. A data type is its NumPy name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DTypes:
    description: str  # for messages
    names: tuple[str, ...]

    def __contains__(self, dtype: str) -> bool:
        return dtype in self.names


_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

BOOLEANS = DTypes("booleans", ("bool",))
INDICES = DTypes("int64 indices", ("int64",))
FLOAT32 = DTypes("float32 values", ("float32",))
FLOATS = DTypes("floating-point values", ("float16", "float32", "float64"))
NUMBERS = DTypes("numbers", (*FLOATS.names, *_INTEGERS))
ANY = DTypes("numbers or booleans", (*NUMBERS.names, "bool"))
