"""Opens an artifact of any format, in a way that shares nothing with the graph that it was written from."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from convchain.artifact.caffe_schema import METADATA_COMMENT
from convchain.artifact.formats import format_of
from convchain.artifact.metadata import Metadata
from convchain.emit.topi import identifier
from convchain.importers.files import read_text
from convchain.ir import Graph, Node, reference
from convchain.ir.signature import Arrays, Trace
from convchain.options import Options
from convchain.runtime import Runner
from convchain.verification import relay_reader


@dataclass(frozen=True)
class Interpreted:
    """Caffe and Relay files run in the reference, since those frameworks are not at hand."""

    graph: Graph
    metadata: Metadata

    def run(self, inputs: Arrays) -> Arrays:
        return reference.run(self.graph, inputs)

    def trace(self, inputs: Arrays, layers: Collection[str] = ()) -> Trace:
        wanted = {*layers, *map(identifier, layers)}  # as Relay names them
        seen: Trace = []

        def keep(node: Node, value: np.ndarray) -> np.ndarray:
            if not wanted or node.origin.layer in wanted:
                seen.append((node.origin.layer, value))
            return value

        reference.run(self.graph, inputs, keep)
        return seen


def read_back(path: Path) -> Runner | Interpreted:
    format = format_of(path)
    return resolve_name(format.read)(path) if format and format.read else Runner(path)


def read_relay(path: Path) -> Interpreted:
    return Interpreted(*relay_reader.read(path))


def read_caffe(path: Path) -> Interpreted:
    from convchain.importers import caffe

    graph = caffe.read(path, Options()).graph
    made = Metadata.from_comment(read_text(path, "prototxt"), METADATA_COMMENT, str(path))
    return Interpreted(graph, (made or Metadata("caffe")).describing(graph))
