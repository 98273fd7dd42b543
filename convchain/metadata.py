"""What an artifact says about itself. The JSON form is a stored format: see docs/artifacts.md."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from convchain.errors import ConvchainError
from convchain.ir.cost import multiply_adds
from convchain.ir.detection import NmsRule
from convchain.ir.dims import Dim, Shape, parse_dim
from convchain.ir.graph import Graph, SizeRules, TensorType
from convchain.version import VERSION

FORMAT_VERSION = 1
ONNX_KEY = "convchain"
# In a compiled module the JSON follows this text, where a search of the file's bytes finds it.
MODULE_MARKER = "convchain-metadata:"


@dataclass(frozen=True)
class Preprocessing:
    """How a photo becomes the input: fitted to its size, then `(pixel - mean) * scale` on values to 255.

    `mean` and `scale` hold one value, or one for each channel in the model's channel order.
    """

    fit: Literal["stretch", "letterbox", "crop"] = "stretch"
    sampling: Literal["darknet", "half_pixel"] = "half_pixel"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)

    def with_letterbox(self, letterbox: bool | None) -> Preprocessing:
        return self if letterbox is None else replace(self, fit="letterbox" if letterbox else "stretch")


@dataclass(frozen=True)
class Metadata:
    # Importers fill these in.
    source_format: str
    preprocessing: Preprocessing | None = None  # None: the model does not say
    head: Literal["raw", "boxes", "packed", "nms", "ssd"] | None = None
    nms: NmsRule | None = None  # None: the outputs do not suffice for NMS
    class_parents: tuple[int, ...] = ()  # where class scores are conditional on a parent; -1 for a root
    default_sizes: Mapping[str, int] = field(default_factory=dict)  # a value for each symbol

    # Loading adds these.
    names: tuple[str, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict)  # file name to SHA-256
    random_weights: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # those given to `load` that shape the graph
    inputs: Mapping[str, TensorType] = field(default_factory=dict)
    outputs: Mapping[str, TensorType] = field(default_factory=dict)
    size_rules: SizeRules = field(default_factory=SizeRules)
    multiply_adds: Dim = 0

    # Emitters add these.
    precision: str = "fp32"
    target: Mapping[str, Any] = field(default_factory=dict)
    producer: str = f"convchain {VERSION}"

    @property
    def class_count(self) -> int | None:
        """How many classes there are, if the one output is a score for each."""
        match [x.shape for x in self.outputs.values()]:
            case [(_, int(classes), *rest)] if all(dim == 1 for dim in rest):
                return classes
        return None

    def describing(self, graph: Graph) -> Metadata:
        inputs, outputs = ({name: x.type for name, x in nodes.items()} for nodes in (graph.inputs, graph.outputs))
        work = sum(map(multiply_adds, graph.nodes))
        return replace(self, inputs=inputs, outputs=outputs, size_rules=graph.size_rules, multiply_adds=work)

    def with_recorded(self, recorded: Metadata, outputs: Iterable[str]) -> Metadata:
        """For a source that convchain wrote: what it says of photos, and of its outputs if they are still the same."""
        how = recorded.preprocessing or self.preprocessing
        kept = replace(self, preprocessing=how, random_weights=recorded.random_weights)
        if list(outputs) != list(recorded.outputs):
            return kept
        return replace(
            kept, head=recorded.head, nms=recorded.nms, class_parents=recorded.class_parents, names=recorded.names
        )

    def to_json(self) -> str:
        rules = self.size_rules
        record = {
            "format_version": FORMAT_VERSION,
            **asdict(self),
            "inputs": _types_to_json(self.inputs),
            "outputs": _types_to_json(self.outputs),
            "multiply_adds": _dim_to_json(self.multiply_adds),
            "size_rules": {
                "equal": [shape_to_json(pair) for pair in rules.equal],
                "positive": shape_to_json(rules.positive),
            },
        }
        return json.dumps(record)

    @classmethod
    def from_json(cls, text: str, artifact: str) -> Metadata:
        try:
            record = json.loads(text)
            if (version := record.pop("format_version")) > FORMAT_VERSION:
                raise ConvchainError(
                    f"{artifact} has metadata of version {version}, and this convchain reads up to "
                    f"{FORMAT_VERSION}. Upgrade convchain."
                )
            return cls(**{key: _READERS.get(key, _tuples)(value) for key, value in record.items()})
        except (ValueError, KeyError, TypeError, AttributeError, SyntaxError, ArithmeticError, RecursionError) as error:
            raise ConvchainError(f"{artifact} has damaged metadata ({error}). Convert it again.") from error

    @classmethod
    def from_comment(cls, text: str, opening: str, artifact: str) -> Metadata | None:
        """From the last line of `text` that begins with `opening`, if there is one."""
        _, found, rest = text.rpartition(f"\n{opening}")
        return cls.from_json(rest.partition("\n")[0], artifact) if found else None


class Described:
    """What a model and an artifact both tell of themselves."""

    metadata: Metadata

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        return self.metadata.inputs

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        return self.metadata.outputs

    @property
    def names(self) -> tuple[str, ...]:
        """The class names, if there are any."""
        return self.metadata.names


def _dim_to_json(dim: Dim) -> int | str:
    return dim if isinstance(dim, int) else str(dim)


def shape_to_json(shape: Shape) -> list[int | str]:
    return [_dim_to_json(dim) for dim in shape]


def _types_to_json(types: Mapping[str, TensorType]) -> list[dict[str, Any]]:
    return [{"name": name, "shape": shape_to_json(x.shape), "dtype": x.dtype} for name, x in types.items()]


def _dims(values: list[int | str]) -> tuple[Any, ...]:
    return tuple(parse_dim(str(value)) for value in values)


def _types(records: list[dict[str, Any]]) -> dict[str, TensorType]:
    return {record["name"]: TensorType(_dims(record["shape"]), record["dtype"]) for record in records}


def _tuples(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


_READERS: dict[str, Any] = {
    "preprocessing": lambda record: record and Preprocessing(**{k: _tuples(v) for k, v in record.items()}),
    "nms": lambda record: record and NmsRule(**record),
    "multiply_adds": lambda value: parse_dim(str(value)),
    "inputs": _types,
    "outputs": _types,
    "size_rules": lambda record: SizeRules(tuple(map(_dims, record["equal"])), _dims(record["positive"])),
}
