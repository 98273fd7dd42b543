"""What an importer hands back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from convchain.artifact.metadata import Metadata
from convchain.errors import ConvchainError
from convchain.ir import Graph, Node


@dataclass(frozen=True)
class Note:
    """Something that the user should know was ignored, assumed or repaired."""

    place: str
    finding: str
    action: str

    def __str__(self) -> str:
        return f"{self.place}: {self.finding}; {self.action}."


@dataclass(frozen=True)
class Imported:
    graph: Graph  # not yet simplified
    metadata: Metadata
    files: Sequence[Path]  # every file that was read
    tensors: Mapping[str, Node]  # the names at which `outputs` may cut the graph
    notes: Sequence[Note] = ()
    classes: int | None = None  # how many class names a detector needs
    # Outputs for a target that cannot express the default head, if the user chose no head.
    raw_outputs: Mapping[str, Node] = field(default_factory=dict)
    well_formed: bool = False  # an ONNX file that needed no repair, so that onnxruntime can judge the import


def as_outputs(tensors: Mapping[str, Node], inputs: Collection[str]) -> dict[str, Node]:
    """An output that is named like an input gets `_out` appended."""
    for name in tensors:
        if name in inputs and (f"{name}_out" in tensors or f"{name}_out" in inputs):
            raise ConvchainError(f"The output {name} is named like an input, and {name}_out is taken. Rename one.")
    return {name + "_out" * (name in inputs): node for name, node in tensors.items()}
