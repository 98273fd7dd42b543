"""Reads a prototxt and its caffemodel."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from convchain.artifact.caffe_schema import METADATA_COMMENT
from convchain.artifact.metadata import Metadata, check_within_graph_nms
from convchain.errors import ConvchainError
from convchain.importers.caffe import rcnn_net
from convchain.importers.caffe.blobs import read_blobs
from convchain.importers.caffe.builder import Builder
from convchain.importers.caffe.caffemodel import read_caffemodel
from convchain.importers.caffe.inputs import preprocessing, source_nodes
from convchain.importers.caffe.layer import Context
from convchain.importers.caffe.net import Net, inference_net
from convchain.importers.caffe.pooling import patched_pools
from convchain.importers.caffe.prototxt import parse
from convchain.importers.caffe.resizing import zooming_layers
from convchain.importers.caffe.unsupported import unsupported
from convchain.importers.caffe.vendors import precision_notes
from convchain.importers.caffe.weights import SUFFIX, Weights
from convchain.importers.files import find_weights, read_text
from convchain.importers.imported import Imported, Note, as_outputs
from convchain.ir import Graph, Node, ops
from convchain.ir.detection import NmsRule
from convchain.ir.graph import ancestors
from convchain.options import Options

# Forks that give a layer another size, and leave no trace in the file: the layers that each changes, and how.
_SIZINGS = {
    "darknet2caffe": (patched_pools, "this pooling keeps its input's size"),
    "OpenVINO": (zooming_layers, "zoom_factor multiplies the size"),
}


def read(path: Path, options: Options) -> Imported:
    if options.outputs:
        options.refuse("conf", "max_det", because="--outputs gives plain tensors, not detections")
    # A byte that is not UTF-8 becomes an escape sequence, which a quoted string decodes to that byte.
    text = read_text(path, "prototxt", errors="backslashreplace")
    root = parse(text, path.name)
    net = inference_net(root, options.input_shapes)
    if not options.outputs and (refusal := unsupported(net.layers)):
        raise refusal
    sources, sizes = rcnn_net.without_placeholders(*source_nodes(root, net, options), net.layers, options)
    caffemodel = find_weights(path, SUFFIX, options)
    stored = read_caffemodel(caffemodel) if caffemodel else None
    given = read_blobs(options.blobs, net.layers)

    def build(sizing: str) -> Builder:
        notes: list[Note] = []
        weights = Weights(path, net.layers, stored, given, options.random_weights, notes)
        return Builder(sources, net.layers, Context(weights, notes, sizing))

    built = _by_the_rule_that_works(build, net, sizes)
    graph = _graph(built, sources, options)
    notes = built.context.notes
    notes += precision_notes([root, *(layer.message for layer in net.layers)])
    if net.training_layers:
        names = ", ".join(layer.origin.layer for layer in net.training_layers)
        notes.append(Note(path.name, f"only training needs {names}", "left out"))

    metadata = Metadata("caffe", default_sizes={name: sizes[name] for name in graph.symbols})
    how, mean_files = preprocessing(net.layers, path.parent, options, notes)
    metadata = replace(metadata, preprocessing=how)
    if recorded := Metadata.from_comment(text, METADATA_COMMENT, path.name):
        if set(recorded.outputs) == set(graph.outputs):  # Caffe sorts them by name
            graph = Graph(graph.inputs, {name: graph.outputs[name] for name in recorded.outputs})
        metadata = metadata.with_recorded(recorded, graph.outputs)
    classes: int | None = None
    match [built.context.detectors.get(node) for node in graph.outputs.values()]:
        case [(int(classes), NmsRule() as limits)]:
            check_within_graph_nms(options, limits, "ssd", str(path))
            usual = NmsRule(max(NmsRule.conf, limits.conf), limits.iou, min(NmsRule.max_det, limits.max_det))
            metadata = replace(metadata, head="ssd", nms=options.applied_to(usual, "conf", "max_det"), graph_nms=limits)
    tensors = {name: value for name, value in built.tensors.items() if isinstance(value, Node)}
    blob_files = [file for file in options.blobs.values() if isinstance(file, Path)]
    files = [path, *([caffemodel] if caffemodel else []), *blob_files, *mean_files]
    imported = Imported(graph, metadata, files, tensors, list(dict.fromkeys(notes)), classes)
    imported = rcnn_net.completed(imported, net.layers, options)
    if not imported.metadata.nms:
        options.refuse("conf", "max_det", because="the net is no Faster R-CNN, and its one output no DetectionOutput")
    return imported


def _by_the_rule_that_works(build: Callable[[str], Builder], net: Net, sizes: Mapping[str, int]) -> Builder:
    """The usual sizes, unless the net fits together only with those of a fork."""

    def faults(built: Builder) -> int:
        nodes = {name: value for name, value in built.tensors.items() if isinstance(value, Node)}
        return len(built.failures) + bool(sizes and not Graph({}, nodes).size_rules.allow(sizes))

    stock = build("")
    stock_faults = faults(stock)
    for fork, (changed_by, rule) in _SIZINGS.items():
        if stock_faults and (changed := changed_by(net.layers)) and faults(patched := build(fork)) < stock_faults:
            finding = f"the net fits together only if {rule}"
            patched.context.notes += [Note(str(layer.origin), finding, f"read as {fork}'s") for layer in changed]
            return patched
    return stock


def _graph(built: Builder, sources: Mapping[str, Node], options: Options) -> Graph:
    if built.failures and not options.outputs:
        raise built.failures[0]
    inputs = {name: node for name, node in sources.items() if isinstance(node.op, ops.Input)}
    tensors, outputs = built.tensors, {}
    for name in [name for name in options.outputs if name in tensors] if options.outputs else built.unread:
        if isinstance(value := tensors[name], ConvchainError):
            raise value
        outputs[name] = value
    outputs = as_outputs(outputs, inputs)
    if options.outputs:
        needed = set(ancestors(outputs.values()))
        first = next(iter(inputs))  # kept, since its shape defines the symbols
        inputs = {name: node for name, node in inputs.items() if node in needed or name == first}
    elif not outputs:
        raise ConvchainError("The net has no output: some layer reads every blob. Choose outputs with --outputs.")
    return Graph(inputs, outputs)
