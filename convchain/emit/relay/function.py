"""The syntax of Relay's text format."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convchain.emit.names import Names
from convchain.emit.topi import identifier
from convchain.ir import TensorType

_KEYWORDS = "def else extern fn free_var if inff let match ref ref_read ref_write type"
# Inputs are fed as keyword arguments to the graph executor's `set_input`, which has these of its own.
_ARGUMENTS = "key self value"


class Function:
    """Collects `@main`. A value is the text that refers to it."""

    def __init__(self) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self.layer = ""  # in the source model; it names what is added next
        self._names = Names(f"{_KEYWORDS} {_ARGUMENTS}".split())
        self._parameters: list[str] = []
        self._bindings: list[str] = []

    def parameter(self, name: str, x: TensorType) -> str:
        variable = f"%{self._names.fresh(identifier(name))}"
        self._parameters.append(f"{variable}: Tensor[({', '.join(map(str, x.shape))}), {x.dtype}]")
        return variable

    def constant(self, value: np.ndarray, role: str) -> str:
        """A plain number is written in place, and any other array becomes a parameter."""
        if value.ndim == 0 and value.dtype == np.float32 and not np.isnan(value):
            return _literal(value.item())
        variable = self.parameter(f"{self.layer or 'graph'}_{role}", TensorType(value.shape, value.dtype.name))
        self.weights[variable[1:]] = np.asarray(value, order="C")
        return variable

    def call(self, operator: str, *inputs: str, **attributes: Any) -> str:
        variable = f"%{len(self._bindings)}"
        arguments = [*inputs, *(f"{key}={_literal(value)}" for key, value in attributes.items())]
        comment = f"  // {identifier(self.layer)}" if self.layer else ""
        self._bindings.append(f"  {variable} = {operator}({', '.join(arguments)});{comment}\n")
        return variable

    def text(self, results: Sequence[str]) -> str:
        parameters = ",\n".join(f"  {parameter}" for parameter in self._parameters)
        result = results[0] if len(results) == 1 else tuple_of(results)
        return f"def @main(\n{parameters}\n) {{\n{''.join(self._bindings)}  {result}\n}}\n"


def tuple_of(values: Sequence[str]) -> str:
    return f"({', '.join(values)})"


def _literal(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str):
        return f'"{value}"'
    return f"{float(value)}f" if isinstance(value, float) else str(value)
