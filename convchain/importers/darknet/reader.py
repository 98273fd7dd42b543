"""Reads a cfg twice: once to learn what it needs of the weights file, and once with the weights."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from convchain.errors import ConvchainError, file_errors
from convchain.importers.darknet.builder import Built, build
from convchain.importers.darknet.cfg import PICK_A_FORK, Block, parse
from convchain.importers.darknet.dialect import check_could_be_pjreddie, check_keys_were_read, check_sections, evidence
from convchain.importers.darknet.network import Network, OnlyPjreddie
from convchain.importers.darknet.outputs import head_outputs
from convchain.importers.darknet.weights import Header, Tally, WeightsFile, wrong_length
from convchain.importers.files import MAX_WEIGHT_BYTES, checked_size, find_weights, missing_weights
from convchain.importers.imported import Imported, Note
from convchain.importers.random_weights import RandomWeights
from convchain.ir import Graph, Origin, at
from convchain.ir.detection import NmsRule
from convchain.ir.dims import volume
from convchain.ir.graph import ancestors
from convchain.metadata import Metadata, Preprocessing
from convchain.options import Options

WEIGHTS_SUFFIX = ".weights"


def read(path: Path, options: Options) -> Imported:
    blocks, notes = parse(path)
    check_sections(path.name, blocks[1:], options.dialect)
    draft, tally = _draft(path, blocks, options)
    weights = find_weights(path, WEIGHTS_SUFFIX, options)
    if weights:
        built = _with_weights(path, blocks, options, draft, tally, weights)
    elif options.random_weights or not tally.size:
        built = build(path, blocks, options, draft.dialect, RandomWeights(), Header())
    else:
        raise missing_weights(path, WEIGHTS_SUFFIX)
    if built.net.is_pjreddie and not options.dialect:
        notes.append(Note(path.name, "only pjreddie's Darknet can run this model", "read as --dialect pjreddie"))
    files = [path, *([weights] if weights else []), *built.net.files]
    return _imported(built, options, files, notes + built.notes)


def _draft(path: Path, blocks: list[Block], options: Options, because: str | None = None) -> tuple[Network, Tally]:
    """The network without its weights. `because` is a reason to think that it is pjreddie's."""
    dialect = options.dialect
    if not dialect and (because := because or next(evidence(blocks[1:], pjreddie=True), None)):
        check_could_be_pjreddie(path.name, blocks[1:], because)
        dialect = "pjreddie"
    tally = Tally()
    try:
        return build(path, blocks, options, dialect, tally, Header()).net, tally
    except OnlyPjreddie as error:
        if dialect or any(evidence(blocks[1:], pjreddie=False)):
            raise ConvchainError(str(error)) from None
        return _draft(path, blocks, options, because="shortcuts between maps of different sizes")


def _with_weights(
    path: Path, blocks: list[Block], options: Options, draft: Network, tally: Tally, weights: Path
) -> Built:
    size = checked_size(weights, MAX_WEIGHT_BYTES)
    with file_errors("read", weights), weights.open("rb") as file:
        header = Header.read(file, weights)
        if draft.is_pjreddie and not options.dialect and header.is_modern:
            check_keys_were_read(path.name, blocks[1:], weights.name)
        start = header.size(draft.dialect)
        # The forks differ in the header's length and in what [batchnorm] stores. The file's size settles both.
        if not draft.dialect and size != start + tally.size and not any(evidence(blocks[1:], pjreddie=False)):
            other, other_tally = _draft(path, blocks, options, because="weights of this length")
            other_size = header.size("pjreddie") + other_tally.size
            if size == other_size:
                draft, tally, start = other, other_tally, header.size("pjreddie")
            elif options.allow_extra_weights and other_size < min(size, start + tally.size) and not header.is_modern:
                raise ConvchainError(
                    f"{weights}: the forks lay out this model's weights differently, and with "
                    f"--allow-extra-weights the file's size cannot tell them apart; {PICK_A_FORK}."
                )
        stored = size - start
        if stored < tally.size or (stored > tally.size and not options.allow_extra_weights):
            raise wrong_length(weights, stored, tally, *_class_cost(draft, tally))
        file.seek(start)
        built = build(path, blocks, options, draft.dialect, WeightsFile(file, weights), header)
    if stored > tally.size:
        built.notes.append(Note(weights.name, f"{stored - tally.size:,} bytes follow the last layer", "ignored"))
    return built


def _class_cost(net: Network, tally: Tally) -> tuple[int, int]:
    """How many classes there are, and how many bytes one more would add to the layers that score them."""
    stored = [end - start for start, end in pairwise([0, *(end for end, _ in tally.ends)])]

    def per_channel(index: int) -> int:
        return stored[index] // net.nominal(net.layers[index].shape[1])

    if net.heads:
        cost = sum(head.inputs_per_class * per_channel(head.index - 1) for head in net.heads if head.index)
        return net.nominal(net.heads[0].scores.shape[2]), cost
    classes = net.nominal(volume(net.output.shape[1:]))
    last = max((index for index, size in enumerate(stored) if size), default=0)
    return classes, per_channel(last) if net.layers[last].shape[1] == classes else 0


def _imported(built: Built, options: Options, files: list[Path], notes: list[Note]) -> Imported:
    net = built.net
    metadata = Metadata("darknet", _preprocessing(built), default_sizes=net.sizes)
    tensors = {
        name: node
        for index, (section, node) in enumerate(zip(net.sections, net.layers, strict=True))
        for name in (section.origin.layer, str(index))
    }
    raw_outputs, classes = {}, None
    if net.heads and not options.outputs:
        head: Any = options.head or "boxes"
        rule = options.applied_to(NmsRule(distance_power=net.heads[-1].distance_power), "conf", "iou", "max_det")
        with at(Origin("head", files[0].name)):
            outputs = head_outputs(net, head, rule)
        raw_outputs = {} if options.head else head_outputs(net, "raw", rule)
        classes = net.nominal(net.heads[0].scores.shape[2])
        decodable = head == "nms" or (head != "raw" and not any(found.objectness for found in net.heads))
        metadata = replace(metadata, head=head, nms=rule if decodable else None)
    else:
        if options.head != "raw":
            options.refuse("head", "conf", "iou", "max_det", because="the outputs include no detection head")
        outputs = {"output": net.output}
        metadata = replace(metadata, class_parents=net.class_parents.get(net.output, ()))

    needed = [tensors[name] for name in options.outputs if name in tensors] if options.outputs else outputs.values()
    for node in ancestors(needed):
        if node in net.undefined:
            raise net.undefined[node]
    graph = Graph({"input": net.input}, outputs)
    return Imported(graph, metadata, files, tensors, list(dict.fromkeys(notes)), classes, raw_outputs)


def _preprocessing(built: Built) -> Preprocessing:
    """As the fork's own detector or classifier tool prepares a photo."""
    net = built.net
    fit: Any = "stretch"
    if net.heads and net.heads[0].section.block.name == "detection":
        pass  # YOLOv1's tool always stretches
    elif net.is_pjreddie or (net.heads and built.letterbox):
        fit = "letterbox"
    elif not net.heads and all(dim == 1 for dim in net.output.shape[2:]):
        fit = "crop"
    return Preprocessing(fit, sampling="darknet", scale=(1 / 255,))
