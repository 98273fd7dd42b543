"""What py-faster-rcnn's scripts do around a net: they size its inputs, prepare the photo and decode the boxes."""

from collections.abc import Sequence
from dataclasses import replace

from convchain.artifact.preprocessing import SHORT_SIDE, Preprocessing
from convchain.importers.caffe.net import Declared
from convchain.importers.caffe.rcnn import PYTHON_PROPOSAL, is_unused, moved, photo_scales
from convchain.importers.imported import Imported, Note
from convchain.ir import Graph, Node, Origin, at, ops
from convchain.ir.build import along, concat, narrow, reshape
from convchain.ir.detection import NmsRule
from convchain.ir.dims import is_static, static_volume, substitute, symbol, volume
from convchain.ir.images import IMAGE_INFO
from convchain.ir.layers import proposed_regions, second_stage
from convchain.options import Options

_PROPOSERS, _POOLS = ("Proposal", PYTHON_PROPOSAL), ("ROIPooling", "PSROIPooling")
# The public files declare these sizes, though their scripts reshape the input for every photo.
_PLACEHOLDERS = ((224, 224), (600, 600))
_TYPICAL_SIZE = {"height": SHORT_SIDE, "width": SHORT_SIDE * 4 // 3}
_TYPICAL_REGIONS = 300
_PIXEL_MEANS = (102.9801, 115.9465, 122.7717)
_USUAL_NMS = NmsRule(iou=0.3)


def without_placeholders(
    sources: dict[str, Node], sizes: dict[str, int], layers: Sequence[Declared], options: Options
) -> tuple[dict[str, Node], dict[str, int]]:
    """The inputs and their symbols' sizes, where extents that the file only holds a place for have become dynamic."""
    if options.outputs or not any(layer.type in (*_PROPOSERS, *_POOLS) for layer in layers):
        return sources, sizes
    regions = {name for layer in layers if layer.type in _POOLS for name in layer.bottoms[1:]}
    opened = dict(sources)
    for name, node in sources.items():
        if not isinstance(node.op, ops.Input) or name in options.input_shapes:
            continue
        shape = list(node.shape)
        size = tuple(substitute(dim, sizes) for dim in shape[2:])
        if shape[1:2] in ([1], [3]) and size in _PLACEHOLDERS and not isinstance(options.size, tuple):
            shape[2:], sizes = (symbol("height"), symbol("width")), sizes | _TYPICAL_SIZE
        elif name in regions and shape[:1] == [1] and options.batch is None:
            shape[0], sizes = symbol("regions"), sizes | {"regions": _TYPICAL_REGIONS}
        else:
            continue
        with at(node.origin):
            opened[name] = ops.Input(name, node.type.with_shape(shape))()
    return opened, sizes


def completed(imported: Imported, layers: Sequence[Declared], options: Options) -> Imported:
    """With photo preparation if the net proposes regions, and with boxes if it also scores them."""
    if not any(layer.type in _PROPOSERS for layer in layers):
        return imported
    imported = _with_photos(_with_empty_fillers(imported), layers, options)
    return imported if options.outputs else _with_boxes(imported, options)


def _rows_by_region(graph: Graph) -> tuple[Node, list[Node]] | None:
    """If the net pools over one list of proposed regions: that list, and the outputs that have a row for each."""
    match proposed_regions(graph):
        case [rois]:
            later = second_stage(graph)
            results = [y for y in graph.outputs.values() if y in later and is_static(y.shape)]
            return rois, [y for y in results if y.shape[:1] == rois.shape[:1]]
    return None


def _with_empty_fillers(imported: Imported) -> Imported:
    """The results for Proposal's unused rows become zeros, so that they find nothing."""
    graph, emptied = imported.graph, {}
    if not (found := _rows_by_region(graph)):
        return imported
    rois, results = found
    for y in results:
        with at(y.origin):
            emptied[y] = ops.Where()(along(is_unused(rois), 0, y.rank), 0, y)
    outputs, tensors = ({key: emptied.get(y, y) for key, y in ys.items()} for ys in (graph.outputs, imported.tensors))
    return replace(imported, graph=Graph(graph.inputs, outputs), tensors=tensors)


def _with_photos(imported: Imported, layers: Sequence[Declared], options: Options) -> Imported:
    inputs, how, notes = imported.graph.inputs, imported.metadata.preprocessing, list(imported.notes)
    file = imported.files[0].name
    photos = [name for name, x in inputs.items() if x.rank == 4 and x.shape[1] in (1, 3) and name != IMAGE_INFO]
    if len(photos) != 1 or len(inputs) != 2:
        return imported
    if IMAGE_INFO not in inputs:
        action = f"to run photos, rename {next(name for name in inputs if name not in photos)}"
        return replace(imported, notes=[*notes, Note(file, f"no input is named {IMAGE_INFO}", action)])
    (photo,) = photos
    how = replace(how or Preprocessing(channel_order="bgr"), fit="short_side")
    normalises = any(layer.type == "BatchNorm" and photo in layer.bottoms for layer in layers)
    if not (options.mean or any(how.mean) or how.mean_image or normalises) and inputs[photo].shape[1] == 3:
        how = replace(how, mean=_PIXEL_MEANS[:: -1 if options.channel_order == "rgb" else 1])
        action = "py-faster-rcnn's applies; if you trained with another, give --mean"
        notes.append(Note(file, "the file gives no mean for photos", action))
    return replace(imported, metadata=replace(imported.metadata, preprocessing=how), notes=notes)


def _with_boxes(imported: Imported, options: Options) -> Imported:
    """Adds the outputs of the head `rcnn`, if the net ends in a softmax and in deltas that suit it."""
    graph = imported.graph
    match _rows_by_region(graph):
        case (rois, [first, second]) if IMAGE_INFO in graph.inputs:
            chances, deltas = sorted((first, second), key=_is_softmax, reverse=True)
        case _:
            return imported
    classes, width = (static_volume(y.shape[1:]) for y in (chances, deltas))
    fits = classes > 1 and width in (4 * classes, 8, 4) and _is_softmax(chances)
    if not fits or not {"rois", "candidates"}.isdisjoint([*graph.inputs, *graph.outputs]):
        return imported
    with at(Origin("candidates", imported.files[0].name)):
        outputs = {**graph.outputs, "rois": rois, "candidates": _candidates(rois, chances, deltas, graph)}
    metadata = replace(imported.metadata, head="rcnn", nms=options.applied_to(_USUAL_NMS, "conf", "max_det"))
    return replace(imported, graph=Graph(graph.inputs, outputs), metadata=metadata, classes=classes)


def _is_softmax(y: Node) -> bool:
    while isinstance(y.op, ops.Reshape | ops.Where):
        y = y.inputs[-1]
    return isinstance(y.op, ops.Softmax)


def _candidates(rois: Node, chances: Node, deltas: Node, graph: Graph) -> Node:
    """[1, R * classes, 6]: a box, score and class for each region and each class but the background."""
    count, info = rois.shape[0], graph.inputs[IMAGE_INFO]
    classes, sets = volume(chances.shape[1:]) - 1, volume(deltas.shape[1:]) // 4
    deltas = reshape(deltas, count, sets, 4)
    # The first set is the background's. R-FCN has one more, for all classes.
    deltas = narrow(deltas, 1, 1, sets - 1) if sets != 1 else deltas
    boxes = moved(reshape(narrow(rois, 1, 1, 4), count, 1, 4), deltas, info, photo_scales(info))
    scores = narrow(reshape(chances, count, classes + 1, 1), 1, 1, classes)
    columns = [boxes, scores, along(ops.Range(1, classes)(), 1, 3)]
    return reshape(concat([ops.Expand((count, classes, x.shape[2]))(x) for x in columns], 2), 1, count * classes, 6)
