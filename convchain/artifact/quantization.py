"""What an int8 artifact records, from which `verify` builds the same arithmetic again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Each tensor's scale and zero point.
type Scales = Mapping[str, tuple[float, int]]


@dataclass(frozen=True)
class Quantization:
    """Tensors have the names that `quantization.tensor_names` gives them."""

    layers: tuple[str, ...]  # those with weights that run in int8
    scales: Scales

    @property
    def is_symmetric(self) -> bool:
        return not any(zero_point for _, zero_point in self.scales.values())

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Quantization:
        scales = {name: (float(scale), int(zero_point)) for name, (scale, zero_point) in record["scales"].items()}
        return cls(tuple(record["layers"]), scales)
