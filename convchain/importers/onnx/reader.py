"""From the file to an `Imported`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto, TensorProto

from convchain.artifact.metadata import ONNX_KEY, Metadata
from convchain.artifact.ultralytics import Export
from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.imported import Imported, as_outputs
from convchain.importers.onnx import assumptions, signature
from convchain.importers.onnx.call import Context
from convchain.importers.onnx.evaluation import Evaluation
from convchain.importers.onnx.file import TensorReader, parse, text
from convchain.importers.onnx.operators.nms import fuse_nms
from convchain.importers.onnx.repairs import EXPORT_AGAIN, Repairs
from convchain.importers.onnx.steps import needed_for, steps_of
from convchain.importers.onnx.versions import possible_opsets
from convchain.importers.shapes import chosen_shapes
from convchain.ir import Dim, Graph, Node, Origin, Shape, TensorType, at, ops
from convchain.ir.build import cast
from convchain.ir.images import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, is_channels_last
from convchain.options import Options

_LAST_IR_WITH_WEIGHTS_AS_INPUTS = 3


def read(path: Path, options: Options) -> Imported:
    model = parse(path)
    try:
        return _imported(model, path, options)
    except ConvchainError as error:
        raise ConvchainError(f"{path}: {str(error).removeprefix(f'{path.name}: ')}") from error


def _imported(model: ModelProto, path: Path, options: Options) -> Imported:
    keys = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    recorded = Metadata.from_json(keys[ONNX_KEY], "it") if ONNX_KEY in keys else None
    repairs = Repairs()
    initializers = _initializers(model, repairs)
    fed = [x for x in model.graph.input if text(x.name) not in initializers]
    steps, latest = steps_of(model.graph, {*initializers, *(text(x.name) for x in fed)}, repairs)
    cuts = {**{step.name: step.outputs[0] for step in steps if step.outputs}, **latest}
    results = _chosen_results(cuts, options.outputs) or {
        name: latest.get(name, name) for name in (text(x.name) for x in model.graph.output)
    }
    steps = needed_for(results.values(), fuse_nms(steps))
    if options.outputs:
        used = {*results.values(), *(name for step in steps for name in step.reads)}
        fed = [x for x in fed if text(x.name) in used]

    declared = signature.declared_types(fed, options)
    shapes, replaced = _chosen_shapes({name: x.shape for name, x in declared.items()}, options)
    with at(Origin(file=path.name)):
        inputs = {name: ops.Input(name, x.with_shape(shapes[name]))() for name, x in declared.items()}
    widened = {name: _widened(name, x, repairs) for name, x in inputs.items()}
    is_resized = not all(_allows(declared[name].shape, shape, {}) for name, shape in shapes.items())
    opsets = possible_opsets(model, steps, repairs)
    context = Context(opsets, TensorReader(path), repairs, _rebatched(declared, shapes), is_resized)
    export = None if recorded else Export.of(keys)
    own_sizes = {
        **(recorded.default_sizes if recorded else {}),
        **(export.default_sizes(list(shapes.values())) if export else {}),
        **replaced,
    }
    with assumptions.gathering(own_sizes) as assumed:
        values = Evaluation(path.name, initializers, context, cuts).run(steps, widened, results.values())
        if context.slopes_are_per_channel and context.slopes_were_unclear:
            values = Evaluation(path.name, initializers, context, cuts).run(steps, widened, results.values())

    is_as_declared = all(_allows(declared[name].shape, shape, replaced) for name, shape in shapes.items())
    if is_as_declared:
        final = {name: values[version] for name, version in latest.items() if version in values}
        signature.check_declared([*model.graph.output, *model.graph.value_info], final, repairs)
    infos = {text(x.name): x for x in model.graph.output}
    tensors = {name: signature.as_output(values[tensor], infos.get(name)) for name, tensor in results.items()}
    whole = assumptions.recorded_in(Graph(inputs, tensors), assumed, context.measured)
    graph = Graph(whole.inputs, as_outputs(whole.outputs, inputs))
    metadata = Metadata("onnx", default_sizes=signature.default_sizes(graph, own_sizes))
    metadata = metadata.with_recorded(recorded, graph.outputs) if recorded else metadata
    metadata = export.added_to(metadata.describing(graph)) if export else metadata
    classes = len(metadata.names) if export else None
    well_formed = is_as_declared and not repairs.notes
    return Imported(
        graph, metadata, list(context.tensors.files), whole.outputs, repairs.notes, classes, well_formed=well_formed
    )


def _initializers(model: ModelProto, repairs: Repairs) -> dict[str, TensorProto]:
    if model.graph.sparse_initializer:
        raise ConvchainError("sparse initializers are not supported. Save the model with dense ones.")
    initializers: dict[str, TensorProto] = {}
    for tensor in model.graph.initializer:
        name = text(tensor.name)
        if name in initializers:
            if initializers[name] != tensor:
                raise ConvchainError(f"two different initializers are named {name!r}. {EXPORT_AGAIN}")
            repairs.add(f"initializer {name!r}", "it is stored twice", "one copy is used")
        initializers[name] = tensor
    unlisted = initializers.keys() - {text(x.name) for x in model.graph.input}
    if unlisted and model.ir_version <= _LAST_IR_WITH_WEIGHTS_AS_INPUTS:
        fault = f"IR version {model.ir_version} wants initializers listed as inputs, and {len(unlisted)} are not"
        repairs.add("the model", fault, "they are constants all the same")
    return initializers


def _chosen_results(cuts: Mapping[str, str], chosen: Sequence[str]) -> dict[str, str]:
    """For each output, the tensor that it is. `cuts` gives that for the name of each node and tensor."""
    for name in chosen:
        if name not in cuts:
            raise ConvchainError(f"--outputs names {name!r}, which is no tensor or node.{did_you_mean(name, cuts)}")
    return {name: cuts[name] for name in chosen}


def _chosen_shapes(declared: Mapping[str, Shape], options: Options) -> tuple[dict[str, Shape], dict[str, int]]:
    """`--size` means height and width also where Keras has put the channels last."""
    channels_last = [name for name, shape in declared.items() if options.size and is_channels_last(shape)]

    def reordered(shapes: Mapping[str, tuple], order: Sequence[int]) -> dict:
        return {k: tuple(v[a] for a in order) if k in channels_last and len(v) == 4 else v for k, v in shapes.items()}

    options = replace(options, input_shapes=reordered(options.input_shapes, TO_CHANNELS_FIRST))
    shapes, replaced = chosen_shapes(reordered(declared, TO_CHANNELS_FIRST), options)
    return reordered(shapes, TO_CHANNELS_LAST), replaced


def _widened(name: str, x: Node, repairs: Repairs) -> Node:
    if x.dtype not in ("float16", "float64"):
        return x
    repairs.add(f"input {name!r}", f"it is {x.dtype}", "the model is computed in float32")
    return cast(x, "float32")


def _rebatched(declared: Mapping[str, TensorType], chosen: Mapping[str, Shape]) -> tuple[int, Dim] | None:
    batches = ((x.shape[0], chosen[name][0]) for name, x in declared.items() if x.shape and chosen[name])
    return next(((old, new) for old, new in batches if isinstance(old, int) and old != new), None)


def _allows(declared: Shape, chosen: Shape, sizes: Mapping[str, int]) -> bool:
    """Whether the original model takes `chosen`, with `sizes` for the symbols that the options brought in."""
    pairs = zip(declared, chosen, strict=False)
    return len(declared) == len(chosen) and all(a == sizes.get(str(b), b) for a, b in pairs if isinstance(a, int))
