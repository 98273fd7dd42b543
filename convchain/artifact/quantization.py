"""What an int8 artifact records, from which `verify` builds the same arithmetic again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Each tensor's scale and zero point.
type Scales = Mapping[str, tuple[float, int]]
# The outputs of one Winograd transform, down and across.
type Patch = tuple[int, int]


@dataclass(frozen=True)
class Quantization:
    """In ONNX, tensors have the names that `quantization.tensor_names` gives them. A module has its layers' names."""

    layers: tuple[str, ...]  # those with weights that run in int8
    scales: Scales  # none in a module, which finds its scales at run time
    patches: Mapping[str, Patch] = field(default_factory=dict)  # of a module's layers
    dot_product: str = ""  # the processor's extension for which a module's weights are rounded

    @property
    def is_symmetric(self) -> bool:
        return not any(zero_point for _, zero_point in self.scales.values())

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Quantization:
        scales = {name: (float(scale), int(zero_point)) for name, (scale, zero_point) in record["scales"].items()}
        patches = {name: (int(down), int(across)) for name, (down, across) in record.get("patches", {}).items()}
        return cls(tuple(record["layers"]), scales, patches, record.get("dot_product", ""))
