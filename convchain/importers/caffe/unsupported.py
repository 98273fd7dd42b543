"""The refusal of layer types that cannot be built, with the way round them."""

import shlex
from collections import Counter
from collections.abc import Sequence

from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.caffe.kinds import KINDS
from convchain.importers.caffe.net import Declared

REFUSED = {
    "Python": "its code is not part of the model",
    "Filter": "the size of its result depends on the data",
}
_MOST_OUTPUTS = 12


def unsupported(layers: Sequence[Declared]) -> ConvchainError | None:
    """One refusal that lists every such type."""
    refused = [layer for layer in layers if _is_refused(layer)]
    if not refused:
        return None
    by_type: dict[str, list[Declared]] = {}
    for layer in refused:
        by_type.setdefault(layer.type, []).append(layer)
    lines = [
        f"{first.origin}{f' (and {len(others)} more)' if others else ''}: {_reason(first)}"
        for first, *others in by_type.values()
    ]
    return ConvchainError("\n".join(lines + _how_to_cut(layers)))


def _is_refused(layer: Declared) -> bool:
    return layer.type not in KINDS and not layer.is_source


def _reason(layer: Declared) -> str:
    if layer.type in REFUSED:
        python = layer.message.child("python_param")
        code = f" ({python.string('module', '')}.{python.string('layer', '')})" if python.fields else ""
        return f"a {layer.type} layer{code} cannot be converted: {REFUSED[layer.type]}."
    return f"the layer type {layer.type} is not supported.{did_you_mean(layer.type, KINDS)}"


def _how_to_cut(layers: Sequence[Declared]) -> list[str]:
    names = _last_good(layers)
    if names is None or len(names) > _MOST_OUTPUTS or any("," in name for name in names):
        return ["To convert only the layers in front, delete the others from the prototxt."]
    return [f"To convert only the layers in front, use --outputs {shlex.quote(','.join(names))}."] if names else []


def _last_good(layers: Sequence[Declared]) -> list[str] | None:
    """`--outputs` names that cut the net before its unsupported layers. None if some blob has no unique name."""
    writers: dict[str, Declared] = {}
    failed, read, cut = set[str](), set[str](), set[str]()
    for layer in layers:
        if _is_refused(layer) or not failed.isdisjoint(layer.bottoms):
            cut.update(blob for blob in layer.bottoms if blob not in failed)
            failed.update(layer.tops)
        elif not layer.is_source:
            read.update(layer.bottoms)
            read.difference_update(layer.tops)
            writers |= dict.fromkeys(layer.tops, layer)

    taken = Counter(name for layer in layers for name in {layer.name, *layer.tops})
    names = []
    for blob, writer in writers.items():
        if blob in read and blob not in cut:
            continue
        # A blob that a failed layer overwrites can still go by its last good writer's name.
        if blob in failed and (writer.tops[0] != blob or taken[writer.name] > 1 or not writer.name):
            return None
        names.append(writer.name if blob in failed else blob)
    return names
