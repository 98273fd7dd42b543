"""`convchain.load`: picks the importer, then does what is the same for every format."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from convchain.artifact.metadata import Metadata
from convchain.artifact.preprocessing import MeanImage, Preprocessing
from convchain.errors import ConvchainError, MissingWeights, did_you_mean, file_errors, some_of
from convchain.importers import IMPORTERS, SOURCE_FORMATS, check_options
from convchain.importers.files import beside, without_txt
from convchain.importers.imported import Imported, Note, as_outputs
from convchain.importers.mean import read_mean
from convchain.importers.names import names_source, one_for_each_class, read_names
from convchain.importers.random_weights import calibrated
from convchain.ir import Graph, Node, Shape
from convchain.ir.dims import substitute
from convchain.ir.images import channels_first
from convchain.ir.rewrites import simplify
from convchain.ir.signature import check_sizes
from convchain.model import Model
from convchain.options import PREPROCESSING_OPTIONS, Options, StrPath, checked_choice, flag
from convchain.system.paths import is_present
from convchain.system.progress import Progress, silent

WEIGHT_SUFFIXES = (".weights", ".caffemodel")


def load(
    path: StrPath,
    weights: StrPath | None = None,
    *,
    format: str | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Model:
    """Read a model. Its suffix tells the format unless `format` does.

    The options are those of the command: see docs/commands.md. Raises ConvchainError for a model
    that cannot be converted exactly.
    """
    path, chosen = Path(path), Options.parse(weights=weights, **options)
    progress(f"Reading {path.name}", 0, 0)
    return _assembled(path, chosen, format, progress)


def load_structure(path: Path, weights: StrPath | None, **options: Any) -> Model:
    """Like `load`, but where there are no weights, values of the right shapes stand in."""
    chosen = Options.parse(weights=weights, **options)
    try:
        return _assembled(path, chosen, None, silent, for_numbers=False)
    except MissingWeights:
        model = _assembled(path, replace(chosen, random_weights=True), None, silent, for_numbers=False)
        return replace(model, metadata=replace(model.metadata, random_weights=False, options=chosen.shaping()))


def source_format(path: Path, given: str | None = None) -> str:
    suffix = without_txt(path).suffix.lower()
    if suffix in WEIGHT_SUFFIXES:
        raise ConvchainError(f"{path} holds weights. Are the arguments swapped? The model's text file goes first.")
    if given is None and suffix not in SOURCE_FORMATS:
        raise ConvchainError(f"Cannot tell the format of {path}: it should end in {' or '.join(SOURCE_FORMATS)}.")
    chosen = checked_choice("format", given or SOURCE_FORMATS[suffix], IMPORTERS)
    if SOURCE_FORMATS.get(suffix, chosen) != chosen:
        raise ConvchainError(f"{path} is no {chosen} model, by its suffix. Use `convchain {SOURCE_FORMATS[suffix]}`.")
    return chosen


def _assembled(path: Path, chosen: Options, format: str | None, progress: Progress, for_numbers: bool = True) -> Model:
    """Unless it is `for_numbers`, the slow steps that change no shape are left out."""
    format = source_format(path, format)
    check_options(format, chosen)
    imported: Imported = import_module(f"convchain.importers.{format}").read(path, chosen)
    outputs, metadata = dict(imported.graph.outputs), imported.metadata
    if chosen.outputs:
        outputs = _cut(imported, chosen.outputs)
        metadata = replace(metadata, head=None, nms=None, graph_nms=None, decoding=(), class_parents=())
    elif metadata.layout.has_nms and not metadata.graph_nms:
        metadata = replace(metadata, graph_nms=metadata.nms)
    raw_outputs = {} if chosen.outputs else imported.raw_outputs

    # Both sets of outputs are simplified together, so that they share their folded weights.
    whole = Graph(imported.graph.inputs, {**outputs, **raw_outputs})
    check_sizes(metadata.default_sizes, whole.size_rules)
    whole = simplify(whole)
    if chosen.random_weights and for_numbers:
        progress("Scaling random weights", 0, 0)
        whole = calibrated(whole, metadata)

    def part(names: Sequence[str], metadata: Metadata) -> tuple[Graph, Metadata]:
        graph = Graph(whole.inputs, {name: whole.outputs[name] for name in names})
        return graph, metadata.describing(graph)

    graph, metadata = part(list(outputs), metadata)
    files, notes = list(imported.files), list(imported.notes)
    metadata = replace(
        metadata,
        preprocessing=_preprocessing(metadata, chosen),
        sources={file.name: _sha256(file) for file in files if for_numbers},
        source_format=format,
        options=chosen.shaping(),
        random_weights=chosen.random_weights or metadata.random_weights,
    )
    if isinstance(chosen.mean, Path):
        files.append(chosen.mean)
    if source := names_source(chosen) or next(filter(is_present, [beside(path, ".names")]), None):
        classes = None if chosen.outputs else imported.classes or metadata.class_count
        metadata, read = _with_names(metadata, source, classes, notes)
        files += read
    raw = Model(*part(list(raw_outputs), replace(metadata, head="raw", nms=None)), files) if raw_outputs else None
    original = path if imported.well_formed and not (chosen.outputs or chosen.random_weights) else None
    return Model(graph, metadata, files, notes, raw, original)


def with_photo_options(metadata: Metadata, options: Options, notes: list[Note]) -> tuple[Metadata, list[Path]]:
    """An artifact's metadata, in which the user's class names and photo options win; and the files that were read."""
    read: list[Path] = []
    if source := names_source(options):
        metadata, read = _with_names(metadata, source, metadata.known_class_count, notes)
    if options.given().keys() & set(PREPROCESSING_OPTIONS):
        metadata = replace(metadata, preprocessing=_preprocessing(metadata, options))
    return metadata, [*read, options.mean] if isinstance(options.mean, Path) else read


def _with_names(
    metadata: Metadata, source: Path | tuple[str, ...], classes: int | None, notes: list[Note]
) -> tuple[Metadata, list[Path]]:
    names, read = read_names(source) if isinstance(source, Path) else (source, [])
    if classes:
        place = str(read[-1] if read else "names")
        names = one_for_each_class(names, classes, metadata.layout.has_background, place, notes)
    return replace(metadata, names=names), read


def _cut(imported: Imported, names: Sequence[str]) -> dict[str, Node]:
    for name in names:
        if name not in imported.tensors:
            raise ConvchainError(
                f"--outputs names {name!r}, but the model has no such layer or tensor."
                + (did_you_mean(name, imported.tensors) or f" It has {some_of(list(imported.tensors), 6)}.")
            )
    return as_outputs({name: imported.tensors[name] for name in names}, imported.graph.inputs)


def _preprocessing(metadata: Metadata, options: Options) -> Preprocessing | None:
    if not any(x.rank == 4 for x in metadata.inputs.values()):
        options.refuse(*PREPROCESSING_OPTIONS, because="no input is an image of four axes")
    if not metadata.preprocessing and not (options.mean or options.scale or options.channel_order):
        options.refuse("letterbox", because="the model does not say how to prepare a photo; give --scale too")
        return None
    how = options.applied_to(metadata.preprocessing or Preprocessing(), "scale", "channel_order")
    shape = next((channels_first(x.shape) for x in metadata.photo_inputs.values() if x.rank > 1), ())
    if isinstance(options.mean, Path):
        how = _with_mean_file(how, read_mean(options.mean), None if options.size else shape[2:])
    elif options.mean:
        how = replace(how, mean=options.mean, mean_image=None)
    channels = [substitute(x, metadata.default_sizes) for x in shape[1:2]]
    counts = {"mean": how.mean_image.shape[0] if how.mean_image else len(how.mean), "scale": len(how.scale)}
    for name, count in counts.items():
        if count not in (1, *channels):
            raise ConvchainError(
                f"The {name} is for {count} channels. Give {flag(name)} one value, or one for each input channel."
            )
    return how.with_letterbox(options.letterbox)


def _with_mean_file(how: Preprocessing, mean: np.ndarray, trained_size: Shape | None) -> Preprocessing:
    """A mean image that is larger than the input shows that the network was trained on crops."""
    match mean.shape[1:], trained_size:
        case (1, 1), _:
            return replace(how, mean=tuple(mean.ravel().tolist()), mean_image=None)
        case (rows, columns), (int(height), int(width)) if height <= rows and width <= columns:
            return how.with_mean_image(mean, height, width)
    return replace(how, mean=(0.0,), mean_image=MeanImage.of(mean))


def _sha256(path: Path) -> str:
    with file_errors("read", path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
