"""Writes the prototxt and the caffemodel."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convchain.artifact.caffe_schema import MAX_CAFFEMODEL_BYTES, METADATA_COMMENT, net_message
from convchain.artifact.metadata import Metadata
from convchain.emit.caffe.layer import EnumValue, Fields
from convchain.emit.caffe.lowering import lowered
from convchain.emit.caffe.net import LayerParameter, Net
from convchain.errors import ConvchainError
from convchain.ir import Graph
from convchain.ir.graph import LARGEST_FLOAT

# The others are named after their type, in snake case.
_BLOCKS = {"Deconvolution": "convolution", "ReLU": "relu", "ArgMax": "argmax"}


def write(graph: Graph, metadata: Metadata, path: Path) -> None:
    """Write `path`, and the caffemodel beside it."""
    layers = Net(lowered(graph)).layers
    _write_caffemodel(layers, path.with_suffix(".caffemodel"))
    net = {"name": path.stem, "layer": [_layer_fields(layer) for layer in layers]}
    lines = [*_introduction(metadata), *_lines(net), METADATA_COMMENT + metadata.to_json()]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")


def _write_caffemodel(layers: Sequence[LayerParameter], path: Path) -> None:
    """StockLayer by layer, since protobuf merges concatenated messages."""
    _check_size(sum(4 * blob.size for layer in layers for blob in layer.blobs))
    with path.open("wb") as file:
        for layer in layers:
            net = net_message()()
            record = net.layer.add(name=_encoded(layer.name), type=layer.type.encode())
            for blob in layer.blobs:
                record.blobs.add(shape={"dim": blob.shape}).data.append(blob.astype("<f4", copy=False).tobytes())
            file.write(net.SerializeToString())
        _check_size(file.tell())


def _check_size(count: int) -> None:
    if count > MAX_CAFFEMODEL_BYTES:
        raise ConvchainError(
            f"The caffemodel needs {count:,} bytes, and Caffe reads at most {MAX_CAFFEMODEL_BYTES:,}. "
            "Use --to onnx or --to tvm."
        )


def _introduction(metadata: Metadata) -> Iterator[str]:
    sources = " and ".join(map(_quoted, metadata.sources)) or "a graph"
    yield f"# For BVLC Caffe 1.0, from {sources}."
    yield "# Padding and slices fit this input size. For another, convert again with --size."
    if how := metadata.preprocessing:
        yield f"# Photos, from 0 to 255: {how.describe()}."
    if metadata.random_weights:
        yield "# The weights are random."


def _layer_fields(layer: LayerParameter) -> Fields:
    block = _BLOCKS.get(layer.type) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", layer.type).lower()
    param = {key: value for key, value in layer.param.items() if value is not None}
    wiring = {"bottom": list(layer.bottoms), "top": list(layer.tops)}
    return {"name": layer.name, "type": layer.type, **wiring, f"{block}_param": param or None}


def _lines(fields: Fields) -> Iterator[str]:
    for key, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if key == "shape":
                yield " ".join(["shape {", *_lines(value), "}"])
            elif isinstance(value, dict):
                yield from (f"{key} {{", *(f"  {line}" for line in _lines(value)), "}")
            elif value is not None:
                yield f"{key}: {_scalar(value)}"


def _scalar(value: Any) -> str:
    match value:
        case EnumValue():
            return value
        case str():
            return _quoted(value)
        case bool():
            return str(value).lower()
        case float() if abs(value) < LARGEST_FLOAT:  # the shortest decimal for the largest float32 reads as infinity
            return str(np.float32(value)).removesuffix(".0")
    return str(value)


def _quoted(name: str) -> str:
    """No name can end its string or its line."""

    def escaped(char: str) -> str:
        if char in '"\\':
            return f"\\{char}"
        return char if char.isprintable() else "".join(f"\\{byte:03o}" for byte in _encoded(char))

    return f'"{"".join(map(escaped, name))}"'


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")
