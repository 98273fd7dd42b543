"""What an artifact says about itself. The JSON form is a stored format: see docs/artifacts.md."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from convchain.artifact.decoding import Decoding
from convchain.artifact.heads import HEADS, Head, head_named
from convchain.artifact.precisions import PRECISIONS
from convchain.artifact.preprocessing import Preprocessing
from convchain.artifact.quantization import Quantization
from convchain.errors import ConvchainError
from convchain.ir.cost import multiply_adds
from convchain.ir.detection import NmsRule
from convchain.ir.dims import Dim, Shape, parse_dim, static
from convchain.ir.graph import Graph, SizeRules, TensorType
from convchain.ir.images import is_image_info
from convchain.options import MAX_DETECTIONS, NMS_OPTIONS, Options, flag
from convchain.version import VERSION

FORMAT_VERSION = 2
ONNX_KEY = "convchain"
# In a compiled module the JSON follows this text, where a search of the file's bytes finds it.
MODULE_MARKER = "convchain-metadata:"
# What parsing a record and picking out its fields can raise.
DAMAGED_RECORD = (ValueError, KeyError, TypeError, AttributeError, SyntaxError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Metadata:
    # Importers fill these in.
    source_format: str
    preprocessing: Preprocessing | None = None  # None: the model does not say
    head: str | None = None  # one of HEADS
    nms: NmsRule | None = None  # None: the outputs do not suffice for NMS
    graph_nms: NmsRule | None = None  # of an NMS in the graph, which no later rule can loosen
    decoding: tuple[Decoding, ...] = ()  # of each Darknet head, in the order of the `raw` outputs
    class_parents: tuple[int, ...] = ()  # where class scores are conditional on a parent; -1 for a root
    default_sizes: Mapping[str, int] = field(default_factory=dict)  # a value for each symbol
    dialect: str | None = None  # the Darknet fork whose arithmetic it follows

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
    quantization: Quantization | None = None  # in int8
    target: Mapping[str, Any] = field(default_factory=dict)
    producer: str = f"convchain {VERSION}"

    @property
    def layout(self) -> Head:
        """How the outputs hold boxes, if they do."""
        return head_named(self.head)

    @property
    def photo_inputs(self) -> Mapping[str, TensorType]:
        """The inputs but for `im_info`, which follows from a photo's size."""
        return {name: x for name, x in self.inputs.items() if not is_image_info(name, x.shape)}

    @property
    def class_count(self) -> int | None:
        """How many classes there are, if the one output is a score for each."""
        match [x.shape for x in self.outputs.values()]:
            case [(_, int(classes), *rest)] if all(dim == 1 for dim in rest):
                return classes
        return None

    @property
    def known_class_count(self) -> int | None:
        """A detector's or a classifier's. Outputs with one class in each row do not show it, which leaves the names."""
        if self.head == "rcnn":
            regions, pairs = static((self.outputs["rois"].shape[0], self.outputs["candidates"].shape[1]))
            return pairs // regions + 1
        for name, y in self.outputs.items():
            width = y.shape[1 if self.layout.transposed else 2] if "scores" in self.layout.columns(name) else None
            if isinstance(width, int):
                return self.layout.width_of("scores", name, width)
        return (None if self.head else self.class_count) or len(self.names) or None

    def describing(self, graph: Graph) -> Metadata:
        inputs, outputs = ({name: x.type for name, x in nodes.items()} for nodes in (graph.inputs, graph.outputs))
        work = sum(map(multiply_adds, graph.nodes))
        return replace(self, inputs=inputs, outputs=outputs, size_rules=graph.size_rules, multiply_adds=work)

    def with_recorded(self, recorded: Metadata, outputs: Iterable[str]) -> Metadata:
        """For a source that convchain wrote: what it says of photos, and of its outputs if they are still the same."""
        how = recorded.preprocessing or self.preprocessing
        kept = replace(self, preprocessing=how, random_weights=recorded.random_weights, dialect=recorded.dialect)
        if list(outputs) != list(recorded.outputs):
            return kept
        of_outputs = ("head", "nms", "graph_nms", "decoding", "class_parents", "names")
        return replace(kept, **{key: getattr(recorded, key) for key in of_outputs})

    def to_json(self) -> str:
        rules = self.size_rules
        record = {
            "format_version": FORMAT_VERSION,
            **asdict(self),
            "preprocessing": self.preprocessing and self.preprocessing.to_record(),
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
            for older in range(version, FORMAT_VERSION):
                record = _MIGRATIONS[older](record)
            for key, known in (("head", HEADS), ("precision", PRECISIONS)):
                if (name := record.get(key)) is not None and name not in known:
                    raise ConvchainError(f"{artifact} has the {key} {name!r}, which is unknown. Upgrade convchain.")
            return cls(**{key: _READERS.get(key, _tuples)(value) for key, value in record.items()})
        except DAMAGED_RECORD as error:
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


def check_within_graph_nms(options: Options, limits: NmsRule, head: str | None, model: str) -> None:
    """Refuses thresholds that ask for detections which the graph's own NMS has already dropped."""
    wanted = options.applied_to(limits, *NMS_OPTIONS)
    conflicts = {
        ("conf", "confidence_threshold"): np.float32(wanted.conf) < np.float32(limits.conf),
        ("iou", "nms_threshold"): np.float32(wanted.iou) != np.float32(limits.iou),
        ("max_det", "keep_top_k"): wanted.max_det > limits.max_det,
    }
    for (option, ssd_field), is_conflict in conflicts.items():
        if is_conflict:
            own, value = getattr(limits, option), getattr(wanted, option)
            if head == "end2end":  # whose thresholds Ultralytics does not record
                raise ConvchainError(
                    f"{model} gives final detections, so {option} {value:g} cannot be applied afterwards. "
                    "Export it from Ultralytics with an output that still needs NMS."
                )
            remedy = f"Convert the cfg with {flag(option)} {value:g}"
            if head == "ssd":
                remedy = f"Set {ssd_field}: {value:g} in the prototxt's DetectionOutput, and convert that"
            raise ConvchainError(
                f"{model} does its own NMS, with {option} {own:g}, so {value:g} cannot be applied afterwards. {remedy}."
            )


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
    "preprocessing": lambda record: record and Preprocessing.from_record(record),
    "nms": lambda record: record and NmsRule(**record),
    "graph_nms": lambda record: record and NmsRule(**record),
    "decoding": lambda records: tuple(map(Decoding.from_record, records)),
    "quantization": lambda record: record and Quantization.from_record(record),
    "multiply_adds": lambda value: parse_dim(str(value)),
    "inputs": _types,
    "outputs": _types,
    "size_rules": lambda record: SizeRules(tuple(map(_dims, record["equal"])), _dims(record["positive"])),
}


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """It knew no mean images, and recorded neither an inferred fork nor the limits of an SSD's own NMS."""
    how, rule = record["preprocessing"], record["nms"]
    unknown_limits = rule and rule | {"conf": 0.0, "max_det": MAX_DETECTIONS}
    return record | {
        "preprocessing": how and how | {"mean_image": None, "crop_fraction": [1.0, 1.0]},
        "graph_nms": {"nms": rule, "ssd": unknown_limits}.get(record["head"]),
        "dialect": record["options"].get("dialect"),
    }


# From the record of each older version to that of the next.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _from_version_1}
