"""Runs through the layers in order, keeping track of what each blob holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.caffe.kinds import KINDS, Kind, layer_fields
from convchain.importers.caffe.layer import CaffeLayer, Context
from convchain.importers.caffe.net import Declared
from convchain.importers.caffe.unsupported import unsupported
from convchain.ir import Node, ShapeError, at
from convchain.ir.build import reshape

# A failed layer's tops hold its error, which is raised only if an output depends on them.
type Value = Node | ConvchainError

_RENAME = "Give the top a new name, here and in the later layers that read it."


@dataclass(eq=False)
class Memory:
    """The storage that a blob shares with its views."""

    last_written: Value | None = None  # by a layer that works in place


class Blob:
    def __init__(self, value: Value, memory: Memory | None = None) -> None:
        self.memory = memory or Memory()
        self.is_read = False  # since it was last written
        self._value, self._seen = value, self.memory.last_written

    @property
    def value(self) -> Value:
        written = self.memory.last_written
        if written is not None and written is not self._seen and isinstance(self._value, Node):
            self._value = reshape(written, *self._value.shape) if isinstance(written, Node) else written
            self._seen = written
        return self._value

    def overwrite(self, value: Value) -> None:
        self._value = self._seen = self.memory.last_written = value
        self.is_read = False


class Builder:
    def __init__(self, sources: Mapping[str, Node], layers: Sequence[Declared], context: Context) -> None:
        self.context = replace(context, fields_in_use=frozenset(key for each in layers for key in each.message.fields))
        self.blobs = {name: Blob(node) for name, node in sources.items()}
        self.results: dict[str, Value] = {}  # the first top of each layer, by the layer's name
        self.failures: list[ConvchainError] = []
        self._layer_fields = layer_fields()
        self._unsupported = unsupported(layers)
        for layer in layers:
            if not layer.is_source:
                self._add(layer)

    @property
    def tensors(self) -> dict[str, Value]:
        return self.results | {name: blob.value for name, blob in self.blobs.items()}

    @property
    def unread(self) -> list[str]:
        """Caffe's outputs, in Caffe's order."""
        return sorted(name for name, blob in self.blobs.items() if not blob.is_read)

    def _add(self, declared: Declared) -> None:
        for name in declared.bottoms:
            if name not in self.blobs:
                problem = f"it reads {name}, but no earlier layer writes that.{did_you_mean(name, self.blobs)}"
                raise declared.message.error("bottom", problem)
        bottoms = [self.blobs[name] for name in declared.bottoms]
        tops, is_view = self._results(declared, [blob.value for blob in bottoms])
        read_before = [blob.is_read for blob in bottoms]
        for blob in bottoms:
            blob.is_read = True

        for index, (name, value) in enumerate(zip(declared.tops, tops, strict=True)):
            if name not in self.blobs:
                self.blobs[name] = Blob(value, bottoms[0].memory if is_view else None)
            elif name not in declared.bottoms[index : index + 1]:
                raise declared.message.error("top", f"an earlier layer already writes {name}. {_RENAME}")
            elif read_before[index]:
                raise declared.message.error("top", f"it overwrites {name}, which an earlier layer reads. {_RENAME}")
            else:
                self.blobs[name].overwrite(value)
        if tops and declared.name:
            self.results.setdefault(declared.name, tops[0])

    def _results(self, declared: Declared, bottoms: list[Value]) -> tuple[Sequence[Value], bool]:
        """The layer's tops, and whether they are views of its bottom."""
        failure = next((value for value in bottoms if isinstance(value, ConvchainError)), None)
        if failure is None and declared.type not in KINDS:
            failure = self._unsupported
        if failure is None:
            try:
                with at(declared.origin):
                    return self._build(KINDS[declared.type], declared, bottoms)
            except ConvchainError as error:
                failure = error
                self.failures.append(error)
        return [failure] * len(declared.tops), False

    def _build(self, kind: Kind, declared: Declared, bottoms: list[Value]) -> tuple[Sequence[Node], bool]:
        declared.message.check_fields(self._layer_fields)
        layer = CaffeLayer(declared, declared.message.child(kind.block), self.context, may_overwrite=kind.in_place)
        layer.param.check_fields((*kind.fields, "engine"))
        least, most = kind.bottoms
        if not least <= len(bottoms) <= most:
            bound = f"at least {least}" if len(bottoms) < least else f"at most {most}"
            raise ShapeError(f"it has {len(bottoms)} bottoms, but {kind.name} takes {bound}.")

        result = kind.build(layer, *bottoms)
        tops = [result] if isinstance(result, Node) else result
        if len(tops) != len(declared.tops):
            raise ShapeError(f"it names {len(declared.tops)} tops, but gives {len(tops)}.")
        if not (layer.may_overwrite or layer.is_view) and not set(declared.tops).isdisjoint(declared.bottoms):
            raise ShapeError(f"{kind.name} cannot work in place: Caffe would overwrite what it reads. {_RENAME}")
        self.context.weights.check_all_taken(declared, layer.blobs_taken)
        return tops, layer.is_view
